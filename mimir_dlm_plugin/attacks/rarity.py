"""Rarity, an attack introduced by this project. It requires no labels and no training.

Fine-tuning changes the probabilities of common tokens in every text of a domain, but that of a rare token only if it
occurs in the training data. The attack therefore masks a text's rarest tokens, and computes two bounded statistics for
each:

- the gap: the target's log probability minus the reference's;
- the imprint: the part of the gap that no change of hidden state can explain. A different hidden state changes the
  logits only within the span of the reference's output matrix. The residual comes from updates to the token's row of
  the output matrix, which training makes when the token is the label.

The imprint requires only the target's logits and the reference's weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
lazy import torch
lazy from torch import Tensor

from mimir_dlm_plugin.attacks.token_frequency import count_repetitions, estimate_document_frequency
from mimir_dlm_plugin.core.attack import MAX_PASSES, Attack, Setup
from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.options import option, prepared
from mimir_dlm_plugin.core.query import Steps
from mimir_dlm_plugin.core.readout import at_tokens
from mimir_dlm_plugin.core.token_scores import TokenScore
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.probes import mask_gaps, read_masks
from mimir_dlm_plugin.readouts import PairReadout
from mimir_dlm_plugin.utils.rounding import are_equal_after_rounding

# The maximum fraction of a text in one mask, and in all masks together.
_MAX_FRACTION_PER_MASK, _MAX_MASKED_FRACTION = 0.2, 0.5
_RARITY_EXPONENT = 0.75
# The threshold is in standard deviations, so that an imprint at the noise level contributes little.
_IMPRINT_THRESHOLD, _IMPRINT_WEIGHT = 2.0, 1.5
# A standard deviation of the imprints below this value, in nats, is float32 rounding error.
_MIN_IMPRINT_STD = 0.002
# The output matrix is converted to float32 this many rows at a time.
_TILE_SIZE = 4096


@dataclass(frozen=True)
class GapWithImprint(PairReadout):
    """Two columns: the gap and the imprint.

    The imprint is in standard deviations over the vocabulary, and is 0 if training did not change the head.
    """

    cache_name = "GapWithImprint"

    def compare(self, target: Tensor, reference: Tensor, tokens: Tensor) -> Tensor:
        gaps = at_tokens(target, tokens) - at_tokens(reference, tokens)
        return gaps[:, None] * gaps.new_tensor([1, 0])

    def with_heads(self, target: Sequence[Tensor], reference: Sequence[Tensor]) -> PairReadout:
        if not reference or all(_is_head_unchanged(matrix, reference[0]) for matrix in target):
            return self
        return _LeastSquaresResidual(reference[0])


def _is_head_unchanged(matrix: Tensor, reference_matrix: Tensor) -> bool:
    return matrix.shape == reference_matrix.shape and all(
        are_equal_after_rounding(chunk, reference_chunk)
        for chunk, reference_chunk in zip(matrix.split(_TILE_SIZE), reference_matrix.split(_TILE_SIZE), strict=True)
    )


class _LeastSquaresResidual(PairReadout):
    """Least squares of the whole vocabulary's gaps on the reference's output matrix."""

    def __init__(self, matrix: Tensor) -> None:
        self._matrix = matrix
        self._mean = torch.stack([tile.sum(0, dtype=torch.float32) for tile in matrix.split(_TILE_SIZE)]).sum(0)
        self._mean /= len(matrix)
        gram = matrix.new_zeros(matrix.shape[1], matrix.shape[1], dtype=torch.float64)
        for basis in map(self._centre, matrix.split(_TILE_SIZE)):
            gram += basis.T @ basis
        gram.diagonal().add_(1e-7 * gram.diagonal().mean() + 1e-30)
        # Use float64: if training changed the head little, the residual is a small difference of large sums.
        self._inverse_gram = torch.linalg.inv(gram)

    def _centre(self, rows: Tensor) -> Tensor:
        """Softmax is invariant to a constant added to all logits. The result is float32."""
        return rows - self._mean

    def compare(self, target: Tensor, reference: Tensor, tokens: Tensor) -> Tensor:
        gaps = target.sub_(reference).to(self._matrix.device)
        tokens, matrix = tokens.to(gaps.device), self._matrix[: gaps.shape[1]]
        token_gaps = at_tokens(gaps, tokens)
        gaps -= gaps.mean(1, keepdim=True)
        inner_products = gaps.new_zeros(len(gaps), matrix.shape[1], dtype=torch.float64)
        for gap_tile, matrix_tile in zip(gaps.split(_TILE_SIZE, dim=1), matrix.split(_TILE_SIZE), strict=True):
            inner_products += gap_tile @ self._centre(matrix_tile)
        coefficients = inner_products @ self._inverse_gram
        imprint = at_tokens(gaps, tokens) - (coefficients * self._centre(matrix[tokens])).sum(1)
        variance = (gaps.square_().sum(1) - (coefficients * inner_products).sum(1)) / gaps.shape[1]
        return torch.stack([token_gaps, imprint / variance.clamp_min(_MIN_IMPRINT_STD**2).sqrt()], dim=1).float()


@dataclass(frozen=True)
class Rarity(Attack):
    """The effect of fine-tuning on the text's rarest tokens."""

    name = "rarity"
    passes: int = option(4, "masks for each model", low=1, high=MAX_PASSES)
    frequencies: str = option("", "a file of similar texts to count tokens in (default: the audited texts)")
    imprint: bool = option(True, "ablation: false uses only the gaps")
    smoothed_document_frequency: Array = prepared()

    def needs(self) -> Need:
        return Need.SAME_TOKENS

    def prepare(self, setup: Setup) -> Self:
        documents = setup.read(self.frequencies) if self.frequencies else setup.pool
        # The pool's counts include the scored text. An external corpus's counts do not, so add 1.
        frequencies = estimate_document_frequency(documents, setup.pool[0].encoder.size) + bool(self.frequencies)
        setup.note("frequencies", "file" if self.frequencies else "audited texts")
        return replace(
            self, smoothed_document_frequency=frequencies, imprint=self.imprint and setup.provides(Need.BOTH_HEADS)
        )

    def measure(self, doc: Document) -> Steps[float]:
        weights = (self.smoothed_document_frequency[doc.tokens] * count_repetitions(doc.tokens)) ** -_RARITY_EXPONENT
        masks = self.select_masks(doc, weights)
        if self.imprint:
            gaps, imprints = np.concatenate((yield from read_masks(doc, masks, GapWithImprint()))).T
        else:
            gaps, imprints = np.concatenate((yield from mask_gaps(doc, masks))), 0
        evidence = np.tanh(gaps) + _IMPRINT_WEIGHT * (1 + np.tanh(imprints - _IMPRINT_THRESHOLD))
        positions = np.concatenate(masks)
        return TokenScore(positions, evidence, weights[positions])

    def select_masks(self, doc: Document, weights: Array) -> list[Array]:
        """Assign the rarest tokens to masks round-robin, so that adjacent selected tokens are in different masks."""
        masked_fraction = (
            _MAX_MASKED_FRACTION if doc.causal else min(_MAX_MASKED_FRACTION, _MAX_FRACTION_PER_MASK * self.passes)
        )
        ranked_positions = doc.positions[np.argsort(-weights[doc.positions], kind="stable")]
        selected_positions = np.sort(ranked_positions[: max(1, round(masked_fraction * len(ranked_positions)))])
        if doc.causal:
            return [selected_positions]
        masks: list[Array] = []
        while (remaining_passes := self.passes - len(masks)) > 0:
            # Later rounds partition the same tokens again in a random order.
            mask_count = remaining_passes if remaining_passes < 8 else 4
            order = doc.random(f"rarity/{len(masks)}").permutation(selected_positions) if masks else selected_positions
            masks += [np.sort(order[start::mask_count]) for start in range(mask_count)]
        return [mask for mask in masks if len(mask)]
