"""The statistics of one attack's scores."""

from dataclasses import dataclass

import numpy as np

from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.metrics import conformal, roc
from mimir_dlm_plugin.metrics.roc import Estimate
from mimir_dlm_plugin.results.duplicates import Duplicates
from mimir_dlm_plugin.results.schema import Result, resolve_key

FPRS = (0.1, 0.01, 0.001)


@dataclass(frozen=True)
class Metrics:
    """Computed on distinct records that are in one set only. The p-values are not corrected for multiplicity."""

    key: str
    result: Result
    member_scores: Array
    nonmember_scores: Array
    auc: Estimate
    tpr: dict[float, Estimate]
    p_leak: float
    p_inverted: float
    """The p-value for non-members scoring higher."""

    def __repr__(self) -> str:
        auc = "{:.3f} [{:.3f}, {:.3f}]".format(*self.auc)
        return f"<Metrics of {self.key}: AUC {auc} on {self.members} + {self.nonmembers} texts>"

    @classmethod
    def compute(cls, key: str, result: Result, members: Array, nonmembers: Array) -> Metrics:
        if len(members) and len(nonmembers):
            auc = roc.estimate_auc(members, nonmembers)
            tpr_by_fpr = {fpr: roc.estimate_tpr(members, nonmembers, fpr) for fpr in FPRS}
            p_leak = roc.compute_leak_p_value(members, nonmembers)
            p_inverted = roc.compute_mann_whitney_p_value(nonmembers, members)
        else:
            auc, tpr_by_fpr = Estimate(0.5, 0.0, 1.0), dict.fromkeys(FPRS, Estimate(0.0, 0.0, 1.0))
            p_leak = p_inverted = 1.0
        return cls(
            key=key,
            result=result,
            member_scores=members,
            nonmember_scores=nonmembers,
            auc=auc,
            tpr=tpr_by_fpr,
            p_leak=p_leak,
            p_inverted=p_inverted,
        )

    @property
    def members(self) -> int:
        return len(self.member_scores)

    @property
    def nonmembers(self) -> int:
        return len(self.nonmember_scores)

    def supports_fpr(self, fpr: float) -> bool:
        return self.nonmembers >= roc.count_required_nonmembers(fpr)


class MetricsByKey(dict[str, Metrics]):
    """Accepts the abbreviated keys of `RunRecord.get_result`, and lists the valid keys in its `KeyError`."""

    def __missing__(self, key: str) -> Metrics:
        return self[resolve_key(key, {full_key: metrics.result for full_key, metrics in self.items()})]


@dataclass(frozen=True)
class Calibration:
    """The result of `score`. The arrays have one element for each text of unknown membership."""

    p_values: Array
    flagged: Array
    flagged_count: int
    """The number of distinct flagged records."""
    p_set: float
    p_any: float
    """The smallest false-discovery rate at which a text is flagged, which is Simes's p-value for the set."""
    share: Estimate
    candidate_count: int
    nonmembers: int
    """The number of distinct non-members that the p-values are based on."""

    def __repr__(self) -> str:
        return f"<Calibration: {self.flagged_count} of {self.candidate_count} texts flagged, p_set={self.p_set:.2g}>"

    @classmethod
    def compute(cls, scores: Array, candidate_mask: Array, duplicates: Duplicates, fdr: float) -> Calibration:
        scores = scores[duplicates.representatives]
        is_scored = ~np.isnan(scores)
        is_distinct = is_scored & duplicates.is_first_copy
        candidates, nonmembers = scores[is_distinct & candidate_mask], scores[is_distinct & ~candidate_mask]
        p_values = np.where(is_scored, conformal.compute_p_values(scores, nonmembers), np.nan)
        is_counted = is_scored & duplicates.is_counted
        tested_p_values = p_values[is_counted & candidate_mask]
        adjusted_p_values = conformal.adjust_p_values(tested_p_values)
        flagged = candidate_mask & (p_values <= tested_p_values[adjusted_p_values <= fdr].max(initial=0))
        class_scores = scores[is_counted & candidate_mask], scores[is_counted & ~candidate_mask]
        return cls(
            p_values=p_values[candidate_mask],
            flagged=flagged[candidate_mask],
            flagged_count=int(np.sum(flagged & is_distinct)),
            p_set=roc.compute_leak_p_value(*class_scores) if all(map(len, class_scores)) else 1.0,
            p_any=float(adjusted_p_values.min(initial=1)),
            share=conformal.estimate_member_fraction(candidates, nonmembers),
            candidate_count=len(candidates),
            nonmembers=len(nonmembers),
        )
