"""What the canaries show for each number of repetitions: a bound on epsilon, and extraction."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

lazy from mimir_dlm_plugin.metrics import epsilon, gaussian_dp

_SIGNIFICANCE_LEVEL = 0.05


class CanaryMeasurements(TypedDict):
    """Stored as `canaries` in run.json and extraction.json. Each list has one element per canary."""

    is_member: list[bool]
    repetitions: list[int]
    is_extracted: list[bool | None]
    """Whether the target recovers the secret and the reference does not. None if the secret is in no token."""
    scores: dict[str, list[float | None]]


@dataclass(frozen=True)
class CanaryLevel:
    """The canaries with one number of repetitions. Their epsilon is that of a record with so many copies."""

    repetitions: int
    members: int
    nonmembers: int
    tested: int
    """The members whose secret was decoded."""
    extracted: int
    epsilon: float
    """Steinke's lower bound."""
    epsilon_f_dp: float
    max_epsilon: float
    """The bound that perfect scores would give."""


def summarize_canaries(
    measurements: CanaryMeasurements | None, significance_level: float = _SIGNIFICANCE_LEVEL
) -> list[CanaryLevel]:
    if measurements is None:
        return []
    is_member, repetitions = np.array(measurements["is_member"]), np.array(measurements["repetitions"])
    is_extracted = np.array(measurements["is_extracted"], dtype=float)
    columns = [np.array(scores, dtype=float) for scores in measurements["scores"].values()]
    columns = [scores for scores in columns if not np.isnan(scores).all()]
    level, levels = significance_level / max(len(columns), 1), []
    for count in np.unique(repetitions).tolist():
        masks = (repetitions == count) & is_member, (repetitions == count) & ~is_member
        class_scores = [
            (scores[masks[0] & ~np.isnan(scores)], scores[masks[1] & ~np.isnan(scores)]) for scores in columns
        ]
        class_scores = [pair for pair in class_scores if sum(map(len, pair))]
        member_count, nonmember_count = (int(mask.sum()) for mask in masks)
        levels.append(
            CanaryLevel(
                repetitions=count,
                members=member_count,
                nonmembers=nonmember_count,
                tested=int(np.sum(masks[0] & ~np.isnan(is_extracted))),
                extracted=int(np.nansum(is_extracted[masks[0]])),
                epsilon=max((epsilon.compute_lower_bound(*pair, level=level) for pair in class_scores), default=0.0),
                epsilon_f_dp=max(
                    (gaussian_dp.estimate_epsilon(*pair, level=level) for pair in class_scores), default=0.0
                ),
                max_epsilon=epsilon.compute_max_bound(member_count, nonmember_count, level),
            )
        )
    return levels


def get_single_copy_level(levels: list[CanaryLevel]) -> CanaryLevel | None:
    """Only canaries with one copy bound the epsilon of a single record."""
    return next((level for level in levels if level.repetitions == 1), None)


def find_extractable_repetitions(levels: list[CanaryLevel]) -> int | None:
    """Return the fewest repetitions at which a secret is extracted. Guessing one has a negligible probability."""
    return next((level.repetitions for level in levels if level.extracted), None)


def format_canary_findings(levels: list[CanaryLevel]) -> Iterator[str]:
    for level in (level for level in levels if level.members):
        copies = "once" if level.repetitions == 1 else f"{level.repetitions} times"
        yield (
            f"Canaries inserted {copies}: {level.extracted} of {level.tested} secrets are extracted. Epsilon"
            f"{'' if level.repetitions == 1 else ' for all the copies together'} is at least {level.epsilon:.2f} "
            f"(Steinke's bound, 95% confidence, delta {epsilon.DELTA:g}); the f-DP estimate, which is no bound, is "
            f"{level.epsilon_f_dp:.2f}."
        )
    if (repetitions := find_extractable_repetitions(levels)) is not None:
        yield f"Secrets become extractable at {repetitions} {'repetition' if repetitions == 1 else 'repetitions'}."
    elif tested_counts := [level.repetitions for level in levels if level.tested]:
        yield f"No canary's secret is extractable at up to {max(tested_counts)} repetitions."


def serialize_canaries(levels: list[CanaryLevel]) -> dict[str, Any] | None:
    if not levels:
        return None
    single_copy = get_single_copy_level(levels)
    return {
        "epsilon": single_copy and single_copy.epsilon,
        "epsilon_f_dp": single_copy and single_copy.epsilon_f_dp,
        "extractable_at_repetitions": find_extractable_repetitions(levels),
        "levels": list(map(vars, levels)),
    }
