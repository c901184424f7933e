"""Validation of a checkpoint's weights and mask token, and execution of its remote code."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.model_factory import (
    build_checkpoint,
    create_network,
    create_sentences,
    edit_config,
    open_model,
)

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin import AuditError
from mimir_dlm_plugin.testing import check_adapter


@pytest.mark.parametrize("family", ["bert", "llada"])
@pytest.mark.parametrize("error_type", ["missing", "unexpected", "shape-mismatched"])
def test_missing_unexpected_or_mismatched_weights_are_rejected(family, error_type, tmp_path):
    weights = {
        name: tensor.clone()
        for name, tensor in load_file(build_checkpoint(family, tmp_path) / "model.safetensors").items()
    }
    name = next(name for name in weights if ".1." in name)
    removed_tensor = weights.pop(name)
    replacements = {
        "missing": {},
        "unexpected": {name: removed_tensor, "extra.weight": removed_tensor + 1},
        "shape-mismatched": {name: removed_tensor[1:]},
    }
    weights |= replacements[error_type]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(AuditError, match=f"1 {error_type}"):
        dlm.audit(tmp_path, ["w1"], ["w2"], attacks="loss")


def test_tied_head_ignores_stored_head_weights(tmp_path):
    edit_config(build_checkpoint("illada", tmp_path), tie_word_embeddings=True)
    network = open_model(tmp_path).network
    assert torch.equal(network.lm_head.weight.cpu(), create_network("llama").model.embed_tokens.weight)


def test_pickled_weights_are_rejected(tmp_path):
    (build_checkpoint("bert", tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(AuditError, match="pickle"):
        dlm.audit(tmp_path, ["w1"], ["w2"], attacks="loss")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "pytorch_model.bin"}}')
    with pytest.raises(AuditError, match="pickle"):
        dlm.audit(tmp_path, ["w1"], ["w2"], attacks="loss")


def test_conflicting_mask_token_ids_are_rejected(tmp_path):
    edit_config(build_checkpoint("dream", tmp_path), mask_token_id=7)
    with pytest.raises(AuditError, match=r"config has mask_token_id=7, but the tokenizer has mask_token_id=255"):
        open_model(tmp_path)


REMOTE_CODE_TEMPLATE = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()
class NewConfig(transformers.{stock}Config):
    model_type = "new"
class NewModel(transformers.{stock}For{head}LM):
    config_class = NewConfig
"""


def build_remote_code_checkpoint(directory, stock_class_prefix, head_type):
    build_checkpoint(stock_class_prefix.lower(), directory)
    (directory / "new.py").write_text(
        REMOTE_CODE_TEMPLATE.format(marker=str(directory / "executed"), stock=stock_class_prefix, head=head_type)
    )
    edit_config(
        directory, model_type="new", auto_map={"AutoConfig": "new.NewConfig", "AutoModelForCausalLM": "new.NewModel"}
    )
    return directory


@pytest.mark.parametrize("adapter_name", ["remote_code"])
def test_remote_code_runs_only_with_trust_remote_code(adapter_name, tmp_path):
    directory, texts = (
        build_remote_code_checkpoint(tmp_path / "encoder", "Bert", "Masked"),
        (create_sentences(3, 0), create_sentences(3, 1)),
    )
    with pytest.raises(AuditError, match="--trust_remote_code"):
        dlm.audit(directory, *texts, attacks="loss", mask_token_id=255)
    assert not (directory / "executed").exists()
    remote_run = dlm.audit(
        directory,
        *texts,
        attacks="loss",
        mask_token_id=255,
        trust_remote_code=True,
        out=tmp_path / "run",
        save_texts=True,
    )
    assert remote_run.target["family"] == adapter_name
    assert (directory / "executed").exists()
    stock_run = dlm.audit(build_checkpoint("bert", tmp_path / "stock"), *texts, attacks="loss")
    np.testing.assert_allclose(remote_run.attacks["loss"].scores, stock_run.attacks["loss"].scores, atol=1e-4)
    check_adapter(directory, texts[0], mask_token_id=255, trust_remote_code=True)
    with pytest.raises(AuditError, match="--trust_remote_code"):
        dlm.add(tmp_path / "run", "zlib")
    with pytest.raises(AuditError, match="Later tokens change the model's predictions"):
        dlm.audit(directory, *texts, attacks="loss", trust_remote_code=True)


def test_causal_remote_code_declared_as_masked_is_rejected(tmp_path):
    directory = build_remote_code_checkpoint(tmp_path / "decoder", "Llama", "Causal")
    with pytest.raises(AuditError, match="attention is causal"):
        dlm.audit(directory, create_sentences(3, 0), ["w1"], attacks="loss", mask_token_id=255, trust_remote_code=True)
