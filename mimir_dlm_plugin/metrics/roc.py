"""AUC and TPR with their intervals, and tests between attacks. Higher means member; ties are never split."""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

from mimir_dlm_plugin.core.types import Array

_Z_95 = float(stats.norm.ppf(0.975))
_MONTE_CARLO_SAMPLE_COUNT = 4000


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


def _compute_placements(members: Array, nonmembers: Array) -> tuple[Array, Array]:
    """Return DeLong's placement values: for each text, the fraction of its pairs that are ordered correctly."""

    def compute_fraction_below(scores: Array, other_scores: Array) -> Array:
        other_scores = np.sort(other_scores)
        return (np.searchsorted(other_scores, scores, "left") + np.searchsorted(other_scores, scores, "right")) / (
            2 * len(other_scores)
        )

    return compute_fraction_below(members, nonmembers), 1 - compute_fraction_below(nonmembers, members)


def _compute_delong_variance(*placements: Array) -> float:
    return float(sum(values.var(ddof=1) / len(values) for values in placements if len(values) > 1))


def compute_auc_and_error(members: Array, nonmembers: Array) -> tuple[float, float]:
    """Return the AUC and DeLong's standard error."""
    placements = _compute_placements(members, nonmembers)
    return float(placements[0].mean()), math.sqrt(_compute_delong_variance(*placements))


def estimate_auc(members: Array, nonmembers: Array, *, tail_probability: float = 0.025) -> Estimate:
    """Return the AUC with a Wilson interval. `tail_probability` is the error rate of each of its ends.

    The interval uses the larger of DeLong's variance and Newcombe's, so its width is positive at an AUC of 1.
    """
    auc, standard_error = compute_auc_and_error(members, nonmembers)
    member_count, nonmember_count = len(members), len(nonmembers)
    effective_size = (
        member_count
        * nonmember_count
        / (1 + ((member_count + nonmember_count) / 2 - 1) * ((1 - auc) / (2 - auc) + auc / (1 + auc)))
    )
    if standard_error > 0:
        effective_size = min(effective_size, auc * (1 - auc) / standard_error**2)
    effective_size = max(effective_size, min(member_count, nonmember_count))
    z = float(special.ndtri(1 - tail_probability))
    centre = (auc + z**2 / (2 * effective_size)) / (1 + z**2 / effective_size)
    half_width = (
        z * math.sqrt(auc * (1 - auc) / effective_size + z**2 / (4 * effective_size**2)) / (1 + z**2 / effective_size)
    )
    return Estimate(auc, min(auc, max(0.0, centre - half_width)), max(auc, min(1.0, centre + half_width)))


def _count_members_above(members: Array, nonmembers: Array, ranks: Array) -> Array:
    """Count the members that score above the non-member at each of `ranks`. Rank 1 is the highest; 0 is infinity."""
    thresholds = np.concatenate([[np.inf], np.sort(nonmembers)[::-1], [-np.inf, -np.inf]])
    return len(members) - np.searchsorted(np.sort(members), thresholds[ranks], "right")


def _count_allowed_false_positives(nonmembers: Array, fpr: float) -> int:
    return math.floor(fpr * len(nonmembers) + 1e-9)


def estimate_tpr(members: Array, nonmembers: Array, fpr: float) -> Estimate:
    """Return the highest TPR at an FPR of at most `fpr`. The interval includes the threshold's sampling error."""
    rng, member_count = np.random.default_rng(0), len(members)
    # The true threshold lies between two adjacent non-members, whose rank is binomial.
    ranks = rng.binomial(len(nonmembers), fpr, _MONTE_CARLO_SAMPLE_COUNT)
    counts = _count_members_above(
        members, nonmembers, np.concatenate([[_count_allowed_false_positives(nonmembers, fpr) + 1], ranks, ranks + 1])
    )
    tpr = counts[0] / member_count
    lower_counts, upper_counts = np.split(counts[1:], 2)
    low = np.quantile(rng.beta(lower_counts + 1e-9, member_count - lower_counts + 1), 0.025)
    high = np.quantile(rng.beta(upper_counts + 1, member_count - upper_counts + 1e-9), 0.975)
    return Estimate(float(tpr), float(min(low, tpr)), float(max(high, tpr)))


def compute_tpr_upper_bound(members: Array, nonmembers: Array, fpr: float, tail_probability: float) -> float:
    """Return the upper end of `estimate_tpr`'s interval, by an exact sum: sampling cannot resolve a small tail."""
    counts = _count_members_above(members, nonmembers, np.arange(len(nonmembers) + 1) + 1)
    return _compute_rate_upper_bound(counts, len(members), fpr, tail_probability)


def compute_tpr_lower_bound(members: Array, nonmembers: Array, fpr: float, tail_probability: float) -> float:
    """Return the lower end, likewise. It is 1 minus an upper bound on the rate of missed members."""
    counts = _count_members_above(members, nonmembers, np.arange(len(nonmembers) + 1))
    return 1 - _compute_rate_upper_bound(len(members) - counts, len(members), fpr, tail_probability)


def _compute_rate_upper_bound(counts: Array, member_count: int, fpr: float, tail_probability: float) -> float:
    """`counts[k]` is the number of members that count if k non-members are above the true threshold."""
    weights = stats.binom.pmf(np.arange(len(counts)), len(counts) - 1, fpr)
    is_bounded = (counts < member_count) & (weights > 0)
    weights, counts = weights[is_bounded], counts[is_bounded]

    def compute_excess_coverage(rate: float) -> float:
        return float(weights @ special.betainc(counts + 1, member_count - counts, rate)) - (1 - tail_probability)

    return float(optimize.brentq(compute_excess_coverage, 0, 1)) if compute_excess_coverage(1) > 0 else 1.0


def count_required_nonmembers(fpr: float) -> int:
    """Return the minimum sample size at which zero false positives bound the rate by `fpr` at 95% confidence."""
    return math.ceil(math.log(0.05) / math.log1p(-fpr))


def compute_mann_whitney_p_value(members: Array, nonmembers: Array) -> float:
    """Return the one-sided Mann-Whitney p-value."""
    p_value = stats.mannwhitneyu(members, nonmembers, alternative="greater").pvalue
    return 1.0 if math.isnan(p_value) else float(p_value)


def compute_leak_p_value(members: Array, nonmembers: Array) -> float:
    """Test the null hypothesis that members and non-members are exchangeable.

    The test includes the highest ranks, because a few memorised texts barely change the AUC.
    """
    false_positive_counts = np.array([0, _count_allowed_false_positives(nonmembers, 0.01)])
    true_positive_counts = _count_members_above(members, nonmembers, false_positive_counts + 1)
    tail_p_values = stats.hypergeom.sf(
        true_positive_counts - 1,
        len(members) + len(nonmembers),
        len(members),
        true_positive_counts + false_positive_counts,
    )
    return min(1.0, 2 * compute_mann_whitney_p_value(members, nonmembers), 4 * float(tail_p_values.min()))


def compute_paired_difference(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Estimate, float]:
    """Return the AUC difference and DeLong's p-value for two attacks' (member, non-member) scores on the same texts."""
    placement_differences = [
        first_values - second_values
        for first_values, second_values in zip(_compute_placements(*first), _compute_placements(*second), strict=True)
    ]
    auc_difference = float(placement_differences[0].mean())
    standard_error = math.sqrt(_compute_delong_variance(*placement_differences))
    if standard_error == 0 and auc_difference != 0:
        # The sample is too small to estimate the variance, so use its upper bound.
        standard_error = 1 / math.sqrt(min(map(len, placement_differences)))
    p_value = float(2 * stats.norm.sf(abs(auc_difference) / standard_error)) if standard_error else 1.0
    half_width = _Z_95 * standard_error
    return Estimate(auc_difference, auc_difference - half_width, auc_difference + half_width), p_value
