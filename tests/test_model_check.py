"""The check that a model is scored with the correct objective, mask token and logit shift."""

import numpy as np
import pytest
import torch
from support.model_factory import (
    build_checkpoint,
    create_network,
    create_sentences,
    create_tokenizer,
    edit_config,
    open_model,
)

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin import AuditError


def test_wrong_logit_shift_is_rejected_unless_the_check_is_disabled(masked_fixture):
    with pytest.raises(AuditError, match="--shift_logits false"):
        masked_fixture.audit("loss", shift_logits=True)
    run = masked_fixture.audit("loss", shift_logits=True, no_model_check=True)
    assert np.isfinite(run.attacks["loss"].values).all()


def test_wrong_mask_token_id_is_rejected(masked_fixture):
    with pytest.raises(AuditError, match="--mask_token_id 255"):
        masked_fixture.audit("loss", mask_token_id=7)


def test_causal_model_declared_as_masked_is_rejected(causal_fixture):
    with pytest.raises(AuditError, match="left-to-right"):
        causal_fixture.audit("loss", mask_token_id=255)


def test_masked_model_in_a_causal_class_is_rejected(masked_fixture):
    network = open_model(masked_fixture.target).network
    with pytest.raises(AuditError, match="--mask_token_id 255 --shift_logits false"):
        dlm.audit(
            network, masked_fixture.members, masked_fixture.nonmembers, attacks="loss", tokenizer=create_tokenizer()
        )


@pytest.mark.parametrize("family", ["bert", "distilbert", "qwen2", "gemma2"])
@pytest.mark.parametrize("is_constant", [False, True])
def test_untrained_or_constant_model_passes_the_check(family, is_constant, tmp_path):
    network = create_network(family)
    for weight in network.parameters() if is_constant else ():
        torch.nn.init.zeros_(weight)
    texts = create_sentences(8, 0), create_sentences(8, 1)
    network.save_pretrained(tmp_path)
    run = dlm.audit(tmp_path, *texts, attacks="loss", tokenizer=create_tokenizer(), mask_token_id=255)
    assert None not in run.attacks["loss"].scores


def test_loading_error_has_one_model_prefix(masked_fixture, tmp_path):
    edit_config(build_checkpoint("llada", tmp_path), n_layers=3)
    with pytest.raises(AuditError, match="missing") as raised:
        masked_fixture.audit("loss", base_model=tmp_path)
    assert str(raised.value).count("Cannot use the model") == 1


@pytest.mark.parametrize(
    ("trained_block_size", "audited_block_size", "texts", "epoch_count"),
    [
        pytest.param(4, 0, create_sentences(200, 3), 12, id="blocks"),
        # Only the third block determines the masked tokens of the second.
        pytest.param(
            0,
            4,
            ["user user user user user w{0} user w{0} x{0} x{0} x{0} x{0}".format(index % 16) for index in range(200)],
            12,
            id="full",
        ),
    ],
)
def test_wrong_attention_pattern_is_rejected(trained_block_size, audited_block_size, texts, epoch_count, tmp_path):
    options = {"epochs": epoch_count, "learning_rate": 1e-2, "batch_size": 20, "loss_weight": "none", "quiet": True}
    base, target = build_checkpoint("llada", tmp_path / "base", scale=0.1), tmp_path / "tuned"
    dlm.finetune(base, texts, target, block_size=trained_block_size, **options)
    (target / "finetune.json").unlink()
    arguments = {"members": texts[:20], "nonmembers": texts[20:40], "attacks": "loss", "no_controls": True}
    assert dlm.audit(target, block_size=trained_block_size, **arguments).target["block_size"] == trained_block_size
    with pytest.raises(AuditError, match=f"with block_size={trained_block_size} .*--block_size"):
        dlm.audit(target, block_size=audited_block_size, **arguments)
