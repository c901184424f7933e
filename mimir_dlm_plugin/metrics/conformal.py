"""Conformal inference for texts of unknown membership, calibrated on non-members from the same distribution."""

import math

import numpy as np
from scipy import stats

from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.metrics.roc import Estimate


def compute_p_values(scores: Array, nonmembers: Array) -> Array:
    """Return conformal p-values: for a true non-member, P(p <= a) <= a."""
    exceedance_counts = len(nonmembers) - np.searchsorted(np.sort(nonmembers), scores, "left")
    return (1 + exceedance_counts) / (1 + len(nonmembers))


def adjust_p_values(p_values: Array) -> Array:
    """Apply the Benjamini-Hochberg adjustment, which is valid for conformal p-values (Bates et al., 2023)."""
    return np.atleast_1d(stats.false_discovery_control(p_values))


def estimate_member_fraction(scores: Array, nonmembers: Array) -> Estimate:
    """Return Storey's estimate, computed from the scores at or below the non-members' median.

    Members in that range are counted as non-members, so a weak attack underestimates the fraction.
    """
    median = np.median(nonmembers)
    low_count, low_nonmember_count = int(np.sum(scores <= median)), int(np.sum(nonmembers <= median))
    ratio = (low_count / len(scores)) / (low_nonmember_count / len(nonmembers))
    smoothed_ratio = ((low_count + 0.5) / (len(scores) + 0.5)) / ((low_nonmember_count + 0.5) / (len(nonmembers) + 0.5))
    log_standard_error = math.sqrt(
        1 / (low_count + 0.5) - 1 / (len(scores) + 1) + 1 / (low_nonmember_count + 0.5) - 1 / (len(nonmembers) + 1)
    )
    low = 1 - smoothed_ratio * math.exp(1.96 * log_standard_error)
    high = 1 - smoothed_ratio * math.exp(-1.96 * log_standard_error)
    return Estimate(*np.clip([1 - ratio, min(low, 1 - ratio), max(high, 1 - ratio)], 0, 1).tolist())
