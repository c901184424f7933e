"""SAMA (Chen et al., ICLR 2026, arXiv 2601.20125).

The default is the paper's algorithm with `repeats=1`; the paper averages four repeats. `variant=released` is the
authors' code: each mask extends the previous mask, a token keeps the loss from the step that first masked it, and the
rates exclude the endpoints of their range. Unlike that code, neither variant masks special tokens, and a text's masks
do not depend on its batch.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from mimir_dlm_plugin.core.attack import MAX_PASSES, Attack
from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.options import option
from mimir_dlm_plugin.core.query import REFERENCE, TARGET, Query, Steps
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.probes import compute_interior_rates, compute_subset_vote, random_mask, together


@dataclass(frozen=True)
class Sama(Attack):
    """Votes of token subsets on target versus reference, over increasing mask densities."""

    name = "sama"
    steps: int = option(16, "mask densities", low=1, high=MAX_PASSES)
    min_mask_frac: float = option(0.05, "the first density", low=1e-6, high=1)
    max_mask_frac: float = option(0.5, "the last density", low=1e-6, high=1)
    num_subsets: int = option(128, "subsets that vote at each step", low=1, high=16384)
    subset_size: int = option(10, "tokens in a subset", low=1, high=65536)
    repeats: int = option(1, "independent repeats to average", low=1, high=MAX_PASSES)
    variant: str = option("paper", "the paper's algorithm or the authors' code", choices=("paper", "released"))
    schedule: str = option("linear", "how the densities are spaced", choices=("linear", "geometric"))
    reference: bool = option(True, "ablation: false uses only the target's mean, with no vote")
    density: float = option(0.0, "ablation: above 0, the density of every step", low=0, high=1)
    vote: bool = option(True, "ablation: false uses the mean gap")
    weights: str = option("1/t", "ablation: how steps are weighted", choices=("1/t", "equal"))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_mask_frac > self.max_mask_frac:
            raise AuditError(
                f"sama:min_mask_frac must be at most max_mask_frac ({self.max_mask_frac}), not {self.min_mask_frac}."
            )
        if self.steps * self.repeats > MAX_PASSES:
            raise AuditError(
                f"sama:steps times repeats must be at most {MAX_PASSES}, not {self.steps} * {self.repeats}."
            )

    def needs(self) -> Need:
        return Need.MASKING | (Need.SAME_TOKENS if self.reference else Need.NOTHING)

    def measure(self, doc: Document) -> Steps[float]:
        scores = yield from together(*(self._score_repeat(doc, repeat) for repeat in range(self.repeats)))
        return float(np.mean(scores))

    def compute_mask_rates(self) -> Array:
        low, high = self.min_mask_frac, self.max_mask_frac
        if self.density:
            return np.full(self.steps, self.density)
        if self.schedule == "geometric":
            return np.geomspace(low, high, self.steps)
        return (
            compute_interior_rates(low, high, self.steps)
            if self.variant == "released"
            else np.linspace(low, high, self.steps)
        )

    def _score_repeat(self, doc: Document, repeat: int) -> Steps[float]:
        rng, length = doc.random(f"sama/masks/{repeat}"), len(doc.positions)
        if self.variant == "paper":
            # Subtracting 1e-9 prevents floating-point error from rounding 0.05 * 100 up to 6.
            masks = [random_mask(doc, math.ceil(rate * length - 1e-9), rng) for rate in self.compute_mask_rates()]
            gaps = yield from self._query_gaps(doc, [(mask, mask) for mask in masks])
        else:
            order = rng.permutation(doc.positions)
            sizes = [max(1, round(rate * length)) for rate in self.compute_mask_rates()]
            increments = [(order[:end], order[start:end]) for start, end in itertools.pairwise([0, *sizes])]
            incremental_gaps = yield from self._query_gaps(doc, increments)
            gaps = [np.concatenate(incremental_gaps)[:size] for size in sizes]
        rng = doc.random(f"sama/subsets/{repeat}")
        use_vote = self.vote and self.reference
        step_scores = [
            compute_subset_vote(step_gaps, self.subset_size, self.num_subsets, rng) if use_vote else step_gaps.mean()
            for step_gaps in gaps
        ]
        step_weights = 1 / np.arange(1, self.steps + 1) if self.weights == "1/t" else None
        return float(np.average(step_scores, weights=step_weights))

    def _query_gaps(self, doc: Document, steps: list[tuple[Array, Array]]) -> Steps[list[Array]]:
        """For each (masked, read) pair in `steps`, return the target's log probabilities minus the reference's."""
        roles = (TARGET, REFERENCE) if self.reference else (TARGET,)
        log_probs = yield [Query(doc.tokens, masked, read, role=role) for role in roles for masked, read in steps]
        if not self.reference:
            return log_probs
        return [
            target - reference
            for target, reference in zip(log_probs[: len(steps)], log_probs[len(steps) :], strict=True)
        ]
