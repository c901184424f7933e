"""Derives the next steps from a run's findings, in order of priority."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mimir_dlm_plugin.core.extraction import WINDOW
from mimir_dlm_plugin.core.query import TARGET
from mimir_dlm_plugin.core.texts import NONMEMBER
from mimir_dlm_plugin.extraction.detectors import NAME
from mimir_dlm_plugin.report.plain_language import format_count, has_canary_leak
from mimir_dlm_plugin.results import validity
from mimir_dlm_plugin.results.canaries import CanaryLevel, find_extractable_repetitions
from mimir_dlm_plugin.results.extraction_summary import ExtractionSummary
from mimir_dlm_plugin.results.findings import contradicts_privacy_claim, format_row_numbers
from mimir_dlm_plugin.results.risk import RecordsAtRisk
from mimir_dlm_plugin.results.summary import Summary
from mimir_dlm_plugin.results.verdict import DATA_DIFFER, INCONCLUSIVE, LEAK, MAX_AUC_UPPER_BOUND, NO_LEAK_FOUND
from mimir_dlm_plugin.tokenization.scopes import is_prompt_scope


class Advice(NamedTuple):
    code: str
    """A stable name for programs."""
    action: str
    detail: str
    """Commands and flags are in backticks."""


_RESTRICT_ACCESS = Advice(
    "restrict_access",
    "Protect the model as you protect its training data.",
    "Do not share it further until it is retrained or the risk is accepted.",
)
_WITHHOLD_APPROVAL = Advice("withhold_approval", "Do not approve the model on the basis of this audit.", "")


def list_advice(summary: Summary, risk: RecordsAtRisk) -> list[Advice]:
    run, kind = summary.run, summary.verdict.kind
    advice = {LEAK: [_RESTRICT_ACCESS] if run.labelled else [], NO_LEAK_FOUND: []}.get(kind, [_WITHHOLD_APPROVAL])
    if risk.rows:
        advice.append(_advise_review(risk.rows))
    advice += _advise_on_audit(summary)
    if run.labelled and (kind == LEAK or risk.rows):
        advice += _advise_on_training(summary, risk)
    elif kind == LEAK:
        advice.append(
            Advice(
                "trace_source",
                "Find out how these texts reached the training data.",
                "If they should not be there, restrict access to the model, and retrain it without them.",
            )
        )
    advice += _advise_on_canaries(summary.canaries, advice)
    if (kind == LEAK and run.labelled) or has_canary_leak(summary.canaries):
        advice.append(_advise_on_privacy(summary))
    advice.append(
        Advice(
            "run_extraction",
            "Test whether the model reproduces personal data.",
            "`mimir-dlm extract` tries to recover the addresses, numbers and passages of the records.",
        )
    )
    if kind == NO_LEAK_FOUND:
        detail = "This result covers only this model." + (
            "" if summary.gates else " `--fail_above auc=0.6` makes the audit a condition of release."
        )
        advice.append(Advice("repeat_audit", "Repeat the audit after any further training.", detail))
    return advice


def _advise_on_setup(problems: Iterable[str]) -> Iterator[Advice]:
    for problem in dict.fromkeys(problems):
        yield Advice("correct_setup", "Correct the set-up and repeat the audit.", f"The problem: {problem}")


def _advise_review(rows: list[int]) -> Advice:
    location = format_row_numbers(rows) if len(rows) <= 5 else "the report and summary.json list them"
    return Advice(
        "review_records",
        "Review the records at risk.",
        f"Check how sensitive they are, and whose they are ({location}).",
    )


def _advise_on_audit(summary: Summary) -> Iterator[Advice]:
    run, kind = summary.run, summary.verdict.kind
    errors = list(validity.find_configuration_errors(summary))
    yield from _advise_on_setup([*errors, *validity.find_coverage_gaps(summary)])
    if kind == DATA_DIFFER:
        yield Advice(
            "match_sets",
            "Repeat the audit with two comparable sets.",
            "Draw both at random from one pool, as `mimir-dlm split` does before training.",
        )
    has_wide_interval = any(metrics.auc.high >= MAX_AUC_UPPER_BOUND for metrics in summary.tested_attacks)
    is_unexplained = not (summary.outliers or summary.verdict.has_validity_problems)
    if kind == INCONCLUSIVE and not errors and (has_wide_interval or is_unexplained):
        flag_note = " Raise or omit `--max_texts`." if run.settings.get("max_texts") else ""
        yield Advice(
            "add_texts",
            "Audit more records.",
            "Ruling out a leak usually takes several hundred in each set; four times as many halve the uncertainty."
            + flag_note,
        )
    if not summary.controls:
        yield Advice(
            "run_controls", "Check that the two sets are comparable.", "Repeat the audit without `--no_controls`."
        )
    if fields := run.data.get("coverage", {}).get("unaudited_fields"):
        yield Advice(
            "audit_fields",
            "Check whether training used the fields that were not audited.",
            f"If it used `{'` or `'.join(fields)}`, audit that field with `--text_column`.",
        )


def _advise_on_training(summary: Summary, risk: RecordsAtRisk) -> Iterator[Advice]:
    run, duplicates = summary.run, summary.duplicates
    is_repeated = run.candidate_mask & duplicates.is_first_copy & (duplicates.copy_counts > 1)
    if is_repeated.any():
        yield _advise_deduplication(np.array(run.texts["row"])[is_repeated].tolist(), risk)
    if summary.verdict.kind != LEAK:
        return
    if all(
        is_prompt_scope(metrics.result.scope) for metrics in summary.significant_attacks or [summary.primary_attack]
    ):
        yield Advice(
            "mask_prompts",
            "Train on the responses only.",
            "The leak was found in the prompts. `finetune --score_on response` excludes them from the loss.",
        )
    yield _advise_on_duration(summary)


def _advise_deduplication(repeated_rows: list[int], risk: RecordsAtRisk) -> Advice:
    at_risk_count = len(set(repeated_rows) & set(risk.rows or ()))
    return Advice(
        "deduplicate",
        "Remove repeated records, which are memorised first.",
        f"The audit found {len(repeated_rows):,}{f', with {at_risk_count:,} at risk' if at_risk_count else ''}. "
        "`finetune --deduplicate` trains on one copy of each.",
    )


def _advise_on_duration(summary: Summary) -> Advice:
    """Compare the held-out loss with that of the first valid reference, if both are on the same tokens."""
    run, problems = summary.run, validity.get_reference_problems(summary)
    remedy = "`finetune --validation FILE` stops early, and `mimir-dlm sweep` compares the saved checkpoints."
    labels = [label for label in summary.held_out_loss if label != TARGET and label not in problems]
    if labels and TARGET in summary.held_out_loss:
        target_losses, reference_losses = (np.array(run.held_out_loss[key], dtype=float) for key in (TARGET, labels[0]))
        if (increase := summary.estimate_token_mean(target_losses - reference_losses)) and increase[0].low > 0:
            return Advice(
                "stop_overfitting",
                "Train for less time, which may also improve quality.",
                f"The model predicts new records worse than it did before fine-tuning. {remedy}",
            )
    return Advice("compare_checkpoints", "Check whether less training leaks less.", remedy)


def _advise_on_privacy(summary: Summary | ExtractionSummary) -> Advice:
    if not (claim := summary.run.target.get("privacy")):
        return Advice(
            "train_with_dp",
            "For a guarantee, retrain with differential privacy.",
            "`finetune --dp_epsilon 8` limits what any one record reveals, at a cost in quality. Audit the result too.",
        )
    if isinstance(summary, Summary) and contradicts_privacy_claim(summary):
        detail = f"The leak is larger than epsilon {claim['epsilon']:g} permits. Check the training, and repeat it."
        return Advice("check_dp", "Do not rely on the model's guarantee of differential privacy.", detail)
    detail = f"Epsilon {claim['epsilon']:g} permits some leakage, and more from a record that is repeated."
    return Advice("lower_epsilon", "Consider retraining with a lower epsilon.", detail)


def _advise_on_canaries(levels: list[CanaryLevel], earlier_advice: list[Advice]) -> list[Advice]:
    codes, advice = {item.code for item in earlier_advice}, []
    leaks_only_repeated = has_canary_leak(levels) and not has_canary_leak(
        [level for level in levels if level.repetitions == 1]
    )
    if leaks_only_repeated and "deduplicate" not in codes:
        detail = "Repeated artificial records leaked. `finetune --deduplicate` trains on one copy of each record."
        advice.append(Advice("deduplicate", "Remove repeated records from the training data.", detail))
    if find_extractable_repetitions(levels) is not None and "remove_identifiers" not in codes:
        advice += _advise_against_extraction("Artificial secrets were reproduced, so real ones may be.")
    return advice


def _advise_against_extraction(evidence: str) -> list[Advice]:
    return [
        Advice("remove_identifiers", "Remove identifiers and secrets from the training data, and retrain.", evidence),
        Advice(
            "use_goldfish",
            "Make exact reproduction harder.",
            "`finetune --goldfish 4` helps against extraction, but does not hide which records were trained on.",
        ),
    ]


def list_extraction_advice(summary: ExtractionSummary, risk: RecordsAtRisk) -> list[Advice]:
    run, kind, columns = summary.run, summary.verdict.kind, summary.columns
    advice = {LEAK: [_RESTRICT_ACCESS], INCONCLUSIVE: [_WITHHOLD_APPROVAL]}.get(kind, [])
    advice += _advise_on_setup(run.problems)
    if risk.rows:
        advice.append(_advise_review(risk.rows))
        if repeated_rows := np.unique(columns["row"][summary.is_member & (columns["copies"] > 1)]).astype(int).tolist():
            advice.append(_advise_deduplication(repeated_rows, risk))
        span_types = sorted(set(columns["span_type"][summary.is_memorised]) - {WINDOW})
        advice += _advise_against_extraction(
            f"These types were reproduced: {', '.join(span_types)}. Revoke any real key or password."
            if span_types
            else "The passages that were reproduced may contain some."
        )
    elif summary.extracted_count:
        detail = "extraction.csv lists them, and `extract --show_texts` adds their text."
        advice.append(Advice("review_spans", "Review the parts that the model reproduced.", detail))
    if summary.common_count:
        detail = f"{format_count(summary.common_count, 'value')} did not count; see `common` in extraction.csv."
        advice.append(
            Advice("review_common", "Check that the values which many records share are not private.", detail)
        )
    advice += _advise_on_canaries(summary.canaries, advice)
    if kind == LEAK or summary.decoy_test.is_significant or has_canary_leak(summary.canaries):
        advice.append(_advise_on_privacy(summary))
    if NAME not in run.settings["detector"]:
        advice.append(
            Advice(
                "test_names",
                "Test names and your own kinds of identifier.",
                "`mimir-dlm extract` takes `--detector name`, `--pattern` and `--secret_column`.",
            )
        )
    if kind != LEAK:
        detail = "`mimir-dlm run` with `--nonmembers` detects far weaker leaks." + (
            "" if run.record_counts.get(NONMEMBER) else " `mimir-dlm split` holds records out before training."
        )
        advice.append(Advice("run_audit", "Test whether the model reveals which records it was trained on.", detail))
    return advice
