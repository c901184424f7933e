"""Counts the audited records that are at risk. A run that cannot support a count gives None, and never 0."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import stats

from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.metrics.proportions import estimate_proportion
from mimir_dlm_plugin.metrics.roc import Estimate
from mimir_dlm_plugin.results.analysis import SIGNIFICANCE_LEVEL
from mimir_dlm_plugin.results.extraction_summary import NOTHING_EXTRACTED, ExtractionSummary
from mimir_dlm_plugin.results.summary import Summary
from mimir_dlm_plugin.results.verdict import DATA_DIFFER, LEAK, NO_LEAK_FOUND

RISK_FPR = 0.01


@dataclass(frozen=True)
class ThresholdCount:
    """The members that one attack scores above its threshold for `RISK_FPR`."""

    attack: str
    count: int
    fraction: Estimate
    """The fraction of all members that are above this threshold, if the audited ones are a random sample."""
    expected_by_chance: float
    max_by_chance: int
    """The 95th percentile of `count` if members and non-members are exchangeable."""


@dataclass(frozen=True)
class RecordsAtRisk:
    rows: list[int] | None
    """The first row of each distinct record at risk. None if the run cannot tell which records are."""
    audited_count: int
    ids: list[str] = field(default_factory=list)
    """The distinct values of --id_column among all copies of those records."""
    id_count: int | None = None
    """The number of `ids`, plus one for each copy that has no ID."""
    audited_id_count: int | None = None
    """None without --id_column."""
    threshold_count: ThresholdCount | None = None

    @property
    def count(self) -> int | None:
        return None if self.rows is None else len(self.rows)


def find_records_at_risk(summary: Summary) -> RecordsAtRisk:
    """A record is at risk if it is an outlier, is flagged by `score`, or is above the threshold of a leaking `run`."""
    run, duplicates, verdict_kind = summary.run, summary.duplicates, summary.verdict.kind
    is_at_risk = np.isin(np.arange(len(run.candidate_mask)), summary.outliers)
    is_distinct = run.candidate_mask & duplicates.is_first_copy
    is_audited, threshold_count = is_distinct & (duplicates.is_counted | is_at_risk), None
    if summary.decision is not None and verdict_kind == LEAK:
        is_at_risk[run.candidate_mask] |= summary.decision.flagged
        is_audited |= is_distinct & is_at_risk
    elif verdict_kind == LEAK:
        is_above_threshold, threshold_count = _apply_threshold(summary)
        if threshold_count.count > threshold_count.max_by_chance:
            is_at_risk |= is_above_threshold
    is_at_risk &= is_distinct
    is_determined = verdict_kind == NO_LEAK_FOUND or (verdict_kind != DATA_DIFFER and is_at_risk.any())

    def select_ids(mask: Array) -> list[str | None]:
        indices = np.flatnonzero(mask[duplicates.representatives])
        return [run.texts["id"][index] for index in indices] if "id" in run.texts else []

    rows = [run.texts["row"][index] for index in np.flatnonzero(is_at_risk)]
    risk = RecordsAtRisk(rows if is_determined else None, int(is_audited.sum()), threshold_count=threshold_count)
    return _add_ids(risk, select_ids(is_at_risk), select_ids(is_audited))


def _apply_threshold(summary: Summary) -> tuple[Array, ThresholdCount]:
    """Apply the attack with the highest TPR, as a gate does. That selection biases the count slightly upwards."""
    attacks = [metrics for metrics in summary.target_dependent_attacks if metrics.members and metrics.nonmembers]
    attack = max(attacks, key=lambda metrics: metrics.tpr[RISK_FPR])
    rank = int(RISK_FPR * attack.nonmembers) + 1
    threshold = np.sort(attack.nonmember_scores)[-rank]
    is_counted_member = summary.run.candidate_mask & summary.duplicates.is_counted
    is_above_threshold = is_counted_member & (attack.result.values > threshold)
    count = int(is_above_threshold.sum())
    # The threshold is an order statistic of the non-members, so the count is beta-binomial under exchangeability.
    chance_count = stats.betabinom(attack.members, rank, attack.nonmembers + 1 - rank)
    return is_above_threshold, ThresholdCount(
        attack=attack.key,
        count=count,
        fraction=estimate_proportion(count, attack.members),
        expected_by_chance=float(chance_count.mean()),
        max_by_chance=int(chance_count.ppf(1 - SIGNIFICANCE_LEVEL)),
    )


def find_extracted_records(summary: ExtractionSummary) -> RecordsAtRisk:
    """A record is at risk if it contains a memorised value, from whichever record that value was recovered."""
    columns, member_ids = summary.columns, summary.run.member_ids
    has_memorised_value = np.isin(columns["value_index"], columns["value_index"][summary.is_memorised])
    audited_rows, rows = (
        np.unique(columns["row"][mask]).astype(int).tolist()
        for mask in (summary.is_member, summary.is_member & has_memorised_value)
    )
    is_determined = summary.verdict.kind == NOTHING_EXTRACTED or bool(rows and summary.memorised.value)

    ids, audited_ids = (
        [record_id for row in selected_rows for record_id in member_ids.get(str(row), [])]
        for selected_rows in (rows, audited_rows)
    )
    return _add_ids(RecordsAtRisk(rows if is_determined else None, len(audited_rows)), ids, audited_ids)


def _add_ids(risk: RecordsAtRisk, ids: Sequence[str | None], audited_ids: Sequence[str | None]) -> RecordsAtRisk:
    def count_distinct(values: Sequence[str | None]) -> int:
        return len({value or index for index, value in enumerate(values)})

    risk = replace(risk, audited_id_count=count_distinct(audited_ids) or None)
    if risk.rows is None or not audited_ids:
        return risk
    return replace(risk, ids=list(dict.fromkeys(filter(None, ids))), id_count=count_distinct(ids))
