"""The rank of a secret among decoys of its format, as exposure in bits (Carlini et al., 2019)."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mimir_dlm_plugin.core.extraction import ExtractionMethod, Span
from mimir_dlm_plugin.core.options import option
from mimir_dlm_plugin.core.query import Query, Steps
from mimir_dlm_plugin.core.readout import TokenReadout
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.probes import hide_tokens

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class _SelectedLogProbs(TokenReadout):
    cache_name = "SelectedLogProbs"
    token_ids: tuple[int, ...]

    def read(self, log_probs: Tensor, tokens: Tensor) -> Tensor:
        return log_probs[:, list(self.token_ids)]


def compute_rank(scores: Array) -> int:
    """Return the rank of `scores[0]`, from 1. A tie counts against it."""
    return int(np.sum(scores >= scores[0]))


@dataclass(frozen=True)
class Exposure(ExtractionMethod):
    """log2(candidates / rank) of a secret among decoys: about 1.4 bits for an unseen one."""

    name = "exposure"
    decoys: int = option(127, "decoys for each secret", low=1, high=4095)

    def measure(self, span: Span, role: str) -> Steps[dict[str, float]]:
        scores = yield from self.score_candidates(span, role)
        return {"exposure": math.log2(len(scores) / compute_rank(scores)) if len(scores) else math.nan}

    def score_candidates(self, span: Span, role: str) -> Steps[Array]:
        """Return the log probability of the true value and then of each decoy; nothing if there is no decoy."""
        positions, decoys = span.span_positions, span.sample_decoys(self.decoys)
        if not len(decoys):
            return np.empty(0)
        candidates, indices = np.vstack([span.tokens[positions], decoys]), np.arange(len(positions))
        if span.causal:
            prefix = span.tokens[: positions[0]]
            results = yield [Query(tokens, read=indices, role=role, prefix=prefix) for tokens in candidates]
            return np.sum(results, axis=1)
        # One pass scores every candidate. The true tokens are replaced, or a block model's clean copy would show them.
        token_ids, columns = np.unique(candidates, return_inverse=True)
        tokens = hide_tokens(span, positions)
        (log_probs,) = yield [Query(tokens, positions, positions, _SelectedLogProbs(tuple(token_ids.tolist())), role)]
        return log_probs[indices, columns].sum(axis=1)
