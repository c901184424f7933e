"""The statistics across stored runs: series of checkpoints, paired tests of neighbours, and the selected checkpoint."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from mimir_dlm_plugin.core.query import TARGET
from mimir_dlm_plugin.metrics.roc import Estimate
from mimir_dlm_plugin.results.analysis import SIGNIFICANCE_LEVEL
from mimir_dlm_plugin.results.identity import RunIdentity
from mimir_dlm_plugin.results.schema import RunRecord
from mimir_dlm_plugin.results.selection import Candidate, Selection, get_loss_definition, select_checkpoint
from mimir_dlm_plugin.results.summary import Summary


@dataclass(frozen=True)
class SweepPoint:
    """One run."""

    name: str
    identity: RunIdentity
    summary: Summary

    def __repr__(self) -> str:
        return f"<SweepPoint {self.name}: AUC {self.auc.value:.3f}>"

    @property
    def held_out_loss(self) -> Estimate | None:
        return self.summary.held_out_loss.get(TARGET)

    @property
    def auc(self) -> Estimate:
        """The highest AUC of any attack, which is that of `summary.primary_attack`."""
        return self.summary.primary_attack.auc


class PairedChange(NamedTuple):
    difference: Estimate
    """The later checkpoint's value minus the earlier one's."""
    p_value: float
    """Two-sided, and multiplied by the number of pairs in the series (Bonferroni)."""

    @property
    def is_significant(self) -> bool:
        return self.p_value < SIGNIFICANCE_LEVEL


@dataclass(frozen=True)
class NeighbourTest:
    """A change is None if the two runs do not have that measurement on the same texts."""

    earlier: SweepPoint
    later: SweepPoint
    auc_change: PairedChange | None
    loss_change: PairedChange | None


@dataclass(frozen=True)
class Series:
    """The checkpoints of one model on one source with one seed, by ascending step."""

    model: str
    source: str
    seed: int
    points: list[SweepPoint]
    attack: str | None
    """The attack that `neighbour_tests` compare: of those in every run, the one with the highest mean AUC."""
    neighbour_tests: list[NeighbourTest]

    def __repr__(self) -> str:
        return f"<Series of {self.model} on {self.source} with seed {self.seed}: {len(self.points)} checkpoints>"


@dataclass(frozen=True)
class SweepSummary:
    series: list[Series]
    selection: Selection

    def __repr__(self) -> str:
        selected_name = self.selected.name if self.selected else "none"
        return f"<SweepSummary: {len(self.points)} runs in {len(self.series)} series; selected: {selected_name}>"

    @property
    def points(self) -> list[SweepPoint]:
        return [point for series in self.series for point in series.points]

    @property
    def selected(self) -> Candidate | None:
        return self.selection.selected

    @property
    def gate_failures(self) -> list[str]:
        """The run and the reason, for each gate that any run failed."""
        return [f"{point.name}: {gate.reason}" for point in self.points for gate in point.summary.gates if gate.reason]


def analyze_sweep(runs_by_name: Mapping[str, RunRecord | Summary]) -> SweepSummary:
    """The result does not depend on the order of `runs_by_name`."""
    points = [
        SweepPoint(name, summary.run.get_identity(), summary)
        for name, run in runs_by_name.items()
        for summary in [run if isinstance(run, Summary) else Summary(run)]
    ]
    points.sort(key=lambda point: (point.identity.model, _get_order(point), point.name))
    points_by_series = defaultdict(list)
    for point in points:
        points_by_series[point.identity.model, point.identity.source, point.identity.seed].append(point)
    return SweepSummary(
        [_create_series(*key, points_by_series[key]) for key in sorted(points_by_series)],
        select_checkpoint({point.name: point.summary for point in points}),
    )


def _get_order(point: SweepPoint) -> float:
    return math.inf if point.identity.step is None else point.identity.step


def _create_series(model: str, source: str, seed: int, points: list[SweepPoint]) -> Series:
    shared_keys = set.intersection(*({metrics.key for metrics in point.summary.tested_attacks} for point in points))
    attack = max(
        sorted(shared_keys),
        key=lambda key: fmean(point.summary.attacks[key].auc.value for point in points),
        default=None,
    )
    pairs = [pair for pair in itertools.pairwise(points) if _get_order(pair[0]) < _get_order(pair[1])]
    tests = []
    for earlier, later in pairs:
        summaries = earlier.summary, later.summary
        has_same_texts = earlier.summary.run.texts == later.summary.run.texts
        results = (_compare_aucs(*summaries, attack), _compare_losses(*summaries)) if has_same_texts else (None, None)
        auc_change, loss_change = (
            PairedChange(result[0], min(1.0, result[1] * len(pairs))) if result else None for result in results
        )
        tests.append(NeighbourTest(earlier, later, auc_change, loss_change))
    return Series(model, source, seed, points, attack, tests)


def _compare_aucs(earlier: Summary, later: Summary, attack: str | None) -> tuple[Estimate, float] | None:
    if attack is None:
        return None
    return later.compare_scores(later.run.attacks[attack].values, earlier.run.attacks[attack].values)


def _compare_losses(earlier: Summary, later: Summary) -> tuple[Estimate, float] | None:
    summaries = later, earlier
    if get_loss_definition(earlier) != get_loss_definition(later) or not all(
        TARGET in summary.held_out_loss for summary in summaries
    ):
        return None
    losses = [np.array(summary.run.held_out_loss[TARGET], dtype=float) for summary in summaries]
    return later.estimate_token_mean(losses[0] - losses[1])
