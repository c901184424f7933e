"""The metric that a table or figure shows. The names are those of the gates."""

from dataclasses import dataclass
from typing import Self

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.metrics import epsilon, roc
from mimir_dlm_plugin.metrics.roc import Estimate
from mimir_dlm_plugin.results.analysis import SIGNIFICANCE_LEVEL, Analysis
from mimir_dlm_plugin.results.statistics import Metrics
from mimir_dlm_plugin.settings.gates import Gate

_LABEL_BY_NAME = {
    "auc": "AUC",
    "auc_low": "AUC, lower 95% bound",
    "auc_high": "AUC, upper 95% bound",
    "epsilon": "Lower bound on epsilon",
    "share": "Share trained on",
    "flagged": "Flagged texts",
}


@dataclass(frozen=True)
class Metric:
    """A higher value means more leakage."""

    name: str = "auc"
    fpr: float | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            gate = Gate.parse(f"{text}=0")
        except AuditError:
            gate = Gate("", 0)
        if gate.fpr is not None:
            return cls(f"tpr_at_{gate.fpr:g}", gate.fpr)
        if gate.metric not in _LABEL_BY_NAME:
            raise AuditError(
                f"--metric {text!r} is not one of {', '.join(_LABEL_BY_NAME)} and tpr@FPR, with an FPR below 1. "
                "For example: tpr@1%."
            )
        return cls(gate.metric)

    @property
    def label(self) -> str:
        return _LABEL_BY_NAME[self.name] if self.fpr is None else f"TPR at {self.fpr * 100:g}% FPR"

    @property
    def chance_level(self) -> float | None:
        """The expected value for an attack that guesses, if the metric has one."""
        return 0.5 if self.name == "auc" else self.fpr

    def format_value(self, value: float) -> str:
        return f"{round(value, 1):g}" if self.name == "flagged" else f"{value:.3f}"

    def is_supported(self, attack: Metrics) -> bool:
        """Return whether `attack` scored enough non-members for the metric's FPR."""
        return not self.fpr or attack.supports_fpr(self.fpr)

    def compute_estimate(self, analysis: Analysis, attack: Metrics) -> Estimate | None:
        """Return None if the run does not define the metric. A count or bound has an interval of zero width."""
        if analysis.run.labelled == (self.name in ("share", "flagged")) or not (attack.members and attack.nonmembers):
            return None
        scores = attack.member_scores, attack.nonmember_scores
        if self.fpr is not None:
            return attack.tpr.get(self.fpr) or roc.estimate_tpr(*scores, self.fpr)
        match self.name:
            case "auc":
                return attack.auc
            case "share":
                return analysis.calibration[attack.key].share
            case "auc_low" | "auc_high":
                value = attack.auc.low if self.name == "auc_low" else attack.auc.high
            case "flagged":
                value = analysis.calibration[attack.key].flagged_count
            case _:
                if attack.key not in [metrics.key for metrics in analysis.epsilon_attacks]:
                    return None
                value = epsilon.compute_lower_bound(*scores, SIGNIFICANCE_LEVEL / len(analysis.epsilon_attacks))
        return Estimate(value, value, value)
