"""Estimates a run's forward passes by running its attacks on placeholder results. No weights are loaded."""

import contextlib
import inspect
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mimir_dlm_plugin.core.attack import MAX_PASSES, Attack
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.options import prepared
from mimir_dlm_plugin.core.query import Steps
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.engine.bound_query import BoundQuery, count_passes
from mimir_dlm_plugin.engine.scheduler import Job, collect_documents, run_jobs

_SAMPLE_SIZE = 16


@dataclass(frozen=True)
class CostEstimate:
    text_count: int
    passes_per_text: dict[str, dict[str, float]]
    """By attack and role, as if the attack ran alone."""
    pass_count: int
    """For all attacks, with shared passes counted once."""
    token_count: int


@dataclass(frozen=True)
class _DryRunAttack(Attack):
    """A valid attack may fail on a placeholder's shape, or never stop. Its passes up to that point are counted."""

    name = "estimate"
    attack: Attack = prepared()

    def measure(self, doc: Document) -> Steps[None]:
        steps = self.attack.measure(doc)
        queries: Any = next(steps, None) if inspect.isgenerator(steps) else None
        for _ in range(MAX_PASSES):
            if queries is None:
                return
            results = yield queries
            try:
                queries = steps.send(results)
            except AuditError:
                raise
            except Exception:
                return


def estimate_cost(jobs: Sequence[Job]) -> CostEstimate:
    """Extrapolate from documents at evenly spaced quantiles of length."""
    documents = collect_documents(jobs)
    by_length = sorted(documents, key=lambda index: (len(documents[index].tokens), index))
    sample_size = min(_SAMPLE_SIZE, len(by_length))
    sample = [by_length[(2 * rank + 1) * len(by_length) // (2 * sample_size)] for rank in range(sample_size)]
    pass_count = token_count = 0

    def execute_with_placeholders(queries: Sequence[BoundQuery]) -> list[Array]:
        nonlocal pass_count, token_count
        pass_count += count_passes(queries)
        sequence_lengths = {
            (model, window.sequence.key): len(window.sequence.tokens)
            for query in queries
            for model, windows in zip(query.models, query.windows, strict=True)
            for window in windows
        }
        token_count += sum(sequence_lengths.values())
        return list(map(_create_placeholder, queries))

    pass_counts: dict[str, list[Counter[str]]] = defaultdict(list)
    tolerant_jobs = [replace(job, attack=_DryRunAttack(attack=job.attack)) for job in jobs]
    with np.errstate(all="ignore"):
        for result in run_jobs(tolerant_jobs, sample, execute_with_placeholders):
            pass_counts[result.job.key].append(result.pass_counts)
    passes_per_text = {
        job.key: {role: total / len(counts) for role, total in sum(counts, Counter()).items()}
        for job in jobs
        for counts in [pass_counts[job.key]]
    }
    scale = len(documents) / max(sample_size, 1)
    return CostEstimate(len(documents), passes_per_text, round(pass_count * scale), round(token_count * scale))


def _create_placeholder(query: BoundQuery) -> Array:
    # A readout may index a layer or a channel that the placeholder lacks.
    with contextlib.suppress(IndexError, RuntimeError):
        return query.kind.create_placeholder(query.query, query.windows[0], query.models[0].encoder.size)
    return np.ones(())
