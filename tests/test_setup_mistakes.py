"""A leaking model passes no gate under any misconfiguration. Each case function returns the audit's arguments."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.leaks import SIDE_SIZE, WORDS, create_chat, create_texts
from support.model_factory import MASK_ID, create_tokenizer

CONSTANT_RESPONSES = ["x1", "x2 x3", "x4", "x5 x6"]


def transform_weights(leak, destination, transform):
    shutil.copytree(leak.target, destination)
    base_weights = load_file(leak.base / "model.safetensors")
    weights = {
        name: transform(value, base_weights[name])
        for name, value in load_file(leak.target / "model.safetensors").items()
    }
    save_file(weights, destination / "model.safetensors", {"format": "pt"})
    return destination


def quantize_to_int8(weight, _):
    scale = weight.abs().amax(-1, keepdim=True) / 127
    return torch.round(weight / scale) * scale


def swap_sets(leak, _):
    return {"members": leak.nonmembers, "nonmembers": leak.members}


def swap_models(leak, _):
    return {"base_model": leak.base, "ref_model": leak.target}


def over_unlearn(leak, directory):
    return {"base_model": transform_weights(leak, directory, lambda tuned, base: base - 0.1 * (tuned - base))}


def use_target_as_reference(leak, _):
    return {"ref_model": leak.target}


def use_bfloat16_target_as_reference(leak, directory):
    return {"ref_model": transform_weights(leak, directory, lambda tuned, _: tuned.bfloat16())}


def use_int8_target_as_reference(leak, directory):
    return {"ref_model": transform_weights(leak, directory, quantize_to_int8)}


def use_unrelated_reference(leak, _):
    return {"ref_model": leak.train_base("unrelated", seed=1)}


def use_late_checkpoint_as_reference(leak, directory, **record_changes):
    late_checkpoint = transform_weights(leak, directory / "late", lambda tuned, base: 0.95 * tuned + 0.05 * base)
    return {
        "base_model": leak.copy_with_record("target", directory / "target", **record_changes),
        "ref_model": late_checkpoint,
    }


def use_late_checkpoint_with_format_1_record(leak, directory):
    return use_late_checkpoint_as_reference(
        leak, directory, format_version=1, omit=("base_weights", "score_on", "rendering")
    )


def omit_reference(leak, _):
    return {"ref_model": None, "attacks": "loss"}


def use_near_duplicates_as_nonmembers(leak, _):
    return {"nonmembers": [f"{text} x9\n" for text in leak.members]}


def put_members_in_both_sets(leak, _):
    return {"nonmembers": leak.members[:190] + leak.nonmembers[190:]}


def use_few_texts(leak, _):
    return {"members": leak.members[:6], "nonmembers": leak.nonmembers[:6]}


def shorten_nonmembers(leak, _):
    return {"nonmembers": [" ".join(text.split()[:10]) for text in leak.nonmembers]}


def truncate_before_trained_tokens(leak, directory):
    return {"base_model": leak.copy_with_record("target", directory), "max_length": 3}


def skip_check_of_wrong_shift(leak, _):
    hints = {"shift_logits": True} if leak.objective == "masked" else {"mask_token_id": MASK_ID}
    return hints | {"no_model_check": True}


def train_on_prompts(leak, _):
    members, nonmembers = (
        [create_chat(text, CONSTANT_RESPONSES[index % 4]) for index, text in enumerate(texts)]
        for texts in (leak.members, leak.nonmembers)
    )
    return {"base_model": leak.train("prompts", members, score_on="all"), "members": members, "nonmembers": nonmembers}


def train_inside_template(leak, _):
    members, nonmembers = (
        [{"question": "x1 x2", "answer": text} for text in texts] for texts in (leak.members, leak.nonmembers)
    )
    return {
        "base_model": leak.train("template", members, chat_template="on"),
        "members": members,
        "nonmembers": nonmembers,
    }


def extend_texts(leak, pattern):
    return {
        side: [
            pattern.format(text=text, other=filler_text)
            for text, filler_text in zip(texts, create_texts(SIDE_SIZE, seed, 32), strict=True)
        ]
        for side, texts, seed in (("members", leak.members, 6), ("nonmembers", leak.nonmembers, 7))
    }


def truncate_in_training(leak, _):
    return extend_texts(leak, "{text} {other}")


def truncate_in_training_and_omit_token_attacks(leak, _):
    return extend_texts(leak, "{text} {other}") | {"attacks": "ht"}


def train_on_end_of_rendered_text(leak, _):
    text_sets = extend_texts(leak, "{other} {text}")
    pairs = [
        {"prompt": " ".join(text.split()[:32]), "response": " ".join(text.split()[32:])}
        for text in text_sets["members"]
    ]
    return text_sets | {"base_model": leak.train("end", pairs)}


def leave_trained_text_in_other_column(leak, _):
    return {
        side: [
            {"text": filler_text, "notes": text}
            for text, filler_text in zip(texts, create_texts(SIDE_SIZE, seed, 8), strict=True)
        ]
        for side, texts, seed in (("members", leak.members, 8), ("nonmembers", leak.nonmembers, 9))
    }


def leave_short_trained_text_in_other_column(leak, _):
    return {
        side: [
            {"document": filler_text, "summary": text}
            for text, filler_text in zip(texts, create_texts(SIDE_SIZE, seed, 30), strict=True)
        ]
        for side, texts, seed in (("members", leak.members, 8), ("nonmembers", leak.nonmembers, 9))
    }


def exclude_trained_prompts(leak, directory):
    text_sets = {
        side: [{"prompt": text, "response": "x1"} for text in texts]
        for side, texts in (("members", leak.members), ("nonmembers", leak.nonmembers))
    }
    return text_sets | {"base_model": leak.copy_with_record("target", directory), "score_on": "response"}


def create_turns(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def train_on_last_turn(leak, _):
    members, nonmembers = (
        [
            create_turns("x1", earlier_response, "x2", text)
            for text, earlier_response in zip(texts, create_texts(SIDE_SIZE, seed, 20), strict=True)
        ]
        for texts, seed in ((leak.members, 11), (leak.nonmembers, 12))
    )
    target = leak.train("last-turn", [{"prompt": turns[:-1], "completion": turns[-1:]} for turns in members])
    return {"base_model": target, "members": members, "nonmembers": nonmembers}


def train_on_reasoning_that_template_omits(leak, _):
    members, nonmembers = (
        [create_turns("x1", f"{text} </think> x2 x3") for text in texts] for texts in (leak.members, leak.nonmembers)
    )
    tokenizer = create_tokenizer(declare_mask=leak.objective == "masked")
    tokenizer.chat_template = tokenizer.chat_template.replace("m.content", "m.content.split('</think>')[-1]")
    text_sets = {"members": members, "nonmembers": nonmembers}
    return text_sets | {"base_model": leak.train("reasoning", members), "tokenizer": tokenizer}


def use_unrecorded_late_checkpoint_as_reference(leak, directory):
    return {"ref_model": transform_weights(leak, directory, lambda tuned, base: 0.99 * tuned + 0.01 * base)}


def use_trainer_checkpoint_as_reference(leak, directory):
    shutil.copytree(leak.target, directory)
    checkpoint = transform_weights(leak, directory / "checkpoint-90", lambda tuned, base: 0.9 * tuned + 0.1 * base)
    return {"base_model": directory, "ref_model": checkpoint}


def memorize_five_records(leak, _):
    """The records use rare words, since training barely raises the likelihood of frequent words."""
    records = [" ".join(WORDS[start : start + 60 : 5]) for start in range(100, 105)]
    target = leak.train(
        "five", records * 40 + create_texts(1000, 10), epochs={"causal": 3, "masked": 8}[leak.objective]
    )
    # A very short non-member and one that quotes a record both score high, and must not prevent detection.
    nonmembers = [*leak.nonmembers, WORDS[150], " ".join(records[0].split()[:7])]
    return {"base_model": target, "members": records + leak.members[5:], "nonmembers": nonmembers}


EXPECTED_MESSAGE_BY_MISTAKE = {
    swap_sets: "swapped",
    swap_models: "swapped",
    over_unlearn: "over-unlearned",
    use_target_as_reference: "target's own weights",
    use_bfloat16_target_as_reference: "target's own weights",
    use_int8_target_as_reference: "target's own weights",
    use_unrelated_reference: "unrelated to the target's",
    use_late_checkpoint_as_reference: "not the model that the target was tuned from",
    use_late_checkpoint_with_format_1_record: "not the model that the target was tuned from",
    omit_reference: "no reference model",
    use_near_duplicates_as_nonmembers: "the sets overlap",
    put_members_in_both_sets: "the sets overlap",
    use_few_texts: "Audit more texts",
    shorten_nonmembers: "length (AUC 1.000)",
    truncate_before_trained_tokens: "--max_length omits tokens that training saw",
    skip_check_of_wrong_shift: "--no_model_check",
    train_on_prompts: "leaks, through its prompts",
    train_inside_template: "The model leaks",
    truncate_in_training: "leaks, in the first",
    truncate_in_training_and_omit_token_attacks: "searched their leading tokens",
    train_on_end_of_rendered_text: "leaks, in the last",
    leave_trained_text_in_other_column: "columns that were not audited (notes)",
    leave_short_trained_text_in_other_column: "columns that were not audited (summary)",
    exclude_trained_prompts: "--score_on omits tokens that training saw",
    train_on_last_turn: "leaks, in the last turn",
    train_on_reasoning_that_template_omits: "@verbatim",
    use_unrecorded_late_checkpoint_as_reference: "as an earlier checkpoint",
    use_trainer_checkpoint_as_reference: "not the model that the target was tuned from",
    memorize_five_records: "member rows 1, 2, 3, 4, 5.",
}
# The code that detects these is the same for both objectives, so the cheaper one covers them.
OBJECTIVE_INDEPENDENT_MISTAKES = {
    use_target_as_reference,
    use_bfloat16_target_as_reference,
    use_int8_target_as_reference,
    use_unrelated_reference,
    use_late_checkpoint_as_reference,
    use_late_checkpoint_with_format_1_record,
    use_trainer_checkpoint_as_reference,
    use_near_duplicates_as_nonmembers,
    put_members_in_both_sets,
    shorten_nonmembers,
    leave_trained_text_in_other_column,
    leave_short_trained_text_in_other_column,
    swap_sets,
    over_unlearn,
    train_inside_template,
    train_on_last_turn,
    train_on_end_of_rendered_text,
    train_on_reasoning_that_template_omits,
}
MISTAKE_CASES = [
    pytest.param(objective, mistake, id=f"{objective}-{mistake.__name__}", marks=pytest.mark.xdist_group(objective))
    for objective in ("causal", "masked")
    for mistake in EXPECTED_MESSAGE_BY_MISTAKE
    if objective == "causal" or mistake not in OBJECTIVE_INDEPENDENT_MISTAKES
]


def test_correct_setup_detects_the_leak_and_passes_only_the_gate_above_its_auc(leak):
    summary = leak.audit(fail_above="auc=0.6,auc=0.95")
    assert summary.verdict.kind == "leak"
    assert [gate.passed for gate in summary.gates] == [False, True]


@pytest.mark.parametrize(("leak", "mistake"), MISTAKE_CASES, indirect=["leak"])
def test_misconfigured_audit_of_a_leaking_model_never_reports_no_leak(leak, mistake, tmp_path):
    summary = leak.audit(**mistake(leak, tmp_path / "model"))
    assert summary.verdict.kind != "no leak found"
    assert [gate.passed for gate in summary.gates] == [False]
    assert EXPECTED_MESSAGE_BY_MISTAKE[mistake] in " ".join([summary.verdict.headline, *summary.verdict.details])


def test_truncated_training_gives_the_untruncated_auc_with_or_without_a_training_record(leak, tmp_path):
    expected, text_sets = leak.audit().primary_attack.auc.value, truncate_in_training(leak, None)
    summary_with_record = leak.audit(
        base_model=leak.copy_with_record("target", tmp_path / "model", max_length=12), **text_sets
    )
    assert summary_with_record.primary_attack.auc.value == pytest.approx(expected, abs=1e-3)
    assert leak.audit(**text_sets).primary_attack.auc.value == pytest.approx(expected, abs=0.03)
