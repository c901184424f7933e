"""Estimates how many texts of a corpus contain each token."""

from collections.abc import Iterable

import numpy as np

from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.types import Array

# The weight of the token-id prior, as a number of texts and a length in tokens.
_PRIOR_TEXT_COUNT, _PRIOR_TEXT_LENGTH = 200, 100


def estimate_document_frequency(docs: Iterable[Document], vocabulary_size: int) -> Array:
    """For each token id, return the number of documents that contain it, plus a prior."""
    counts = np.zeros(vocabulary_size)
    for doc in docs:
        counts[doc.tokens] += 1
    # Token ids are roughly ordered by frequency, so Zipf's law on the id approximates a larger corpus.
    return counts + _PRIOR_TEXT_COUNT * np.minimum(1, 0.1 * _PRIOR_TEXT_LENGTH / np.arange(1, vocabulary_size + 1))


def count_repetitions(tokens: Array) -> Array:
    """For each position, return the number of positions that have its token."""
    _, unique_indices, counts = np.unique(tokens, return_inverse=True, return_counts=True)
    return counts[unique_indices]
