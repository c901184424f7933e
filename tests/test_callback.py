"""`AuditCallback` in real trainers. The oracles are a run without the callback, and `audit` on its checkpoints."""

import json
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file
from support.assertions import assert_same_scores
from support.model_factory import build_checkpoint, create_sentences
from support.trainers import create_arguments, create_trainer, get_random_states, load_network

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.engine.second_moments import MomentCollector
from mimir_dlm_plugin.models import live_model
from mimir_dlm_plugin.report import charts
from mimir_dlm_plugin.results.sweep_analysis import analyze_sweep
from mimir_dlm_plugin.runs import training_audit
from mimir_dlm_plugin.stock import StockAdapter
from mimir_dlm_plugin.utils.distributed import DistributedContext

MEMBERS, NONMEMBERS = create_sentences(12, 1), create_sentences(12, 2)


@dataclass(frozen=True)
class RandomScore(dlm.Attack):
    name = "random_score"

    def measure(self, doc):
        return random.random() + np.random.rand() + torch.rand(()).item()


class LogRecorder(transformers.TrainerCallback):
    def __init__(self):
        self.entries = []

    def on_log(self, args, state, control, logs, **_):
        if "eval_audit_auc" in logs:
            self.entries.append((state.global_step, dict(logs)))


@pytest.fixture(autouse=True)
def skip_figures(monkeypatch, request):
    """Figures take most of the time of these audits."""
    monkeypatch.setattr(charts, "save_roc_plots", lambda *_: None)
    if "report" not in request.node.name:
        monkeypatch.setattr(
            training_audit,
            "write_sweep_directory",
            lambda _, paths: analyze_sweep({path.name: dlm.load_run(path) for path in paths}),
        )


def create_callback(**options):
    return dlm.AuditCallback(MEMBERS, NONMEMBERS, **{"no_controls": True, "quiet": True} | options)


def audit_checkpoint(directory, **options):
    return dlm.audit(directory, MEMBERS, NONMEMBERS, no_controls=True, quiet=True, **options)


def train_and_capture_state(trainer):
    trainer.train()
    model = trainer.model
    modules = {
        name: (module.training, "forward" in vars(module), len(module._forward_hooks), vars(module).get("scaling"))
        for name, module in model.named_modules()
    }
    parameters = {
        name: (parameter.requires_grad, parameter.dtype, parameter.tolist())
        for name, parameter in model.named_parameters()
    }
    config = model.config.to_dict(), model.config._attn_implementation, model.is_gradient_checkpointing
    history = [
        {name: value for name, value in entry.items() if "loss" in name or "accuracy" in name}
        for entry in trainer.state.log_history
        if "eval_audit_auc" not in entry
    ]
    return modules, parameters, config, history, get_random_states()


def test_full_fine_tune_is_unchanged_and_is_audited_logged_and_reported(causal_fixture, tmp_path):
    def train(name, callbacks):
        network = load_network(causal_fixture.reference)
        trainer = create_trainer(network, MEMBERS, tmp_path / name, callbacks, activation_checkpointing=True)
        return trainer, train_and_capture_state(trainer)

    recorder, callback = LogRecorder(), create_callback()
    trainer, actual_state = train("tuned", [recorder, callback])
    assert actual_state == train("plain", [])[1]
    expected = audit_checkpoint(tmp_path / "tuned/checkpoint-2", ref_model=causal_fixture.reference)
    assert "update" in expected.attacks
    assert_same_scores(callback.runs[2], expected)
    assert [step for step, _ in recorder.entries] == [2, 4]
    assert recorder.entries[0][1]["eval_audit_auc_update"] == expected.summary().attacks["update"].auc.value
    saved_history = json.loads((tmp_path / "tuned/checkpoint-4/trainer_state.json").read_text())["log_history"]
    assert [entry for entry in saved_history if "eval_audit_auc" in entry] == [
        entry | {"step": step} for step, entry in recorder.entries
    ]
    assert [(point.identity.model, point.identity.step) for point in callback.summary.points] == [
        ("tuned", 2),
        ("tuned", 4),
    ]
    assert len(list((tmp_path / "tuned-audit").rglob("run.json"))) == 2
    assert (tmp_path / "tuned-audit/report.html").exists()
    assert "eval_audit_auc" not in trainer.evaluate()


def test_lora_in_sft_trainer_is_unchanged_and_its_base_is_hashed_once_and_not_loaded(
    causal_fixture, tmp_path, monkeypatch
):
    def train(name, callbacks):
        options = {"eval_strategy": "no", "logging_steps": 3, "bf16": True, "neftune_noise_alpha": 5}
        trainer = trl.SFTTrainer(
            load_network(causal_fixture.reference, has_lora=True),
            create_arguments(tmp_path / name, trl.SFTConfig, **options),
            train_dataset=datasets.Dataset.from_dict({"text": MEMBERS}),
            callbacks=callbacks,
        )
        return train_and_capture_state(trainer)

    hash_counts, collect_calls = Counter(), []
    hash_named_tensors, collect = live_model.hash_named_tensors, MomentCollector.collect

    def count_hashes(named_tensors):
        hash_counts.update(name for name, _ in named_tensors)
        return hash_named_tensors(named_tensors)

    attacks = ["update", "rarity", "ref", RandomScore()]
    callback = create_callback(ref_model=causal_fixture.reference, attacks=attacks)
    with monkeypatch.context() as patch:
        patch.setattr(live_model, "hash_named_tensors", count_hashes)
        patch.setattr(MomentCollector, "collect", lambda *call: collect_calls.append(call) or collect(*call))
        patch.setattr(StockAdapter, "load", lambda *_: pytest.fail("the base was loaded"))
        actual_state = train("tuned", [callback])
    assert actual_state == train("plain", [])
    assert {count for name, count in hash_counts.items() if ".lora_" not in name} == {1}
    assert len(collect_calls) == 1
    assert list(callback.runs) == [2, 4]
    assert callback.runs[4].passes_run < callback.runs[2].passes_run
    assert not list((tmp_path / "tuned-audit").glob("*.safetensors"))
    del callback.runs[4].attacks["random_score"]
    expected = audit_checkpoint(tmp_path / "tuned/checkpoint-4", attacks=attacks[:-1], quantization="none")
    assert_same_scores(callback.runs[4], expected)


def test_documented_example_audits_a_qlora_that_is_never_evaluated_or_saved(causal_fixture, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    network = load_network(causal_fixture.reference, has_lora=True, quantization_config=config, device_map="cpu")
    trainer = create_trainer(network, MEMBERS, tmp_path / "tuned", eval_strategy="no", save_strategy="no")
    namespace = {"trainer": trainer, "members": MEMBERS, "nonmembers": NONMEMBERS}
    exec((Path(__file__).parents[1] / "docs/callback.md").read_text().split("```")[1].removeprefix("python"), namespace)
    trainer.save_model()
    assert_same_scores(namespace["callback"].runs[4], audit_checkpoint(tmp_path / "tuned", quantization="nf4"))


def test_masked_lora_with_an_unfrozen_layer_has_the_initial_weights_as_reference(tmp_path):
    base = build_checkpoint("roberta", tmp_path / "base", scale=0.1)
    network = transformers.AutoModelForMaskedLM.from_pretrained(base)
    model = peft.get_peft_model(network, peft.LoraConfig(target_modules=["query"]))
    network.roberta.encoder.layer[-1].intermediate.requires_grad_()
    attacks = ["update:passes=4", "ref"]
    callback = create_callback(ref_model=network, attacks=attacks)
    create_trainer(model, MEMBERS, tmp_path / "tuned", [callback], is_masked=True, max_steps=2).train()
    snapshot = load_file(tmp_path / "tuned-audit" / training_audit.SNAPSHOT_FILENAME)
    assert snapshot.keys() == {name for name, parameter in network.named_parameters() if parameter.requires_grad}
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    expected = audit_checkpoint(tmp_path / "merged", ref_model=base, tokenizer=base, attacks=attacks)
    assert_same_scores(callback.runs[2], expected)


def test_resumed_run_keeps_its_reference_and_repeats_the_later_steps(causal_fixture, tmp_path):
    def train(base, checkpoint=None, **options):
        callback = create_callback(attacks="ref", **options)
        create_trainer(load_network(base), MEMBERS, tmp_path / "tuned", [callback]).train(checkpoint)
        return callback.runs

    expected, checkpoint = train(causal_fixture.reference), str(tmp_path / "tuned/checkpoint-2")
    actual = train(causal_fixture.reference, checkpoint)
    assert list(actual) == [2, 4]
    assert_same_scores(actual[4], expected[4], atol=1e-6)
    assert len(list((tmp_path / "tuned-audit" / training_audit.SUPERSEDED_DIRECTORY).rglob("run.json"))) == 1
    with pytest.raises(dlm.AuditError, match="has another reference"):
        train(causal_fixture.target)
    with pytest.raises(dlm.AuditError, match="would hide what that checkpoint has memorised"):
        train(checkpoint, out=tmp_path / "other")
    with pytest.raises(dlm.AuditError, match="another model name, texts or seed"):
        train(causal_fixture.reference, checkpoint, max_texts=10)
    with pytest.raises(dlm.AuditError, match="weights from the start of training cannot be read"):
        train(causal_fixture.reference, checkpoint, out=tmp_path / "other")


@pytest.mark.parametrize("stop_at_gate", [True, False])
def test_gate_stops_training_only_if_requested(stop_at_gate, causal_fixture, tmp_path):
    options = {"attacks": "ref", "fail_above": "auc=0.55", "stop_at_gate": stop_at_gate, "no_controls": True}
    callback = dlm.AuditCallback(
        causal_fixture.members, causal_fixture.nonmembers, ref_model=causal_fixture.reference, **options
    )
    network = load_network(causal_fixture.target)
    best_model_options = {"metric_for_best_model": "audit_auc", "greater_is_better": False}
    trainer = create_trainer(network, MEMBERS, tmp_path / "tuned", [callback], **best_model_options)
    assert trainer.train().global_step == (2 if stop_at_gate else 4)
    assert (callback.stop_reason is not None) == stop_at_gate
    assert trainer.state.best_metric == min(run.summary().primary_attack.auc.value for run in callback.runs.values())


def test_failed_audit_raises_after_a_checkpoint_is_saved(causal_fixture, tmp_path):
    class UnfreezeHead(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.lm_head.requires_grad_()

    network, callbacks = load_network(causal_fixture.reference), [UnfreezeHead(), create_callback(attacks="ref")]
    network.lm_head.requires_grad_(False)
    trainer = create_trainer(network, MEMBERS, tmp_path / "tuned", callbacks, save_strategy="no")
    with pytest.raises(dlm.AuditError, match="was not trainable at the start of training"):
        trainer.train()
    assert [path.name for path in (tmp_path / "tuned").iterdir()] == ["checkpoint-2"]


def test_float32_norms_and_embeddings_on_a_bfloat16_body_are_audited_and_keep_their_dtype(causal_fixture, tmp_path):
    network = load_network(causal_fixture.reference, has_lora=True, dtype=torch.bfloat16)
    for name, module in network.named_modules():
        if name.endswith(("norm", "embed_tokens")):
            module.float()
    dtypes, callback = [parameter.dtype for parameter in network.parameters()], create_callback(attacks="ref")
    create_trainer(network, MEMBERS, tmp_path / "tuned", [callback], bf16=True, max_steps=2).train()
    assert [parameter.dtype for parameter in network.parameters()] == dtypes
    options = {"attacks": "ref", "dtype": "bfloat16", "quantization": "none"}
    assert_same_scores(callback.runs[2], audit_checkpoint(tmp_path / "tuned/checkpoint-2", **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attacks": "rarety"}, "Did you mean 'rarity'"),
        ({"dtype": "float16"}, "does not apply"),
        ({"attacks": "sama"}, "left-to-right"),
        ({"fail_above": "epsilon=1"}, "assigned at random"),
        ({"mask_token_id": 255}, "omit --mask_token_id"),
        ({"ref_model": "./missing"}, "missing"),
        ({"out": __file__}, "not a writable directory"),
    ],
)
def test_invalid_argument_fails_before_the_first_step(options, message, causal_fixture, tmp_path):
    trainer = create_trainer(load_network(causal_fixture.target), MEMBERS, tmp_path / "tuned")
    trainer.training_step = lambda *_: pytest.fail("training started")

    def train():
        trainer.add_callback(create_callback(**options))
        trainer.train()

    with pytest.raises(dlm.AuditError, match=message):
        train()


@pytest.mark.parametrize("name", ["FSDP", "DeepSpeed"])
def test_sharding_is_refused_when_the_trainer_is_created(name, causal_fixture, tmp_path):
    class ShardingTrainer(transformers.Trainer):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            setattr(self, f"is_{name.lower()}_enabled", True)

    arguments = create_arguments(tmp_path, eval_strategy="no")
    with pytest.raises(dlm.AuditError, match=f"does not support {name}"):
        ShardingTrainer(load_network(causal_fixture.reference), arguments, callbacks=[create_callback()])


@pytest.mark.parametrize("completed_gather_count", [0, 1, 2])
def test_error_in_one_process_is_raised_in_all_and_the_group_stays_usable(completed_gather_count, monkeypatch):
    barrier, values_by_rank = threading.Barrier(2, timeout=30), [None, None]

    def all_gather_object(values, local_value, group):
        values_by_rank[group] = local_value
        barrier.wait()
        values[:] = values_by_rank
        barrier.wait()

    def run_rank(rank):
        context = DistributedContext(rank, world_size=2, group=rank)

        def run_block():
            with context.propagate_errors():
                for _ in range(completed_gather_count if rank else 2):
                    context.gather(None)
                if rank:
                    raise dlm.AuditError("disk full")

        with pytest.raises(dlm.AuditError, match="disk full"):
            run_block()
        return context.gather(rank)

    monkeypatch.setattr(torch.distributed, "all_gather_object", all_gather_object)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run_rank, range(2))) == [[0, 1], [0, 1]]
