"""Finds where a document's scored turns start and end, so that canvases are aligned as they were in training."""

import functools

import numpy as np

from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.types import Array


def find_turn_boundaries(document: Document, tokens: Array) -> Array:
    """Return the index in `tokens` at which each turn starts, and the index after its end.

    `tokens` are the document's, or a rewritten version. If their length differs, all turns count as one.
    """
    boundaries = _find_document_boundaries(document)
    if len(tokens) == len(document.tokens) or not len(boundaries):
        return boundaries
    prefix_length = _count_common_prefix(document.tokens[: boundaries[0]], tokens)
    suffix_length = _count_common_prefix(document.tokens[boundaries[-1] :][::-1], tokens[::-1])
    return np.array([prefix_length, len(tokens) - suffix_length])


@functools.lru_cache(maxsize=1)
def _find_document_boundaries(document: Document) -> Array:
    """A turn is a run of scored tokens with no prompt token between them."""
    positions = document.scorable_positions
    turn_indices = np.searchsorted(document.prompt_positions, positions)
    turns = np.split(positions, np.flatnonzero(np.diff(turn_indices)) + 1) if len(positions) else []
    return np.array([_add_delimiters(document, int(turn[0]), int(turn[-1]) + 1) for turn in turns], dtype=int).flatten()


def _add_delimiters(document: Document, start: int, end: int) -> tuple[int, int]:
    """Extend a turn by the special token that opens it, and by the one that closes it with its line break."""
    tokens, encoder = document.tokens, document.encoder
    if start > 1 and tokens[start - 1] in encoder.special_ids:
        start -= 1
    if end < len(tokens) and tokens[end] in encoder.special_ids:
        end += 1
        if end < len(tokens) and encoder.tokenizer.decode(tokens[end]).isspace():
            end += 1
    return start, end


def _count_common_prefix(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    return int(np.flatnonzero(first[:length] != second[:length]).min(initial=length))
