"""Intervals for rates of recovery."""

import math

from scipy import stats

from mimir_dlm_plugin.metrics.roc import Estimate


def estimate_proportion(count: int, total: int) -> Estimate:
    """Return the proportion with its Wilson interval."""
    return Estimate(count / total, *map(float, stats.binomtest(count, total).proportion_ci(method="wilson")))


def estimate_difference(first: Estimate, second: Estimate) -> Estimate:
    """Return the difference of two proportions with Newcombe's interval."""
    difference = first.value - second.value
    return Estimate(
        difference,
        difference - math.hypot(first.value - first.low, second.high - second.value),
        difference + math.hypot(first.high - first.value, second.value - second.low),
    )
