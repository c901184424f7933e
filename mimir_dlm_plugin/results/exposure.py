"""Selects the records that a report lists as most exposed."""

import numpy as np

from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.results.analysis import Analysis

_MAX_EXPOSED_RECORDS = 10
# For each exposed text, each token's characters and its leak strength from 0 to 1.
Highlights = list[list[tuple[str, float]]]
TRUNCATION_MARKER = " […]"
"""The token that follows a passage which --max_length truncated."""


def get_exposure_scores(analysis: Analysis) -> Array:
    """Return the scores that rank the exposed texts: the primary attack's, or for `score` the combined scores."""
    return analysis.primary_attack.result.values if analysis.run.labelled else analysis.combined_scores


def select_most_exposed(analysis: Analysis) -> list[int]:
    """Return the indices of distinct records in the run's texts, with any outliers first."""
    scores = get_exposure_scores(analysis)
    candidate_indices = np.flatnonzero(
        analysis.run.candidate_mask & analysis.duplicates.is_first_copy & ~np.isnan(scores)
    )
    order = np.argsort(-scores[candidate_indices], kind="stable")
    ranked_indices = candidate_indices[order[:_MAX_EXPOSED_RECORDS]].tolist()
    outlier_indices = sorted(analysis.outliers, key=lambda index: -analysis.combined_scores[index])
    return list(dict.fromkeys([*outlier_indices, *ranked_indices]))[:_MAX_EXPOSED_RECORDS]
