"""The file formats, tensor names and configs that trainers write, and checkpoints from the hub's cache."""

import json
import os
import sqlite3
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
import transformers
from huggingface_hub import constants, errors
from safetensors.torch import load_file, save_file
from support.model_factory import (
    DECODER_CONFIG,
    build_checkpoint,
    create_network,
    create_sentences,
    create_tokenizer,
    open_model,
)
from support.oracle import compute_adapter_logits

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin import AuditError
from mimir_dlm_plugin.engine.cache import QueryCache
from mimir_dlm_plugin.models import hub_snapshot
from mimir_dlm_plugin.models.checkpoint import Checkpoint

INPUT_IDS = torch.arange(2, 22)[None]
TEXTS = create_sentences(4, 0), create_sentences(4, 1)


def pop_weights(path):
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    return weights


def save_shards(weights, directory):
    weight_map = {name: f"part-{index % 2}.bin" for index, name in enumerate(weights)}
    for filename in set(weight_map.values()):
        torch.save({name: weights[name] for name in weights if weight_map[name] == filename}, directory / filename)
    (directory / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("family", ["gpt_neox", "roberta", "llada"])
@pytest.mark.parametrize(
    ("prefix", "save"),
    [
        ("module._orig_mod.", lambda weights, directory: save_file(weights, directory / "model.safetensors")),
        ("model.", lambda weights, directory: torch.save(weights, directory / "pytorch_model.bin")),
        ("base_model.model.", save_shards),
    ],
)
def test_prefixed_and_pickled_weights_give_the_same_logits(family, prefix, save, tmp_path):
    directory = build_checkpoint(family, tmp_path)
    expected = compute_adapter_logits(open_model(directory), INPUT_IDS)
    save({prefix + name: tensor for name, tensor in pop_weights(directory / "model.safetensors").items()}, directory)
    torch.testing.assert_close(compute_adapter_logits(open_model(directory), INPUT_IDS), expected)


class DirectoryCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.usefixtures("forbid_weight_loading")
def test_pickle_with_code_is_rejected_and_not_executed(tmp_path):
    directory = build_checkpoint("llama", tmp_path / "model")
    weights = pop_weights(directory / "model.safetensors") | {"extra": DirectoryCreator(tmp_path / "executed")}
    torch.save(weights, directory / "pytorch_model.bin")
    with pytest.raises(AuditError, match="could run code"):
        dlm.audit(directory, *TEXTS, attacks="loss")
    assert not (tmp_path / "executed").exists()


@pytest.mark.usefixtures("forbid_weight_loading")
@pytest.mark.parametrize("keeps_names", [True, False])
def test_ungathered_zero3_adapter_is_rejected(keeps_names, tmp_path):
    network = transformers.AutoModelForCausalLM.from_pretrained(build_checkpoint("llama", tmp_path / "base"))
    peft.get_peft_model(network, peft.LoraConfig()).save_pretrained(tmp_path / "lora")
    path = tmp_path / "lora/adapter_model.safetensors"
    save_file({name: torch.empty(0) for name in pop_weights(path) if keeps_names}, path)
    with pytest.raises(AuditError, match=r"are empty.*ZeRO-3"):
        dlm.audit(tmp_path / "lora", *TEXTS)


def test_raw_state_dict_of_a_peft_model_loads(tmp_path):
    network = transformers.AutoModelForCausalLM.from_pretrained(build_checkpoint("llama", tmp_path / "base"))
    peft_model = peft.get_peft_model(network, peft.LoraConfig(init_lora_weights=False))
    peft_model.save_pretrained(tmp_path / "lora")
    (tmp_path / "lora/adapter_model.safetensors").unlink()
    weights = {f"module.{name}": tensor for name, tensor in peft_model.state_dict().items() if "lora_" in name}
    torch.save(weights, tmp_path / "lora/adapter_model.bin")
    actual = compute_adapter_logits(open_model(tmp_path / "lora"), INPUT_IDS)
    torch.testing.assert_close(actual, peft_model(INPUT_IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5"])
def test_nested_text_config_is_read(model_type, tmp_path):
    text_config = DECODER_CONFIG | {"max_position_embeddings": 3000, "initializer_range": 0.3}
    vision_config = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_attention_heads": 2}
    vision_config |= {"num_hidden_layers": 1, "depth": 1, "image_size": 32, "out_hidden_size": 32}
    if model_type == "qwen3_5":
        text_config |= {"layer_types": ["full_attention"] * 2}
    config = transformers.AutoConfig.for_model(model_type, text_config=text_config, vision_config=vision_config)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    model = open_model(tmp_path, tokenizer=create_tokenizer())
    assert (model.traits.context, model.vocabulary_size) == (3000, 256)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(INPUT_IDS, use_cache=False).logits
    torch.testing.assert_close(compute_adapter_logits(model, INPUT_IDS), expected, atol=1e-4, rtol=0)
    lora_config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft_model = peft.get_peft_model(transformers.AutoModelForImageTextToText.from_pretrained(tmp_path), lora_config)
    peft_model.save_pretrained(tmp_path / "lora")
    actual = compute_adapter_logits(open_model(tmp_path / "lora", tokenizer=create_tokenizer()), INPUT_IDS)
    torch.testing.assert_close(actual, peft_model(INPUT_IDS, use_cache=False).logits, atol=1e-4, rtol=0)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Return a function that adds a commit to an offline hub cache in `tmp_path`, and makes it the main branch."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def add_commit(name, digit, family="llama"):
        repository = tmp_path / "hub" / f"models--owner--{name}"
        snapshot = build_checkpoint(family, repository / "snapshots" / (str(digit) * 40), seed=digit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(snapshot.name)
        return snapshot

    return add_commit


def test_run_records_commits_and_add_reuses_them(publish, tmp_path):
    commits = [publish("base", 1).name, publish("tuned", 2).name]
    options = {"attacks": "ref", "no_controls": True}
    run = dlm.audit("owner/tuned", *TEXTS, ref_model="owner/base", out=tmp_path / "run", save_texts=True, **options)
    assert [run.references["base"]["commit"], run.target["commit"]] == commits
    publish("base", 3)
    publish("tuned", 4)
    assert list(dlm.add(tmp_path / "run", "informia").attacks) == ["ref-base", "informia"]
    pinned_run = dlm.audit(f"owner/tuned@{commits[1]}", *TEXTS, ref_model=f"owner/base@{commits[0]}", **options)
    np.testing.assert_allclose(pinned_run.attacks["ref-base_" + commits[0]].scores, run.attacks["ref-base"].scores)
    with pytest.raises(AuditError, match="--revision"):
        dlm.audit(f"owner/tuned@{commits[1]}", *TEXTS, revision="main")


def test_lora_base_does_not_inherit_the_revision_of_the_recorded_base(publish, tmp_path):
    commit = publish("base", 1).name
    peft_model = peft.get_peft_model(create_network("llama"), peft.LoraConfig(), revision="vendor")
    peft_model.peft_config["default"].base_model_name_or_path = "owner/other"
    peft_model.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    assert open_model(tmp_path / "lora", lora_base="owner/base").describe()["lora_base"] == f"owner/base@{commit}"


def test_dtype_of_a_hub_model_comes_from_its_tensors_if_the_config_has_none(publish):
    path = publish("llada", 1, "llada") / "model.safetensors"
    save_file({name: tensor.bfloat16() for name, tensor in pop_weights(path).items()}, path)
    assert Checkpoint("owner/llada").get_stored_dtype() == torch.bfloat16


def test_incomplete_offline_snapshot_is_used_if_it_has_the_weights(publish, monkeypatch):
    snapshot = publish("base", 1)

    def raise_incomplete(*arguments, **options):
        raise errors.IncompleteSnapshotError("1 file(s) are missing (results.json)", str(snapshot))

    monkeypatch.setattr(hub_snapshot, "snapshot_download", raise_incomplete)
    assert open_model("owner/base").fingerprint == open_model(snapshot).fingerprint
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(AuditError, match=r"no model\.safetensors"):
        dlm.audit("owner/base", *TEXTS, attacks="loss")


@pytest.mark.slow
def test_loading_requests_no_kernel(tmp_path):
    """GPT-Neo's module requests kernels when it is first imported, so the check needs a new process."""
    config = {"model_type": "gpt_neo", "vocab_size": 256, "hidden_size": 8, "num_heads": 2, "num_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config | {"attention_types": [[["global"], 1]]}))
    save_file({"transformer.wte.weight": torch.zeros(256, 8)}, tmp_path / "model.safetensors")
    create_tokenizer().save_pretrained(tmp_path)
    program = (
        "import sys, kernels, mimir_dlm_plugin as dlm;"
        "kernels.get_kernel = lambda *arguments, **options: print('kernel requested');"
        "dlm.audit(sys.argv[1], ['w1 w2'], ['w3 w4'], attacks='loss')"
    )
    result = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True, check=False)
    assert "missing (" in result.stderr
    assert "kernel requested" not in result.stdout


def test_query_cache_takes_no_file_lock(tmp_path):
    writer = QueryCache(tmp_path / "cache?#")
    writer.put("model", {b"first": np.arange(3)})
    (path,) = tmp_path.rglob("*.sqlite")
    lock_holder = sqlite3.connect(path)
    lock_holder.execute("BEGIN EXCLUSIVE")
    writer.put("model", {b"second": np.arange(2)})
    results = QueryCache(tmp_path / "cache?#").get("model", [b"first", b"second"])
    lock_holder.close()
    assert {digest: result.tolist() for digest, result in results.items()} == {b"first": [0, 1, 2], b"second": [0, 1]}
