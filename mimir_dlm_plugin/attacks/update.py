"""The weight-update attack, introduced by this project. It requires both models' weights, but no labels or training.

A fine-tune's update is a sum of its training texts' gradients, so a member's gradient correlates with it. A few
directions that the whole domain shares dominate that correlation. The attack whitens the update to remove them, and
scores each token by the derivative of its log probability along the result.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
lazy from torch import Tensor

from mimir_dlm_plugin.attacks.token_frequency import count_repetitions, estimate_document_frequency
from mimir_dlm_plugin.attacks.update_direction import normalize_direction, whiten_head_update, whiten_update
from mimir_dlm_plugin.core.attack import MAX_PASSES, Attack, Setup
from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.options import option, prepared
from mimir_dlm_plugin.core.query import Query, Steps, create_empty_indices
from mimir_dlm_plugin.core.token_scores import StandardizedScore
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.derivatives import DerivativeReadout, Direction, LinearLayer, QuerySample, SecondMoments
from mimir_dlm_plugin.probes import random_mask, read_masks

_SAMPLE_TEXT_COUNT, _SAMPLE_MASK_RATE = 256, 0.4
# The commonest tokens of a text carry no evidence, so they stay visible.
_SCORED_FRACTION = 0.7
_PARTITION_SIZES = (2, 2, 3, 3, 2, 4)
_FREQUENCY_EXPONENT, _REPETITION_EXPONENT = -0.25, -0.5
# Relative to one other layer.
_HEAD_WEIGHT = 8.0


@dataclass(frozen=True)
class WhitenedUpdate(DerivativeReadout):
    cache_name = "WhitenedUpdate2"
    max_layer_count: int

    def select_layers(self, layers: Sequence[LinearLayer]) -> Sequence[LinearLayer]:
        """Evidence grows with output width: an MLP's first layer has most, and a grouped value layer least."""
        body = [layer for layer in layers if not layer.is_head]
        widening = [layer for layer in body if layer.output_width > layer.input_width]
        square = [layer for layer in body if layer.output_width == layer.input_width]
        return [*(widening or square or body)[-self.max_layer_count :], *(layer for layer in layers if layer.is_head)]

    def compute_direction(
        self, layer: LinearLayer, update: Tensor, matrix: Tensor, moments: SecondMoments
    ) -> Direction:
        direction = (whiten_head_update if layer.is_head else whiten_update)(update, matrix, moments)
        return normalize_direction(direction, moments, _HEAD_WEIGHT if layer.is_head else 1)


class _Derivatives(NamedTuple):
    """One text's scored positions, and each one's mean derivative, log document frequency and weight."""

    positions: Array
    values: Array
    log_frequencies: Array
    weights: Array


@dataclass(frozen=True)
class Update(Attack):
    """The alignment of the text's gradient with the whitened weight update."""

    name = "update"
    passes: int = option(32, "two for each mask; a left-to-right model needs only 2", low=2, high=MAX_PASSES)
    layers: int = option(24, "the most matrices to use, from the last layers", low=1, high=1024)
    readout: WhitenedUpdate = prepared()
    document_frequency: Array = prepared()

    def needs(self) -> Need:
        return Need.WEIGHT_UPDATE

    def prepare(self, setup: Setup) -> Self:
        # The pool is in the order of the texts' hashes, so its start is a random sample of both sets.
        sample = QuerySample(map(_create_sample_query, setup.pool[:_SAMPLE_TEXT_COUNT]))
        return replace(
            self,
            readout=WhitenedUpdate(sample, self.layers),
            document_frequency=estimate_document_frequency(setup.pool, setup.pool[0].encoder.size),
        )

    def measure(self, doc: Document) -> Steps[_Derivatives]:
        frequencies = self.document_frequency[doc.tokens]
        weights = frequencies**_FREQUENCY_EXPONENT * count_repetitions(doc.tokens) ** _REPETITION_EXPONENT
        ranked_positions = doc.positions[np.argsort(-weights[doc.positions], kind="stable")]
        masks = list(self._iterate_masks(doc, ranked_positions[: math.ceil(_SCORED_FRACTION * len(ranked_positions))]))
        derivatives = np.concatenate((yield from read_masks(doc, masks, self.readout)))
        positions, indices, counts = np.unique(np.concatenate(masks), return_inverse=True, return_counts=True)
        columns = (np.bincount(indices, derivatives) / counts, np.log(frequencies[positions]), weights[positions])
        return _Derivatives(positions.astype(np.int32), *(column.astype(np.float32) for column in columns))

    def _iterate_masks(self, doc: Document, positions: Array) -> Iterator[Array]:
        """Yield the masks of random partitions of `positions`, which are in descending order of weight."""
        if doc.causal:
            yield np.sort(positions)
            return
        remaining_count = self.passes // 2
        if remaining_count == 1:
            positions = positions[: math.ceil(len(positions) / 2)]
        for index, size in enumerate(itertools.cycle(_PARTITION_SIZES)):
            mask_count = remaining_count if remaining_count <= size + 1 else size
            shuffled = doc.random(f"update/{index}").permutation(positions)
            yield from map(np.sort, np.array_split(shuffled, min(mask_count, len(shuffled))))
            if not (remaining_count := remaining_count - mask_count):
                return

    def aggregate(self, values: Sequence[_Derivatives]) -> Iterator[StandardizedScore]:
        """Subtract the linear trend over token frequency, and divide by the pooled standard deviation."""
        derivatives = np.concatenate([text.values for text in values], dtype=float)
        log_frequencies = np.concatenate([text.log_frequencies for text in values], dtype=float)
        design = np.stack([np.ones_like(log_frequencies), log_frequencies], axis=1)
        residuals = derivatives - design @ np.linalg.lstsq(design, derivatives)[0]
        residuals /= residuals.std() or 1
        ends = np.cumsum([len(text.values) for text in values])
        for text, evidence in zip(values, np.split(residuals, ends[:-1]), strict=True):
            yield StandardizedScore(text.positions, evidence, text.weights)


def _create_sample_query(doc: Document) -> Query:
    if doc.causal:
        return Query(doc.tokens, create_empty_indices(), doc.positions, is_framed=doc.is_framed)
    mask = random_mask(doc, round(_SAMPLE_MASK_RATE * len(doc.positions)), doc.random("update/sample"))
    return Query(doc.tokens, mask, mask, is_framed=doc.is_framed)
