"""Weighted means over independent records, such as a loss per token."""

import math

import numpy as np
from scipy import stats

from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.metrics.roc import Estimate


def estimate_weighted_mean(values: Array, weights: Array) -> tuple[Estimate, float]:
    """Return the mean with a t interval from the ratio estimator's variance, and the two-sided p-value for a mean of 0.

    At least 2 values are required.
    """
    count, mean = len(values), float(np.average(values, weights=weights))
    standard_error = math.sqrt(count / (count - 1) * np.sum((weights * (values - mean)) ** 2)) / float(weights.sum())
    half_width = float(stats.t.ppf(0.975, count - 1)) * standard_error
    p_value = float(2 * stats.t.sf(abs(mean) / standard_error, count - 1)) if standard_error else float(mean == 0)
    return Estimate(mean, mean - half_width, mean + half_width), p_value
