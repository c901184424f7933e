"""Audits and training in several processes."""

import sys
import types

import pytest
import torch
from safetensors.torch import load_file
from support.assertions import assert_same_scores
from support.model_factory import create_sentences, open_model, write_jsonl
from support.processes import MODULE_COMMAND, find_free_port, run_process, run_torchrun

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin import AuditError
from mimir_dlm_plugin.engine import sharding


@pytest.mark.slow
def test_accelerate_launch_with_an_empty_shard_gives_the_same_scores(masked_fixture, tmp_path):
    members, nonmembers = (write_jsonl(tmp_path / f"{seed}.jsonl", create_sentences(1, seed)) for seed in (0, 1))
    launcher = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=3",
        f"--main_process_port={find_free_port()}",
    ]
    arguments = ["run", *masked_fixture.build_arguments(tmp_path / "out", members, nonmembers), "--attack=ref"]
    run_process(*launcher, *MODULE_COMMAND[1:], *arguments)
    run = dlm.load_run(tmp_path / "out")
    assert run.texts_per_process == [1, 1, 0]
    assert_same_scores(run, masked_fixture.audit("ref", members=members, nonmembers=nonmembers))


def test_ranks_with_different_texts_are_rejected(masked_fixture, monkeypatch):
    def gather_mismatched_jobs(local_jobs):
        return [local_jobs, {key: ("other texts", models) for key, (_, models) in local_jobs.items()}]

    monkeypatch.setattr(
        sharding,
        "get_distributed_context",
        lambda: types.SimpleNamespace(rank=0, world_size=2, gather=gather_mismatched_jobs),
    )
    with pytest.raises(AuditError, match="Process 1 has other"):
        masked_fixture.audit("loss")


def test_training_in_two_processes_equals_training_in_one(masked_fixture, tmp_path, monkeypatch):
    if torch.cuda.device_count() == 1:
        # NCCL does not support two processes on one GPU.
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    members = write_jsonl(tmp_path / "members.jsonl", create_sentences(9, 5))
    arguments = ["finetune", "--base_model", masked_fixture.reference, "--members", members]
    validation = write_jsonl(tmp_path / "validation.jsonl", create_sentences(3, 6))
    run_torchrun(
        *arguments,
        f"--validation={validation}",
        "--out",
        tmp_path / "distributed",
        "--batch_size",
        4,
        "--learning_rate",
        1e-3,
        "--gradient_checkpointing",
        "true",
    )
    dlm.finetune(
        masked_fixture.reference, members, tmp_path / "single", batch_size=8, learning_rate=1e-3, validation=validation
    )
    actual, expected = (load_file(tmp_path / name / "model.safetensors") for name in ("distributed", "single"))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)
    actual, expected = (open_model(tmp_path / name).training_record["validation"] for name in ("distributed", "single"))
    assert actual["losses"] == pytest.approx(expected["losses"], abs=1e-3)
    assert actual["best_update"] < actual["updates"][-1]
