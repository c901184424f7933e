"""A run's statistics, with the verdict and the gates that follow from them."""

from dataclasses import dataclass
from functools import cached_property

from mimir_dlm_plugin.results.analysis import Analysis
from mimir_dlm_plugin.results.gates import GateResult, evaluate_gates
from mimir_dlm_plugin.results.verdict import Verdict, compute_verdict


@dataclass(frozen=True)
class Summary(Analysis):
    def __repr__(self) -> str:
        if not self.run.attacks:
            return f"<Summary of {self.run.target['name']}: no results>"
        best = self.primary_attack
        return f"<Summary of {self.run.target['name']}: {self.verdict.kind}; AUC {best.auc.value:.3f} by {best.key}>"

    @cached_property
    def verdict(self) -> Verdict:
        return compute_verdict(self)

    @cached_property
    def gates(self) -> list[GateResult]:
        return evaluate_gates(self, self.verdict)
