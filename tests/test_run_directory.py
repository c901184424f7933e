"""Adding to an existing output directory, and refusing to mix different runs in it."""

import shutil

import pytest
from support.model_factory import (
    CHAT_TEMPLATE,
    build_checkpoint,
    create_tokenizer,
    write_jsonl,
)

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin import AuditError


def test_adding_an_attack_computes_only_that_attack(masked_fixture, tmp_path, run_cli, monkeypatch):
    arguments = ["run", *masked_fixture.build_arguments(tmp_path / "out"), "--no_controls", "--random_seed", 3]
    run_cli(*arguments, "--attack", "loss")
    shutil.rmtree(tmp_path / "out/queries")
    original_mtime = (tmp_path / "out/loss_results.json").stat().st_mtime_ns
    run_cli(*arguments, "--attack", "loss", "--attack", "pia")
    assert dlm.load_run(tmp_path / "out").passes_run == 2 * 48
    monkeypatch.chdir(tmp_path)
    run_cli("add", "out", "--attack", "sama:steps=2")
    run, expected = dlm.load_run("out"), masked_fixture.audit("sama:steps=2", random_seed=3)
    assert list(run.attacks) == ["loss", "pia", "sama_steps-2"]
    assert len(run.commands) == 3
    assert run.attacks["sama_steps-2"].scores == pytest.approx(expected.attacks["sama_steps-2"].scores)
    assert (tmp_path / "out/loss_results.json").stat().st_mtime_ns == original_mtime


def test_output_directory_rejects_different_settings_texts_or_weights(masked_fixture, tmp_path):
    target = shutil.copytree(masked_fixture.target, tmp_path / "model")
    members = write_jsonl(tmp_path / "members.jsonl", masked_fixture.members)
    options = {
        "base_model": target,
        "members": members,
        "nonmembers": masked_fixture.nonmember_file,
        "out": tmp_path / "out",
    }
    first_run = masked_fixture.audit("loss", **options)
    original_content = (tmp_path / "out/run.json").read_bytes()
    for change, message in (
        ({"random_seed": 1}, "seed"),
        ({"max_length": 9}, "max_length"),
        ({"members": ["w1"]}, "texts"),
    ):
        with pytest.raises(AuditError, match=f"was not modified.*{message}"):
            masked_fixture.audit("loss", **options | change)
    shutil.copy(f"{masked_fixture.reference}/model.safetensors", target)
    with pytest.raises(AuditError, match="other weights"):
        dlm.add(tmp_path / "out", "zlib")
    shared_cache_run = masked_fixture.audit("loss", **options | {"out": None}, query_cache=tmp_path / "out/queries")
    assert shared_cache_run.passes_run == first_run.passes_run
    assert shared_cache_run.attacks != first_run.attacks
    write_jsonl(members, masked_fixture.members[1:])
    with pytest.raises(AuditError, match="texts have changed"):
        dlm.add(tmp_path / "out", "zlib")
    assert (tmp_path / "out/run.json").read_bytes() == original_content


def test_references_with_the_same_name_get_separate_results(masked_fixture, tmp_path):
    same_name_reference = build_checkpoint("llada", tmp_path / "base")
    run = masked_fixture.audit(
        ["ref", "wbc"], ref_model=[masked_fixture.reference, same_name_reference], out=tmp_path / "out", save_texts=True
    )
    assert len(run.attacks) == 4
    assert {"ref-base", "wbc"} < set(run.attacks)
    assert len({tuple(result.scores) for result in run.attacks.values()}) == 4
    assert len(dlm.add(tmp_path / "out", "ez").attacks) == 6


def test_output_directory_rejects_a_different_chat_template_or_foreign_files(masked_fixture, tmp_path, run_cli):
    chats = [{"messages": [{"role": "assistant", "content": text}]} for text in masked_fixture.members]
    other_tokenizer = create_tokenizer()
    masked_fixture.audit("loss", members=chats, out=tmp_path / "out")
    other_tokenizer.chat_template = "w9 " + CHAT_TEMPLATE
    with pytest.raises(AuditError, match="chat template"):
        masked_fixture.audit("loss", members=chats, out=tmp_path / "out", tokenizer=other_tokenizer)
    model_directory = shutil.copytree(masked_fixture.target, tmp_path / "model")
    assert "config.json that is not" in run_cli(
        "run", "--config", masked_fixture.write_config(tmp_path), "--out", model_directory, status=2
    )


def test_newer_or_corrupted_run_file_is_rejected(tmp_path):
    for content, message in (
        ('{"format_version": 99}', "newer"),
        ('{"format_version": 1}', "damaged"),
        ("{", "not valid"),
    ):
        (tmp_path / "run.json").write_text(content)
        with pytest.raises(AuditError, match=message):
            dlm.load_run(tmp_path)
