"""Scores that are a mean over tokens, and their values on the first or last tokens of a text.

A trainer that truncates, or that computes its loss only on the end of a text or chat, leaks only a part of each text.
The mean over the whole text reduces that signal, so a run also tests these windows. They require no additional forward
pass.
"""

from typing import ClassVar, Self

import numpy as np

from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.types import Array

LEADING, TRAILING, LAST_TURN = "first", "last", "last_turn"
WHOLE_TEXT = "all"
_TRAILING_LENGTHS = 2 ** np.arange(3, 18)
_LEADING_LENGTHS = np.sort(np.concatenate([_TRAILING_LENGTHS, _TRAILING_LENGTHS * 3 // 2]))
WINDOW_NAMES = (
    *(f"{LEADING}{length}" for length in _LEADING_LENGTHS),
    *(f"{TRAILING}{length}" for length in _TRAILING_LENGTHS),
    LAST_TURN,
)


class TokenScore(float):
    """The weighted mean of `evidence`, which has one value for each of `positions`. Higher means member."""

    norm_order: ClassVar[int] = 1
    """The weighted sum is divided by this norm of the weights, which must not be negative."""
    positions: Array
    evidence: Array
    weights: Array

    def __new__(cls, positions: Array, evidence: Array, weights: Array | None = None) -> Self:
        evidence, weights = np.asarray(evidence), np.ones(len(evidence)) if weights is None else np.asarray(weights)
        score = super().__new__(cls, weights @ evidence / np.linalg.norm(weights, cls.norm_order))
        score.positions, score.evidence, score.weights = np.asarray(positions), evidence, weights
        return score

    def __reduce__(self) -> tuple[type[Self], tuple[Array, Array, Array]]:
        return type(self), (self.positions, self.evidence, self.weights)


class StandardizedScore(TokenScore):
    """A weighted sum whose variance does not depend on the text's length, if the tokens' evidence is independent."""

    norm_order = 2


def compute_window_scores(score: TokenScore, document: Document) -> Array:
    """Return the score of each window of `WINDOW_NAMES`, or NaN for a window with no scored token."""
    order = np.argsort(score.positions, kind="stable")
    weights = score.weights[order]
    starts, ends = _find_window_bounds(score.positions[order], document)
    weight_sums, evidence_sums = (
        np.cumulative_sum(values, dtype=float, include_initial=True)
        for values in (weights**score.norm_order, weights * score.evidence[order])
    )
    norms = (weight_sums[ends] - weight_sums[starts]) ** (1 / score.norm_order)
    with np.errstate(invalid="ignore"):
        return ((evidence_sums[ends] - evidence_sums[starts]) / norms).astype(np.float32)


def count_window_tokens(document: Document) -> Array:
    """Return the number of scored tokens in each window of `WINDOW_NAMES`."""
    starts, ends = _find_window_bounds(document.positions, document)
    return ends - starts


def _find_window_bounds(positions: Array, document: Document) -> tuple[Array, Array]:
    """Return each window's start and end as indices into the sorted `positions`.

    A leading length counts special tokens, as `max_length` does. For a text with a prompt, the only trailing window is
    the last turn.
    """
    leading_special_token_count = len(document.encoder.traits.lead) if document.is_framed else 0
    leading_ends = np.searchsorted(positions, _LEADING_LENGTHS - leading_special_token_count)
    trailing_starts = np.searchsorted(positions, len(document.tokens) - _TRAILING_LENGTHS)
    prompt_positions = document.prompt_positions
    if len(prompt_positions):
        trailing_starts[:] = len(positions)
    last_prompt_position = prompt_positions[prompt_positions < positions[-1]].max(initial=-1)
    starts = [np.zeros_like(leading_ends), trailing_starts, np.searchsorted(positions, [last_prompt_position])]
    return np.concatenate(starts), np.concatenate([leading_ends, np.full(len(trailing_starts) + 1, len(positions))])
