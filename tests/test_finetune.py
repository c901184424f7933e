"""The training objective, checkpoints and saving."""

import itertools

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.model_factory import (
    MASKED_CONFIGS,
    build_checkpoint,
    create_network,
    create_sentences,
    edit_config,
    get_stock_model_type,
    open_model,
)
from support.oracle import compute_log_probs
from support.secrets import create_digit_tokenizer

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.cli import demo
from mimir_dlm_plugin.core.texts import Passage
from mimir_dlm_plugin.engine.windowing import build_windows
from mimir_dlm_plugin.models.checkpoint import Checkpoint
from mimir_dlm_plugin.settings import TrainingSettings
from mimir_dlm_plugin.training import objective
from mimir_dlm_plugin.training.objective import Objective, reseed_copies, sample_masked_example
from mimir_dlm_plugin.training.updates import ShuffledUpdates


@pytest.mark.parametrize("family", ["roberta", "distilbert", "dream", "sdar", "gpt2"])
def test_batch_loss_is_the_weighted_sum_of_per_text_losses(family, tmp_path):
    model, network = open_model(build_checkpoint(family, tmp_path)), create_network(get_stock_model_type(family))
    examples = [
        sample_masked_example(model.encoder.encode(Passage(text), 0), TrainingSettings(), "0")
        for text in create_sentences(4, 0, (2, 30))
    ]
    expected = 0
    for query, weight in examples:
        log_probs = compute_log_probs(network, model.traits, query, family not in MASKED_CONFIGS)
        expected -= weight * log_probs[np.arange(len(query.read)), query.tokens[query.read]].sum()
    loss = Objective(model)(
        [build_windows(query, model.traits)[0] for query, _ in examples],
        [np.full(len(query.read), weight) for query, weight in examples],
    )
    assert loss.item() == pytest.approx(expected, rel=1e-4)


def test_copies_of_a_text_get_independent_masks(tmp_path):
    document = open_model(build_checkpoint("bert", tmp_path)).encoder.encode(Passage("w1 " * 40), 0)
    copies = reseed_copies([document] * 4)
    assert copies[0] is document
    assert len({sample_masked_example(copy, TrainingSettings(), "0")[0].masked.tobytes() for copy in copies}) == 4


def test_loss_weights_give_each_token_an_expected_weight_of_one(tmp_path):
    document = open_model(build_checkpoint("bert", tmp_path)).encoder.encode(Passage("w1 " * 40), 0)
    examples = [sample_masked_example(document, TrainingSettings(), str(step)) for step in range(2000)]
    assert np.mean([len(query.read) * weight for query, weight in examples]) == pytest.approx(40, rel=0.03)
    assert sample_masked_example(document, TrainingSettings(loss_weight="none"), "0")[1] == 1


def test_gradient_accumulation_equals_one_large_batch(tmp_path):
    base, texts = build_checkpoint("llada", tmp_path / "base"), create_sentences(9, 0)
    dlm.finetune(base, texts, tmp_path / "large_batch", batch_size=8, learning_rate=1e-3)
    dlm.finetune(base, texts, tmp_path / "accumulated", batch_size=2, accumulate=4, learning_rate=1e-3)
    large_batch, accumulated, initial = (
        load_file(tmp_path / name / "model.safetensors") for name in ("large_batch", "accumulated", "base")
    )
    assert all(torch.allclose(large_batch[name], accumulated[name], atol=1e-4) for name in large_batch)
    assert not any(torch.allclose(large_batch[name], initial[name], atol=1e-4) for name in large_batch)


def test_updates_below_bfloat16_resolution_accumulate(tmp_path):
    base, texts = build_checkpoint("llada", tmp_path / "base"), create_sentences(1, 0)
    dlm.finetune(base, texts, tmp_path / "out", dtype="bfloat16", learning_rate=1e-3, epochs=20, schedule="constant")
    # A norm's weights start at 1, where each update is at most half of the distance to the next bfloat16 value.
    weight = load_file(tmp_path / "out/model.safetensors")["model.transformer.ln_f.weight"]
    assert weight.dtype == torch.bfloat16
    assert (weight.float() - 1).abs().max() > 0.005


def read_weights(directory):
    return load_file(next(directory.glob("*.safetensors")))


def test_gradient_checkpointing_and_chunked_loss_do_not_change_the_result(tmp_path, monkeypatch):
    base, texts = build_checkpoint("llada", tmp_path / "base"), create_sentences(4, 0)
    dlm.finetune(base, texts, tmp_path / "plain", learning_rate=1e-3, gradient_checkpointing=False)
    monkeypatch.setattr(objective, "_MAX_LOGIT_ROWS", 7)
    dlm.finetune(base, texts, tmp_path / "chunked", learning_rate=1e-3, gradient_checkpointing=True)
    torch.testing.assert_close(read_weights(tmp_path / "chunked"), read_weights(tmp_path / "plain"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"lora_rank": 2}], ids=str)
def test_interrupted_fine_tune_continues_to_the_same_weights(options, tmp_path, monkeypatch):
    base, texts, out = build_checkpoint("llada", tmp_path / "base"), create_sentences(6, 0), tmp_path / "resumed"
    options = options | {"batch_size": 2, "epochs": 2, "learning_rate": 1e-2, "device": "cpu"}
    dlm.finetune(base, texts, tmp_path / "whole", **options)
    apply_update, update_indices = ShuffledUpdates.apply, itertools.count()

    def interrupt_fifth_update(*arguments):
        if next(update_indices) == 4:
            raise KeyboardInterrupt
        return apply_update(*arguments)

    monkeypatch.setattr(ShuffledUpdates, "apply", interrupt_fifth_update)
    with pytest.raises(KeyboardInterrupt):
        dlm.finetune(base, texts, out, checkpoint_minutes=0, **options)
    assert [path.name for path in out.rglob("*.pt")] == ["4.pt"]
    with pytest.raises(dlm.AuditError, match="interrupted fine-tune with another"):
        dlm.finetune(base, texts[1:], out, **options)
    dlm.finetune(base, texts, out, **options)
    assert next(update_indices) == 5 + 2
    torch.testing.assert_close(read_weights(out), read_weights(tmp_path / "whole"), atol=0, rtol=0)
    assert (out / "finetune.json").read_text() == (tmp_path / "whole/finetune.json").read_text()
    assert not (out / ".checkpoint").exists()


def test_model_is_saved_through_a_symlink_in_its_training_dtype(tmp_path):
    (tmp_path / "volume").mkdir()
    (tmp_path / "out").symlink_to(tmp_path / "volume")
    dlm.finetune(
        build_checkpoint("llada", tmp_path / "base"), create_sentences(2, 0), tmp_path / "out", dtype="bfloat16"
    )
    edit_config(tmp_path / "volume", dtype="float32")
    assert Checkpoint(str(tmp_path / "volume")).get_stored_dtype() == torch.bfloat16


def test_demo_runs_without_input_files(tmp_path, monkeypatch, run_cli):
    assert len(set(demo.collect_docstrings(demo.DOCSTRING_COUNT))) == demo.DOCSTRING_COUNT
    create_digit_tokenizer().save_pretrained(build_checkpoint("roberta", tmp_path / "base"))
    monkeypatch.setattr(demo, "BASE_MODEL", str(tmp_path / "base"))
    monkeypatch.setattr(demo, "DOCSTRING_COUNT", 12)
    monkeypatch.setattr(demo, "SECRET_COPIES", 2)
    monkeypatch.chdir(tmp_path)
    assert "TPR at 1% FPR" in run_cli("demo")
    assert set(dlm.load_run("mimir-dlm-demo/extraction").spans["side"]) == {"member", "nonmember"}
