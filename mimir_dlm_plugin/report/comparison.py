"""Arranges runs by checkpoint, source and seed, for the tables and figures that compare them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.metrics.roc import Estimate
from mimir_dlm_plugin.results.metric_selection import Metric
from mimir_dlm_plugin.results.schema import TARGET_LABELS
from mimir_dlm_plugin.results.statistics import Metrics
from mimir_dlm_plugin.results.summary import Summary


class Condition(NamedTuple):
    """What the runs of one cell share. They differ in the seed."""

    model: str
    step: int | None
    source: str

    @property
    def checkpoint(self) -> str:
        return self.model if self.step is None else f"{self.model} at step {self.step}"


class AttackLabel(NamedTuple):
    key: str
    access: str
    knowledge: str


class Measurement(NamedTuple):
    attack: Metrics
    estimate: Estimate


def combine_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Return the mean of `estimates`, with the range that their intervals span."""
    values, lows, highs = zip(*estimates, strict=True)
    return Estimate(min(max(fmean(values), min(lows)), max(highs)), min(lows), max(highs))


def _get_sort_key(condition: Condition) -> tuple[object, ...]:
    """Order the numbers in a model's name by value, so that rank8 precedes rank16."""
    padded_model = re.sub(r"[0-9]+", lambda match: match[0].zfill(20), condition.model)
    return padded_model, condition.model, condition.step is None, condition.step, condition.source


def select_metric(runs: Iterable[Summary], requested_metric: Metric | None) -> Metric:
    return requested_metric or Metric("auc" if any(summary.run.labelled for summary in runs) else "share")


@dataclass(frozen=True)
class Comparison:
    runs: Mapping[str, Summary]
    metric: Metric

    @cached_property
    def run_names(self) -> dict[Condition, list[str]]:
        """The runs of each condition, by ascending model, step, source and seed."""
        identities = {name: summary.run.get_identity() for name, summary in self.runs.items()}
        # Runs that repeat a seed differ in something else, so no run of their condition is averaged with another.
        ambiguous_conditions = {identity[:3] for identity, count in Counter(identities.values()).items() if count > 1}
        names_by_condition = defaultdict(list)
        for name in sorted(identities, key=lambda name: identities[name].seed):
            model, step, source, _ = identities[name]
            if (model, step, source) in ambiguous_conditions:
                model = f"{model} ({name})"
            names_by_condition[Condition(model, step, source)].append(name)
        return {condition: names_by_condition[condition] for condition in sorted(names_by_condition, key=_get_sort_key)}

    @property
    def checkpoints(self) -> list[str]:
        return list(dict.fromkeys(condition.checkpoint for condition in self.run_names))

    @property
    def sources(self) -> list[str]:
        return sorted({condition.source for condition in self.run_names})

    @cached_property
    def _measurements(self) -> dict[str, dict[str, Measurement]]:
        """By run name and attack key. An attack for which the metric is undefined is omitted."""
        return {
            name: {
                key: Measurement(attack, estimate)
                for key, attack in summary.attacks.items()
                if (estimate := self.metric.compute_estimate(summary, attack))
            }
            for name, summary in self.runs.items()
        }

    def validate_metric(self) -> None:
        if not any(self._measurements.values()):
            raise AuditError(
                f"None of these runs has the metric {self.metric.label!r}. share and flagged are metrics of `score`, "
                "the others of `run`, and epsilon requires membership assigned at random."
            )

    def get_strongest_attack(self, run_name: str) -> Measurement | None:
        """Return the highest value among the attacks and windows that queried the target."""
        measurements = self._measurements[run_name].values()
        return max(
            (measurement for measurement in measurements if not measurement.attack.result.is_target_independent),
            key=lambda measurement: measurement.estimate.value,
            default=None,
        )

    @cached_property
    def cells(self) -> dict[AttackLabel, dict[Condition, list[Measurement]]]:
        """One measurement for each seed. The attacks are in descending order of their mean.

        Windows are omitted: a run has one only if it is significant, so their mean would be biased.
        """
        cells: dict[AttackLabel, dict[Condition, list[Measurement]]] = {}
        for condition, names in self.run_names.items():
            for name in names:
                for key, measurement in self._measurements[name].items():
                    if not (result := measurement.attack.result).window:
                        label = AttackLabel(key, result.access, result.knowledge)
                        cells.setdefault(label, {}).setdefault(condition, []).append(measurement)

        def get_rank(label: AttackLabel) -> tuple[bool, float, AttackLabel]:
            mean = fmean(seed.estimate.value for seeds in cells[label].values() for seed in seeds)
            return label.knowledge == TARGET_LABELS, -mean, label

        return {label: cells[label] for label in sorted(cells, key=get_rank)}

    def find_differences(self) -> Iterator[str]:
        """Yield a warning for each way in which runs that are shown as comparable differ."""
        fingerprints, differing_cells = defaultdict(set), defaultdict(list)
        for condition, names in self.run_names.items():
            runs = [self.runs[name].run for name in names]
            for run in runs:
                fingerprints[condition.source, run.get_identity().seed].add(run.data["fingerprint"])
            for subject, values in (
                ("weights", {run.target["fingerprint"] for run in runs}),
                ("references", {frozenset(model["fingerprint"] for model in run.references.values()) for run in runs}),
                ("max_length", {run.max_length for run in runs}),
                ("texts", {run.data["fingerprint"] for run in runs}),
            ):
                if len(values) > 1:
                    differing_cells[subject].append(f"{condition.checkpoint} on {condition.source}")
        if sources := sorted({source for (source, _), values in fingerprints.items() if len(values) > 1}):
            yield (
                f"The runs on {', '.join(map(repr, sources))} did not all score the same texts, so a gap between "
                "them may come from the data and not from the model."
            )
        for subject, cells in differing_cells.items():
            remainder = f" and {len(cells) - 1} more" if len(cells) > 1 else ""
            yield f"The seeds of {cells[0]}{remainder} also differ in their {subject}."
