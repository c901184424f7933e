"""ITS (Yu et al., arXiv 2609.22145), following the authors' released code and its default settings.

Unlike that code, it never masks special tokens, and it splits a long text into windows.
"""

from dataclasses import dataclass

import numpy as np
lazy from torch import Tensor

from mimir_dlm_plugin.core.attack import MAX_PASSES, Attack
from mimir_dlm_plugin.core.capabilities import LOGITS_ACCESS, Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.options import option
from mimir_dlm_plugin.core.query import REFERENCE, Query, Steps
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.probes import compute_interior_rates, compute_subset_vote, mask_gaps, submit_query, together
from mimir_dlm_plugin.readouts import AttentionReadout

_MAX_WINDOW_LENGTH = 1024


@dataclass(frozen=True)
class MeanAttention(AttentionReadout):
    """The attention among the text's tokens, averaged over heads and layers."""

    cache_name = "MeanAttention"

    def step(self, state: tuple[Tensor, int] | None, layer: Tensor, text: slice) -> tuple[Tensor, int]:
        mean = layer[:, text, text].mean(0)
        return (mean, 1) if state is None else (state[0].to(mean.device) + mean, state[1] + 1)

    def finish(self, state: tuple[Tensor, int]) -> Tensor:
        return state[0] / state[1]


@dataclass(frozen=True)
class ITS(Attack):
    """SAMA's subset vote, on masks whose tokens have low mutual attention."""

    name = "its"
    steps: int = option(4, "masks", low=1, high=MAX_PASSES)
    subset_size: int = option(8, "tokens in a subset", low=1, high=65536)
    num_subsets: int = option(128, "subsets that vote at each step", low=1, high=16384)
    alpha: float = option(1.0, "the cost of attention inside a mask")
    penalty: float = option(0.1, "the cost of masking a token again", low=0)
    candidates: int = option(3, "the number of lowest-cost tokens to sample from", low=1)

    def get_access(self) -> str:
        # Only the reference's attention is read.
        return LOGITS_ACCESS

    def needs(self) -> Need:
        return Need.MASKING | Need.SAME_TOKENS | Need.ATTENTION

    def measure(self, doc: Document) -> Steps[float]:
        windows = doc.split_into_windows(
            min(_MAX_WINDOW_LENGTH, *(encoder.traits.max_text_length for encoder in doc.encoders.values()))
        )
        scores = yield from together(*map(self._score_window, windows))
        return float(np.average(scores, weights=[len(window.positions) for window in windows]))

    def _score_window(self, doc: Document) -> Steps[float]:
        attention = yield from submit_query(Query(doc.tokens, readout=MeanAttention(), role=REFERENCE))
        rng, positions = doc.random("its"), doc.positions
        masks = self.select_masks((attention + attention.T)[np.ix_(positions, positions)], rng)
        gaps = yield from mask_gaps(doc, [positions[mask] for mask in masks])
        return float(
            np.mean([compute_subset_vote(step_gaps, self.subset_size, self.num_subsets, rng) for step_gaps in gaps])
        )

    def select_masks(self, pairwise_attention: Array, rng: np.random.Generator) -> list[Array]:
        """Start each mask at the least often masked token, then repeatedly add one of the lowest-cost tokens."""
        length = len(pairwise_attention)
        mask_counts, masks = np.zeros(length), []
        for rate in compute_interior_rates(0.05, 0.5, self.steps):
            cost = self.penalty * mask_counts
            mask = [int(np.argmin(mask_counts + 0.01 * rng.random(length)))]
            while len(mask) < round(rate * length):
                cost += self.alpha * pairwise_attention[mask[-1]]
                cost[mask[-1]] = np.inf
                # Round the costs so that floating-point error from batching does not reorder ties.
                candidate_indices = np.argsort(cost.round(5), kind="stable")[: min(self.candidates, length - len(mask))]
                mask.append(int(candidate_indices[rng.integers(len(candidate_indices))]))
            mask_counts[mask] += 1
            masks.append(np.sort(mask))
        return masks
