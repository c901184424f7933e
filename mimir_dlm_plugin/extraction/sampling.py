"""The probability that sampling recovers a span (Hayes et al., 2024), computed without sampling.

A sampler that unmasks the groups of a random order emits the span with the product of its true tokens' probabilities,
each given the true tokens of the earlier groups. The mean of that product over orders is unbiased.
"""

from dataclasses import dataclass

import numpy as np

from mimir_dlm_plugin.core.extraction import ExtractionMethod, Span
from mimir_dlm_plugin.core.options import option
from mimir_dlm_plugin.core.query import Steps
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.probes import LOG_PROB, together

# An order is abandoned when it can add less than this to the result, which is stored with two decimals.
_MAX_TRUNCATION_ERROR = 0.001


@dataclass(frozen=True)
class Sampling(ExtractionMethod):
    """The probability that at least one of n samples, at temperature 1 and in random order, is the span."""

    name = "sampling"
    samples: int = option(100, "n, the number of samples", low=1, high=10**9)
    steps: int = option(8, "the sampler's denoising steps, at most one for each token", low=1, high=256)
    orders: int = option(4, "random orders to average", low=1, high=64)

    def measure(self, span: Span, role: str) -> Steps[dict[str, float]]:
        positions, rng = span.span_positions, span.random("sampling")
        orders = [[positions]]
        if not span.causal:
            step_count = min(self.steps, len(positions))
            orders = [np.array_split(rng.permutation(positions), step_count) for _ in range(self.orders)]
        probabilities = yield from together(*(self._compute_probability(span, role, groups) for groups in orders))
        return {"probability": 1 - (1 - float(np.mean(probabilities))) ** self.samples}

    def _compute_probability(self, span: Span, role: str, groups: list[Array]) -> Steps[float]:
        probability = 1.0
        for index, group in enumerate(groups):
            (log_probs,) = yield [span.create_query(role, LOG_PROB, np.sort(np.concatenate(groups[index:])), group)]
            probability *= np.exp(log_probs.sum())
            if probability * self.samples < _MAX_TRUNCATION_ERROR:
                return 0.0
        return probability
