"""Invalid flags, models and texts are rejected before any weights load."""

import pytest
from support.model_factory import (
    WORDS,
    build_checkpoint,
    create_tokenizer,
)

from mimir_dlm_plugin import AuditError


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--attack", "sam"], "Did you mean 'sama'"),
        (["--attack", "sama:step=4"], "Did you mean 'steps'"),
        (["--attack", "sama:steps=many"], "an integer"),
        (["--attack", "sama:steps=0"], "at least 1"),
        (["--attack", "sama:steps=4000,repeats=4000"], "at most 4096"),
        (["--attack", "sama:min_mask_frac=nan"], "must be a number"),
        (["--attack", "sama:4"], "name:option=value"),
        (["--attack", "dc_pdd"], "frequencies=FILE"),
        (["--attack", "rarity:frequencies=absent.jsonl"], "no file absent.jsonl"),
        (["--attack", "recall:num_shots=24"], "too few"),
        (["--attack", "trajectory:classifier=svm"], "neither one of"),
        (["--attack", "trajectory:features=elob"], "Did you mean 'elbo'"),
        (["--dry_run", "--fail_above", "auc=0.6"], "cannot pass --fail_above"),
        (["--template_date", "today"], "YYYY-MM-DD"),
        (["--ref_model", "./absent"], "no such directory"),
        (["--device", "cuda:77"], "no device"),
        (["--dtype", "int8"], "one of auto"),
        (["--fail_above", "auc=60"], "could never fail"),
        (["--fail_above", "share=0.1"], "metric of `score`"),
        (["--fail_above", "epsilon=1"], "assigned at random"),
        (["--out", __file__], "Cannot write"),
    ],
)
def test_invalid_flag_is_rejected_before_weights_load(
    arguments, message, masked_fixture, tmp_path, run_cli, forbid_weight_loading
):
    assert message in run_cli("run", *masked_fixture.build_arguments(tmp_path / "out"), *arguments, status=2)
    assert not (tmp_path / "out").exists()


def test_incompatible_models_and_missing_texts_are_rejected_before_weights_load(
    masked_fixture, causal_fixture, tmp_path, forbid_weight_loading
):
    other_vocabulary = build_checkpoint("llada", tmp_path)
    create_tokenizer(words=WORDS[::-1]).save_pretrained(other_vocabulary)
    with pytest.raises(AuditError, match="left-to-right"):
        causal_fixture.audit("sama")
    for attack, options, message in [
        ("sama", {"ref_model": None}, f"--ref_model {masked_fixture.reference}"),
        ("sama", {"ref_model": other_vocabulary}, "another vocabulary"),
        ("rarity", {"ref_model": causal_fixture.reference}, "another objective"),
        ("loss", {"members": []}, "no member texts"),
        ("loss", {"members": "absent.jsonl"}, "no file absent.jsonl"),
        ("loss", {"members": [""]}, "None of the member texts"),
        ("loss", {"seed": 1}, "no option 'seed'"),
    ]:
        with pytest.raises(AuditError, match=message):
            masked_fixture.audit(attack, **options)
