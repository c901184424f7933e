"""Building blocks for `Attack.measure`, to use with `yield from`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mimir_dlm_plugin.core.attack import Attack
from mimir_dlm_plugin.core.document import Document, TextSegment
from mimir_dlm_plugin.core.options import option
from mimir_dlm_plugin.core.query import REFERENCE, TARGET, Query, Steps, create_empty_indices
from mimir_dlm_plugin.core.readout import LogProb, Readout
from mimir_dlm_plugin.core.types import Array

LOG_PROB = LogProb()


def submit_query(query: Query) -> Steps[Array]:
    (result,) = yield [query]
    return result


def together(*steps: Steps[Any]) -> Steps[list[Any]]:
    """Run several probes concurrently. Queries share a forward pass only if they are yielded in the same round."""
    return_values: list[Any] = [None] * len(steps)
    results_by_step: dict[int, Any] = dict.fromkeys(range(len(steps)))
    while True:
        queries_by_step = {}
        for index, step_results in results_by_step.items():
            try:
                queries_by_step[index] = steps[index].send(step_results)
            except StopIteration as stop:
                return_values[index] = stop.value
        if not queries_by_step:
            return return_values
        results = iter((yield [query for queries in queries_by_step.values() for query in queries]))
        results_by_step = {index: [next(results) for _ in queries] for index, queries in queries_by_step.items()}


def read_masks(
    doc: Document, masks: Sequence[Array], readout: Readout = LOG_PROB, role: str = TARGET
) -> Steps[list[Array]]:
    """For each mask, return the readout at the masked positions. A causal model needs one pass for all masks."""
    queries = []
    for mask in masks:
        masked_positions = create_empty_indices() if doc.causal else mask
        queries.append(Query(doc.tokens, masked=masked_positions, read=mask, readout=readout, role=role))
    return (yield queries)


def mask_gaps(doc: Document, masks: Sequence[Array]) -> Steps[list[Array]]:
    """For each mask, return the target's log probabilities minus the reference's."""
    target, reference = yield from together(read_masks(doc, masks), read_masks(doc, masks, role=REFERENCE))
    return [
        target_log_probs - reference_log_probs
        for target_log_probs, reference_log_probs in zip(target, reference, strict=True)
    ]


def random_mask(doc: Document, size: int, rng: np.random.Generator) -> Array:
    """Sample `size` of `doc.positions`, with `size` clamped to between 1 and the number of positions."""
    return np.sort(rng.permutation(doc.positions)[: max(1, size)])


def sample_partition_masks(doc: Document, mask_count: int, repeat: int = 0) -> list[Array]:
    """Sample masks that partition `doc.positions`. Equal arguments give the same masks for every attack."""
    if doc.causal:
        return [doc.positions]
    shuffled_positions = doc.random(f"cover/{repeat}").permutation(doc.positions)
    return [np.sort(mask) for mask in np.array_split(shuffled_positions, min(mask_count, len(shuffled_positions)))]


def hide_tokens(doc: Document, positions: Array) -> Array:
    """Return the tokens with noise at `positions`. `Query.masked` hides them only from their own block or canvas."""
    tokens, traits = doc.tokens.copy(), doc.encoder.traits
    noise_count = traits.random_token_count
    rng = np.random.default_rng(len(tokens))
    tokens[positions] = rng.integers(noise_count, size=len(positions)) if noise_count else traits.mask_id
    return tokens


def compute_subset_vote(gaps: Array, subset_size: int, subset_count: int, rng: np.random.Generator) -> float:
    """Return the fraction of `subset_count` random subsets of `subset_size` tokens whose gaps have a positive sum."""
    if subset_size >= len(gaps):
        return float(gaps.sum() > 0)
    subsets = rng.random((subset_count, len(gaps)), dtype=np.float32).argpartition(subset_size, axis=1)[:, :subset_size]
    return float(np.mean(gaps[subsets].sum(axis=1) > 0))


def compute_interior_rates(low: float, high: float, steps: int) -> Array:
    """Return the mask rates of SAMA's released code: evenly spaced, excluding `low` and `high`."""
    return low + (high - low) * np.arange(1, steps + 1) / (steps + 1)


def concatenate_documents(docs: Sequence[Document]) -> Array:
    """Return the tokens of the texts concatenated with no separator, as MIMIR builds a prefix."""
    segments = [segment for doc in docs for segment in doc.segments]
    if not any(segment.markup for segment in segments):
        segments = [TextSegment("".join(segment.text for segment in segments))]
    return docs[0].encoder.encode_segments(segments, seed=0).tokens


def select_lowest_fraction(values: Array, fraction: float) -> Array:
    """Return the lowest `fraction` of `values`, and at least one value."""
    return np.sort(values)[: max(1, int(len(values) * fraction))]


def divide_by_loss(numerator: float, loss: float) -> float:
    """Divide by `loss`, which is clamped because it rounds to zero on a memorised text."""
    return numerator / max(loss, 1e-9)


@dataclass(frozen=True)
class CoveringAttack(Attack):
    """An attack that uses a value for every token. All subclasses share their forward passes."""

    masks: int = option(4, "masks in a partition of the tokens", low=1, high=256)
    repeats: int = option(1, "partitions to average", low=1, high=16)

    def per_token(
        self, doc: Document, readout: Readout = LOG_PROB, role: str = TARGET, prefix: Array | None = None
    ) -> Steps[Array]:
        """Return the readout for each of `doc.positions`, in order."""
        prefix_tokens = create_empty_indices() if prefix is None else prefix
        if doc.causal:
            # After a prefix the first token also has a prediction, which MIMIR includes.
            read_positions = doc.scorable_positions if len(prefix_tokens) else doc.positions
            query = Query(doc.tokens, read=read_positions, readout=readout, role=role, prefix=prefix_tokens)
            return (yield from submit_query(query))
        masks = [mask for repeat in range(self.repeats) for mask in sample_partition_masks(doc, self.masks, repeat)]
        results = yield [
            Query(doc.tokens, masked=mask, read=mask, readout=readout, role=role, prefix=prefix_tokens)
            for mask in masks
        ]
        values = np.concatenate(results)[np.argsort(np.concatenate(masks), kind="stable")]
        return values.reshape(-1, self.repeats, *values.shape[1:]).mean(axis=1)

    def loss(self, doc: Document, role: str = TARGET, prefix: Array | None = None) -> Steps[float]:
        """Return the mean loss per token."""
        log_probs = yield from self.per_token(doc, role=role, prefix=prefix)
        return -float(log_probs.mean())

    def gaps(self, doc: Document) -> Steps[Array]:
        """For each token, return the target's log probability minus the reference's, under the same masks."""
        target, reference = yield from together(self.per_token(doc), self.per_token(doc, role=REFERENCE))
        return target - reference
