"""Encoding of rows into tokens and scored positions."""

import numpy as np
import pytest
from support.model_factory import (
    CHAT_TEMPLATE,
    MASK_ID,
    build_checkpoint,
    create_sentences,
    create_tokenizer,
)

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin import AuditError
from mimir_dlm_plugin.core.texts import Passage
from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.data.sources import read_passages
from mimir_dlm_plugin.settings import ColumnSettings, TrainingSettings
from mimir_dlm_plugin.tokenization.encoder import Encoder
from mimir_dlm_plugin.training.objective import sample_masked_example


def encode_row(row, max_length=None, **traits):
    encoder = Encoder(create_tokenizer(), Traits(48, MASK_ID, **traits))
    document = encoder.encode(next(read_passages([row], ColumnSettings())), 0, max_length)
    return (
        document,
        encoder.tokenizer.decode(document.tokens),
        encoder.tokenizer.decode(document.tokens[document.positions]),
    )


def test_only_responses_are_masked_in_audits_and_in_training():
    turns = [("user", "w1 [MASK]"), ("assistant", " w2 w3 "), ("user", "assistant"), ("assistant", "w4")]
    chat = {"messages": [{"role": role, "content": content} for role, content in turns]}
    document, decoded_text, scored_text = encode_row(chat, lead=(0,))
    assert decoded_text == (
        "user w1 [ MASK] [END] [START] assistant w2 w3 [END] [START] user assistant [END] [START] assistant w4 [END]"
    )
    assert (scored_text, document.responses) == ("w2 w3 w4", ["w2 w3", "w4"])
    training_masks = [sample_masked_example(document, TrainingSettings(), str(step))[0].masked for step in range(30)]
    assert set(np.concatenate(training_masks)) == set(document.positions)
    assert encode_row({"instruction": "w1", "input": "w2", "output": "w3 w4"})[1:] == ("w1 w2 w3 w4", "w3 w4")
    truncated, _, scored_text = encode_row({"prompt": "w1 w2", "response": "w3 w4 w5"}, max_length=5, lead=(0,))
    assert scored_text == truncated.text == "w3 w4"


def test_scored_positions_follow_a_template_that_rewrites_messages():
    tokenizer = create_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE.replace(
        "m.content | trim", "m.content if loop.last else m.content.split('w0')[-1]"
    )
    document = Encoder(tokenizer, Traits(48, 255)).encode(
        Passage(messages=tuple({"role": "assistant", "content": text} for text in ("w1 w0 w2", "w3 w0 w4"))), 0
    )
    assert tokenizer.decode(document.tokens) == "[START] assistant w2 [END] [START] assistant w3 w0 w4 [END]"
    assert tokenizer.decode(document.tokens[document.positions]) == "w2 w3 w0 w4"


def test_token_id_outside_the_embedding_table_is_rejected():
    with pytest.raises(AuditError, match="token id 32"):
        Encoder(create_tokenizer(), Traits(48, 1), embeddings=20).encode(Passage("w30"), 0)


def test_response_score_is_conditioned_on_the_prompt(masked_fixture):
    rows = [{"prompt": prompt, "response": "w5"} for prompt in ("w2 w3 w4", "w20 w21 w22")]
    likely_score, unlikely_score = masked_fixture.audit("loss", members=rows).scores("loss")[0]
    assert likely_score > unlikely_score + 1


def test_literal_mask_token_is_encoded_as_plain_text():
    _, decoded_text, scored_text = encode_row("w1 [MASK] w2")
    assert decoded_text == scored_text == "w1 [ MASK] w2"


def test_special_tokens_in_token_arrays_are_not_masked():
    document = Encoder(create_tokenizer(), Traits(48, 255, lead=(0,), tail=(254,))).encode(
        Passage(tokens=(0, 5, 1, 6, 254)), 0
    )
    assert (document.tokens.tolist(), document.positions.tolist()) == ([5, 1, 6], [0, 2])


@pytest.mark.parametrize("family", ["roberta", "gpt2", "fast_dllm"])
def test_empty_texts_are_excluded_and_short_and_long_texts_are_scored(family, tmp_path, caplog):
    target, reference = (build_checkpoint(family, tmp_path / str(seed), seed) for seed in (0, 1))
    members, nonmembers = ["", "w1", " ".join(create_sentences(6, 0)), " \n"], create_sentences(3, 1)
    attacks = ["rarity", "loss", "zlib", "ref", "min_k", "min_k++", "recall", "gradnorm", "informia", "wbc"]
    run = dlm.audit(target, members, nonmembers, ref_model=reference, attacks=attacks)
    assert [entry["row"] for entry in run.left_out] == [1, 4]
    assert "member row 4: it is empty" in caplog.text
    assert all(len(run.scores(key)[0]) == 2 and np.isfinite(run.scores(key)[0]).all() for key in run.attacks)
    assert not run.cut
    assert run.attacks["recall"].left_out[0]["row"] == 1
    assert len(run.scores("recall")[1]) == 2
    truncated = dlm.audit(target, members, ["w1 w2"], attacks="loss", max_length=20)
    assert [(entry["row"], entry["kept"]) for entry in truncated.cut] == [(3, 18 if family == "roberta" else 20)]
