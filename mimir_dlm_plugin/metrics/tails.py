"""Statistics of the upper tail, where ranks carry too little information.

Excesses over a high quantile are modelled as exponential. A tail score is an excess in units of the mean excess, so
it is comparable between attacks and approximates the negative log of a tail probability, up to a constant.
"""

import math

import numpy as np

from mimir_dlm_plugin.core.types import Array

_TAIL_FRACTION, _MIN_TAIL_COUNT = 0.1, 10
# Scores that tie at the top have no excess, so the scale is at least this fraction of the standard deviation.
_MIN_SCALE_FRACTION = 0.25
_MIN_OUTLIER_SAMPLE_SIZE = 20
_OUTLIER_ERROR_RATE = 0.01
_MIN_OUTLIER_RATIO = 1.5
_MIN_OUTLIER_DEVIATIONS = 8.0
_MIN_COUNT_RATIO = 2


def compute_tail_scores(candidates: Array, nonmembers: Array) -> tuple[Array, Array]:
    """Return the tail scores of both arrays. Non-members are scored leave-one-out, since no candidate is in the fit."""
    if len(nonmembers) < 3:
        return candidates, nonmembers
    descending_scores = np.sort(nonmembers)[::-1]
    tail_count = min(len(nonmembers) - 2, max(_MIN_TAIL_COUNT, int(_TAIL_FRACTION * len(nonmembers))))
    min_scale = _MIN_SCALE_FRACTION * nonmembers.std() + 1e-12
    threshold = descending_scores[tail_count]
    scale = max(descending_scores[:tail_count].mean() - threshold, min_scale)
    is_in_tail = nonmembers >= threshold
    thresholds = np.where(is_in_tail, descending_scores[tail_count + 1], threshold)
    scales = np.where(
        is_in_tail, (descending_scores[: tail_count + 1].sum() - nonmembers) / tail_count - thresholds, scale
    )
    return (candidates - threshold) / scale, (nonmembers - thresholds) / np.maximum(scales, min_scale)


def count_top_percentile(tail_scores: Array) -> int:
    """Count the tail scores that, in the exponential model, at most 1% of the non-members reach."""
    return int(np.sum(tail_scores > math.log(_TAIL_FRACTION / 0.01)))


def shrink_short_texts(scores: Array, token_counts: Array) -> Array:
    """Shrink the scores of short texts towards the median, to the variance of a text with the median token count."""
    is_scored = ~np.isnan(scores)
    median, median_count = np.median(scores[is_scored]), max(np.median(token_counts[is_scored]), 1)
    return median + (scores - median) * np.sqrt(np.minimum(token_counts / median_count, 1))


def find_outliers(candidates: Array, nonmembers: Array, test_count: int) -> Array:
    """Return a mask of the candidates that score far above the non-members and the other candidates.

    `test_count` is the number of score columns that are searched. Real scores have heavier tails than the exponential
    model, so the candidates must also outnumber the non-members that score almost as high.
    """
    no_outliers = np.zeros(len(candidates), dtype=bool)
    # A window that contains the same boilerplate in most texts has no tail to fit.
    distinct_count = len(np.unique(nonmembers.round(5)))
    if distinct_count < max(_MIN_OUTLIER_SAMPLE_SIZE, len(nonmembers) / 2) or not len(candidates):
        return no_outliers
    # A shift of the whole set is a leak that the AUC measures.
    samples = [nonmembers, candidates] if len(candidates) >= _MIN_OUTLIER_SAMPLE_SIZE else [nonmembers]
    for scores in samples:
        center, one_deviation_above = np.quantile(scores, [0.5, 0.84])
        if candidates.max() - center <= _MIN_OUTLIER_DEVIATIONS * (one_deviation_above - center):
            return no_outliers
    median = np.median(nonmembers)
    is_comparable = (nonmembers - median) * _MIN_OUTLIER_RATIO >= candidates.max() - median
    # Exclude comparable non-members from the fit: one that quotes a memorised record scores as high as that record.
    typical_nonmembers = nonmembers[~is_comparable]
    tail_scores = compute_tail_scores(candidates, typical_nonmembers)[0]
    tail_score_threshold = math.log(_TAIL_FRACTION * len(candidates) / _OUTLIER_ERROR_RATE)
    is_outlier = (tail_scores > tail_score_threshold) & (candidates > typical_nonmembers.max())
    expected_count = is_comparable.sum() * len(candidates) / len(nonmembers)
    is_detected = tail_scores.max() > tail_score_threshold + math.log(test_count)
    return is_outlier if is_detected and is_outlier.sum() > _MIN_COUNT_RATIO * expected_count else no_outliers
