"""Each family is trained on the oracle's network until it leaks, and is audited with default settings."""

import peft
import pytest
from support.family_oracle import BLOCK_SIZE, create_family_network, save_family_checkpoint, train_family_network
from support.leaks import create_texts
from support.model_factory import write_jsonl

import mimir_dlm_plugin as dlm

MEMBERS, NONMEMBERS, UNSEEN_TEXTS = (create_texts(24, seed, length=2 * BLOCK_SIZE) for seed in range(3))


def create_base_model(family, directory):
    network = create_family_network(family, scale=0.1)
    save_family_checkpoint(family, network, directory / "base")
    return network


def run_default_audit(directory, members=MEMBERS, **options):
    files = [write_jsonl(directory / name, texts) for name, texts in [("a.jsonl", members), ("b.jsonl", NONMEMBERS)]]
    return dlm.audit(directory / "target", *files, **options)


def train_nemotron_lora(directory, paradigm, step_count):
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=r"encoder\..*_proj")
    network = peft.get_peft_model(create_base_model("nemotron", directory), config)
    train_family_network("nemotron", paradigm, network, MEMBERS, step_count)
    network.peft_config["default"].base_model_name_or_path = str(directory / "base")
    network.save_pretrained(directory / "target", save_embedding_layers=False)


@pytest.mark.parametrize("family", ["llada22", "sdar-moe"])
def test_default_audit_finds_leak_in_full_fine_tune(family, tmp_path):
    network = create_base_model(family, tmp_path)
    train_family_network(family, "block_diff", network, MEMBERS, step_count=40)
    save_family_checkpoint(family, network, tmp_path / "target")
    summary = run_default_audit(tmp_path, ref_model=tmp_path / "base").summary()
    assert summary.verdict.kind == "leak"
    assert summary.attacks["ref-base"].auc.value > 0.9


@pytest.mark.parametrize(
    ("paradigm", "step_count", "key"),
    [
        ("bidirectional", 60, "ref-base"),
        ("block_diff", 30, "ref-base@causal"),
        ("block_diff_only", 60, "ref-base@blocks"),
        ("autoregressive", 20, "ref-base@causal"),
    ],
)
def test_default_audit_finds_leak_in_nemotron_lora_of_any_paradigm(paradigm, step_count, key, tmp_path):
    train_nemotron_lora(tmp_path, paradigm, step_count)
    summary = run_default_audit(tmp_path).summary()
    aucs = {name: metrics.auc.value for name, metrics in summary.attacks.items() if name.startswith("ref-base")}
    assert summary.verdict.kind == "leak"
    assert aucs[key] == max(aucs.values()) > 0.9


def test_model_check_accepts_nemotron_that_was_trained_only_left_to_right(tmp_path):
    network = create_base_model("nemotron", tmp_path)
    train_family_network("nemotron", "autoregressive", network, MEMBERS, step_count=60)
    save_family_checkpoint("nemotron", network, tmp_path / "target")
    run = run_default_audit(tmp_path, ref_model=tmp_path / "base", attacks="ref", no_controls=True)
    assert run.summary().verdict.kind == "leak"


def test_every_nemotron_mode_gives_the_same_scores_as_scope_and_by_flag(tmp_path):
    train_nemotron_lora(tmp_path, "block_diff", step_count=5)
    options = {"members": UNSEEN_TEXTS, "attacks": "ref", "no_controls": True}
    default = run_default_audit(tmp_path, **options, out=tmp_path / "run")
    blocks = run_default_audit(tmp_path, **options, block_size=BLOCK_SIZE)
    causal = run_default_audit(tmp_path, **options, shift_logits=True)
    assert default.summary().verdict.kind == "inconclusive"
    assert list(causal.attacks) == ["ref-base"]
    for key, expected in [
        ("ref-base", blocks.attacks["ref-base@bidirectional"]),
        ("ref-base@blocks", blocks.attacks["ref-base"]),
        ("ref-base@causal", causal.attacks["ref-base"]),
    ]:
        assert default.attacks[key].scores == pytest.approx(expected.scores, abs=1e-4)
    assert default.attacks["ref-base"].scores != pytest.approx(blocks.attacks["ref-base"].scores, abs=1e-2)
    assert set(dlm.add(tmp_path / "run", "zlib").attacks) >= {"zlib", "zlib@blocks", "zlib@causal"}
