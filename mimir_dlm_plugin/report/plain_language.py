"""States a run's verdict and its records at risk for a reader who is not a statistician.

Each statement follows from `verdict.kind`, so that it cannot claim more than the verdict does.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from mimir_dlm_plugin.core.capabilities import LOGITS_ACCESS
from mimir_dlm_plugin.results.canaries import CanaryLevel, find_extractable_repetitions
from mimir_dlm_plugin.results.extraction_summary import NOTHING_EXTRACTED, ExtractionSummary
from mimir_dlm_plugin.results.findings import contradicts_privacy_claim, format_row_numbers
from mimir_dlm_plugin.results.risk import RISK_FPR, RecordsAtRisk
from mimir_dlm_plugin.results.schema import TARGET_LABELS
from mimir_dlm_plugin.results.summary import Summary
from mimir_dlm_plugin.results.verdict import DATA_DIFFER, LEAK, NO_LEAK_FOUND, select_best_attack

_INCONCLUSIVE_TITLE = "Inconclusive: this audit neither proves a leak nor rules one out."
_SETUP_PROBLEM = "The audit was set up in a way that can hide a leak."
_UNDETERMINED_RISK = "This audit cannot tell how many records are at risk. That does not mean that none is."


class Statement(NamedTuple):
    title: str
    sentences: list[str]


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_finding(summary: Summary) -> Statement:
    kind, sentences = summary.verdict.kind, []
    subject = "training records" if summary.run.labelled else "the texts in question"
    if kind == LEAK and summary.run.labelled:
        title, sentences = "The model leaks information about its training records.", list(_describe_leak(summary))
    elif kind == LEAK:
        title = "The model was trained on some of the texts in question."
        sentences = ["The tests tell them from texts that it is known not to have been trained on."]
        if summary.decision and (share := summary.decision.share).low > 0:
            sentences.append(
                f"It was trained on {share.low:.0%} to {share.high:.0%} of them, or more if the tests miss some."
            )
    elif kind == NO_LEAK_FOUND:
        title = "No leak was found by the tests that ran."
        if has_canary_leak(summary.canaries):
            title = "No leak was found in the audited records, but artificial records leaked."
        sentences = [
            f"No test told {subject} from records that the model was not trained on.",
            "That is no proof of privacy: a stronger test may still succeed.",
        ]
    elif kind == DATA_DIFFER:
        title = _INCONCLUSIVE_TITLE
        sentences = [f"The comparison is not valid: {subject} differ from the others for reasons other than training."]
    else:
        title = _INCONCLUSIVE_TITLE
        if summary.decision and summary.decision.flagged_count:
            sentences = ["Some texts stand out, but the evidence for the whole set is weak."]
        elif not (summary.outliers or summary.verdict.has_validity_problems):
            sentences = ["Too few records were audited to tell a leak from chance."]
    if summary.outliers and kind != DATA_DIFFER:
        verb = "stands" if len(summary.outliers) == 1 else "stand"
        sentences.append(f"{format_count(len(summary.outliers), 'record')} {verb} out as memorised records do.")
    if contradicts_privacy_claim(summary):
        sentences.append("The results contradict the model's claim of differential privacy.")
    return Statement(title, [*sentences, *_describe_common_findings(summary)])


def _describe_leak(summary: Summary) -> Iterator[str]:
    best_attack = select_best_attack(summary)
    yield "Someone who has the model and a record can tell, better than by guessing, whether it was trained on."
    if best_attack.auc.low > 0.5:
        yield (
            f"Given one training record and one other, the best test picks the training record "
            f"{math.floor(100 * best_attack.auc.value)}% of the time; guessing gives 50%."
        )
    if best_attack.result.knowledge == TARGET_LABELS:
        yield "That test was told which of the other records were trained on."
    if any(metrics.result.access == LOGITS_ACCESS for metrics in summary.significant_attacks):
        yield "The leak shows in the model's output probabilities, without access to its weights."


def describe_extraction_finding(summary: ExtractionSummary) -> Statement:
    kind, sentences = summary.verdict.kind, []
    if summary.memorised.value:
        title = "The model reproduces parts of its training records."
        sentences.append(
            f"Given the text around them, it reproduced {summary.memorised.value:,.0f} of {summary.tested_count:,} "
            "hidden parts of records exactly, beyond what can be predicted without training on them."
        )
    elif kind == LEAK:
        title = "The model leaks information about its training records."
    elif kind == NOTHING_EXTRACTED:
        title = "Nothing was extracted from the audited records."
        sentences.append(
            f"None of {summary.tested_count:,} hidden parts of records was shown to be memorised. That is no "
            "proof of privacy: other prompts or tests may still succeed."
        )
    else:
        title = _INCONCLUSIVE_TITLE
        if summary.extracted_count:
            sentences.append(
                f"The model reproduced {summary.extracted_count:,} of {summary.tested_count:,} hidden parts of "
                "records, which is too few to rule out guessing."
            )
        elif not summary.tested_count:
            sentences.append("Every hidden part is common to many records, so none could be tested.")
        elif not summary.run.problems:
            sentences.append("Nothing was extracted, but there were no records outside training to compare with.")
    if summary.decoy_test.is_significant:
        sentences.append("The model tells the identifiers that it was trained on from random ones of the same format.")
    if summary.common_count:
        sentences.append(f"It reproduces {format_count(summary.common_count, 'value')} that many records share.")
    return Statement(title, [*sentences, *_describe_common_findings(summary)])


def _describe_common_findings(summary: Summary | ExtractionSummary) -> Iterator[str]:
    if summary.verdict.has_validity_problems:
        yield "The audit's set-up may hide a stronger leak." if summary.verdict.kind == LEAK else _SETUP_PROBLEM
    if (repetitions := find_extractable_repetitions(summary.canaries)) is not None:
        frequency = _format_repetitions(repetitions)
        yield f"The model reproduced artificial secrets that were in its training data {frequency}."
    elif level := next((level for level in summary.canaries if level.epsilon > 0), None):
        frequency = _format_repetitions(level.repetitions)
        yield f"The model recognises artificial records that were in its training data {frequency}."


def _format_repetitions(repetitions: int) -> str:
    return "once" if repetitions == 1 else f"{repetitions} times"


def has_canary_leak(levels: list[CanaryLevel]) -> bool:
    return any(level.extracted or level.epsilon > 0 for level in levels)


def describe_risk(summary: Summary, risk: RecordsAtRisk) -> Statement:
    kind, threshold = summary.verdict.kind, risk.threshold_count
    if kind == NO_LEAK_FOUND:
        sentences = ["A few may be at risk without this audit detecting them."]
        if summary.run.labelled:
            percent = math.ceil(100 * max(metrics.tpr[RISK_FPR].high for metrics in summary.tested_attacks))
            sentences = [f"The audit cannot rule out that its tests single out up to {percent}% of training records."]
    elif risk.rows is None and kind == LEAK:
        sentences = [
            "The leak shows in the records as a whole, but too few stand out to name them. Any may be affected."
        ]
    elif risk.rows is None:
        sentences = [_UNDETERMINED_RISK]
    elif threshold and threshold.count > threshold.max_by_chance:
        low, high = math.floor(100 * threshold.fraction.low), math.ceil(100 * threshold.fraction.high)
        sentences = [
            f"A test singles these out: it ranks them above at least {1 - RISK_FPR:.0%} of the records that were not "
            f"trained on. Chance would explain about {max(1, round(threshold.expected_by_chance)):,}.",
            f"If the audited records are a random sample, {low}% to {high}% of all training records are affected.",
            "No record is shown to be safe.",
        ]
    elif kind == LEAK and summary.decision and summary.decision.flagged_count:
        sentences = [
            "These were probably trained on.",
            f"Up to {100 * summary.run.settings['fdr']:g}% of such findings are wrong, on average.",
            "Other texts may have been trained on too.",
        ]
    else:
        sentences = [
            f"These stand out as memorised records do: {format_row_numbers(risk.rows)}.",
            "That is an indication, not proof, and the others are not shown to be safe.",
        ]
    return _create_risk_statement(risk, sentences)


def describe_extraction_risk(risk: RecordsAtRisk) -> Statement:
    if risk.rows is None:
        sentences = [_UNDETERMINED_RISK]
    elif risk.rows:
        sentences = [
            "Each has an identifier or a passage that the model reproduces, and did not before fine-tuning.",
            "Only parts of the audited records were tested, so the others are not shown to be safe.",
        ]
    else:
        sentences = ["Only parts of the audited records were tested, so they are not shown to be safe."]
    return _create_risk_statement(risk, sentences)


def _create_risk_statement(risk: RecordsAtRisk, sentences: list[str]) -> Statement:
    if risk.count is None:
        return Statement("Unknown", sentences)
    audited = format_count(risk.audited_count, "audited record")
    if not risk.count:
        return Statement(f"None identified among {audited}", sentences)
    title = f"{risk.count:,} of {audited}"
    if risk.audited_id_count is not None:
        title += f", with {risk.id_count:,} of {format_count(risk.audited_id_count, 'distinct ID')}"
    return Statement(title, sentences)
