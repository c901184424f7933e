"""Lists what a run tested and what it did not, for a reader who is not a statistician."""

from collections.abc import Iterator
from typing import NamedTuple

from mimir_dlm_plugin.core.capabilities import WEIGHTS_ACCESS
from mimir_dlm_plugin.core.extraction import WINDOW
from mimir_dlm_plugin.core.texts import MEMBER, NONMEMBER
from mimir_dlm_plugin.extraction.detectors import NAME
from mimir_dlm_plugin.report.plain_language import format_count
from mimir_dlm_plugin.results.canaries import CanaryLevel
from mimir_dlm_plugin.results.extraction_summary import ExtractionSummary
from mimir_dlm_plugin.results.summary import Summary
from mimir_dlm_plugin.tokenization.scopes import is_prompt_scope

_DESCRIPTION_BY_SPAN_TYPE = {
    "email": "email addresses",
    "phone": "phone numbers",
    "number": "long numbers",
    "key": "keys",
    NAME: "names",
    WINDOW: "random passages",
}
_OTHER_RECORDS = "Any training record that was not given to the audit, and the data from before fine-tuning."


class CoverageLists(NamedTuple):
    tested: list[str]
    not_tested: list[str]


def count_distinct_records(summary: Summary) -> tuple[int, int]:
    """Return the numbers of candidates and of non-members that the statistics count."""
    is_counted, candidate_mask = summary.duplicates.is_counted, summary.run.candidate_mask
    return int((is_counted & candidate_mask).sum()), int((is_counted & ~candidate_mask).sum())


def describe_coverage(summary: Summary) -> CoverageLists:
    results = [metrics.result for metrics in summary.tested_attacks]
    candidate_count, nonmember_count = count_distinct_records(summary)
    candidates = format_count(candidate_count, "training record" if summary.run.labelled else "text")
    has_prompt_scope = any(is_prompt_scope(result.scope) for result in results)
    reads_weights = any(result.access == WEIGHTS_ACCESS for result in results)
    tested = [
        f"Whether the model reveals which records it was trained on: {candidates} against {nonmember_count:,} that it "
        f"was not trained on{', in both prompts and responses' if has_prompt_scope else ''}. Copies count once.",
        f"{format_count(len({result.name for result in results}), 'kind')} of test, with access to the model's "
        f"{'outputs and weights' if reads_weights else 'outputs'}.",
    ]
    not_tested = ["Whether the model can be made to reproduce the text of the records.", _OTHER_RECORDS]
    if not reads_weights:
        not_tested.append("What the model's weights reveal to someone who has a copy of them.")
    if not (has_prompt_scope or summary.run.data.get("tokenization", {}).get("includes_prompts")):
        not_tested.append("Prompts and user turns, if the records have any.")
    return CoverageLists(
        [*(tested if results else ["Nothing: no test queried the model."]), *_describe_canaries(summary.canaries)],
        [*not_tested, *_describe_omitted_text(summary)],
    )


def _describe_omitted_text(summary: Summary) -> Iterator[str]:
    run = summary.run
    if fields := run.data.get("coverage", {}).get("unaudited_fields"):
        yield f"These fields of the records: {', '.join(fields)}."
    if run.settings.get("max_texts"):
        yield f"Any record outside a random sample of {run.settings['max_texts']:,} from each file."
    if run.cut:
        yield f"The ends of {format_count(len(run.cut), 'long record')}."
    duplicates = summary.duplicates
    overlap_count = int((run.candidate_mask & duplicates.is_first_copy & duplicates.is_in_both_sets).sum())
    if overlap_count:
        yield f"{format_count(overlap_count, 'record')} that both sets contain."
    if run.left_out:
        yield f"{format_count(len(run.left_out), 'record')} with no text to score."


def describe_extraction_coverage(summary: ExtractionSummary) -> CoverageLists:
    run, span_types = summary.run, list(summary.recovery)
    descriptions = ", ".join(_DESCRIPTION_BY_SPAN_TYPE.get(name, f"values of {name}") for name in span_types)
    nonmember_count = run.record_counts.get(NONMEMBER)
    tested = [
        f"Whether the model reproduces a hidden part of a record from the text around it, on "
        f"{format_count(run.record_counts[MEMBER], 'training record')}"
        + (f" and {nonmember_count:,} that it was not trained on." if nonmember_count else "."),
        f"The hidden parts: {descriptions or 'none that is specific to a record'}.",
    ]
    if summary.decoy_test.p_value is not None:
        tested.append("Whether it tells the true identifiers from random ones.")
    not_tested = [
        "Whether the model reveals that a whole record was used for training.",
        f"The rest of each record{'' if NAME in span_types else ', including names'}, and other ways of prompting.",
        _OTHER_RECORDS,
    ]
    if set(span_types) <= {WINDOW}:
        not_tested.insert(0, "Identifiers: none that is specific to a record was detected.")
    # The notes are the run's untested fields and secrets, and its truncated and excluded texts.
    return CoverageLists([*tested, *_describe_canaries(summary.canaries)], [*not_tested, *run.notes])


def _describe_canaries(levels: list[CanaryLevel]) -> Iterator[str]:
    if member_count := sum(level.members for level in levels):
        yield f"{format_count(member_count, 'artificial record')} with random secrets, added to the training data."
