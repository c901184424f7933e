"""Runs one loaded model: sequences are deduplicated, packed up to a token limit and reduced on the device."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mimir_dlm_plugin.core.document import TextEncoder
from mimir_dlm_plugin.core.query import Query
from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.engine import overlap
from mimir_dlm_plugin.engine.batch_limits import BatchLimits
from mimir_dlm_plugin.engine.cpu_matmul import select_matmul_backend
from mimir_dlm_plugin.engine.head import Head
from mimir_dlm_plugin.engine.overlap import HostStep
from mimir_dlm_plugin.engine.reducers import BatchOutput, BatchReducer, WindowRequest
from mimir_dlm_plugin.engine.windowing import build_read_windows
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.packing import Batch, LayerCallbacks
from mimir_dlm_plugin.packing.canvas import CanvasBatch, CanvasSequence
from mimir_dlm_plugin.packing.transfer import copy_to_device
from mimir_dlm_plugin.utils.out_of_memory import run_with_oom_retry

log = logging.getLogger("mimir_dlm")
# A row index and a token id each fit in this many bits.
_FIELD_BITS = 22
_FIELD_MASK = (1 << _FIELD_BITS) - 1

type _RequestGroup = list[WindowRequest]
"""The requests that share one input sequence."""


class Runner:
    """Implements the `Network` protocol."""

    def __init__(
        self, model: Model, limits: BatchLimits, traits: Traits | None = None, *, is_compiled: bool = False
    ) -> None:
        self.name, self.module = model.name, model.network
        self.encoder: TextEncoder = model.encoder
        self._adapter, self._limits, self._traits = model.adapter, limits, traits or model.traits
        self._device, self._is_compiled = model.weights_handle.device, is_compiled
        self.head = Head(model.adapter.head(self.module), self._device, limits)

    def run(
        self,
        requests: Sequence[WindowRequest],
        report_progress: Callable[[int], Any] | None = None,
        run_host_step: HostStep = lambda: False,
    ) -> dict[WindowRequest, Any]:
        """Return each request's result, from one forward pass for each distinct sequence."""
        groups: dict[bytes, _RequestGroup] = defaultdict(list)
        for request in requests:
            groups[request.window.sequence.key].append(request)
        # Batches are taken from the end: the longest first, so that an out-of-memory error is raised early. Sequences
        # with layer callbacks are adjacent, because their batches compute every row of the last layer.
        pending = sorted(groups.values(), key=lambda group: (_has_layer_callbacks(group), _count_tokens(group)))
        results: dict[WindowRequest, Any] = {}
        previous_reducers: list[BatchReducer] = []
        while pending:
            reducers, sequence_count = run_with_oom_retry(
                lambda: self._launch_batch(self._select_batch(pending)),
                lambda: self._halve_limits(self._select_batch(pending)),
            )
            del pending[-sequence_count:]
            overlap.run_while_busy(self._device, run_host_step)
            # The previous batch is collected only now, so that a GPU has queued work during the copy.
            for reducer in previous_reducers + ([] if pending else reducers):
                results |= reducer.collect_results()
            previous_reducers = reducers
            if report_progress:
                report_progress(sequence_count)
        return results

    def log_probs(self, query: Query) -> Iterator[tuple[Tensor, Tensor]]:
        for window in build_read_windows(query, self._traits):
            hidden_states = self.run_sequences([window.sequence], [window.rows], [None])
            log_probs = torch.cat(list(self.head.iterate_log_probs(hidden_states)))
            yield log_probs, copy_to_device(window.target_ids, log_probs.device)

    def compute_hidden_states(self, batch: Batch) -> Tensor:
        return self._adapter.hidden(self.module, batch)

    def run_sequences(self, sequences: list[Any], rows: list[Array], callbacks: list[LayerCallbacks | None]) -> Tensor:
        if not self._traits.canvas_length:
            return self.compute_hidden_states(
                Batch(sequences, rows, self._traits, self._device, callbacks, is_compiled=self._is_compiled)
            )
        if any(callbacks):
            raise ValueError("A model with canvases passes no layer to a readout. Declare the attack's needs().")
        batch = CanvasBatch(sequences, rows, self._traits, self._device)
        return self._adapter.compute_canvas_states(self.module, batch)

    def _select_batch(self, pending: list[_RequestGroup]) -> list[_RequestGroup]:
        max_sequences = (self._limits.max_sequences or len(pending)) if self._adapter.packs else 1
        selected: list[_RequestGroup] = []
        token_count, prefix_keys = 0, set()
        for group in reversed(pending):
            sequence = group[0].window.sequence
            if isinstance(sequence, CanvasSequence):
                token_count += sequence.length if sequence.prefix_key in prefix_keys else len(sequence.tokens)
                prefix_keys.add(sequence.prefix_key)
            else:
                token_count += _count_tokens(group)
            if selected and (token_count > self._limits.max_tokens or len(selected) == max_sequences):
                break
            selected.append(group)
        return selected

    def _halve_limits(self, failed_batch: list[_RequestGroup]) -> bool:
        limits = self._limits
        if len(failed_batch) == 1 and limits.max_head_rows == 1:
            return False
        limits.max_tokens = max(1, min(limits.max_tokens, sum(map(_count_tokens, failed_batch))) // 2)
        limits.max_head_rows = max(1, limits.max_head_rows // 2)
        log.warning("Out of memory: continuing with batches of %d tokens.", limits.max_tokens)
        return True

    @torch.no_grad()
    def _launch_batch(self, groups: list[_RequestGroup]) -> tuple[list[BatchReducer], int]:
        requests_by_class = defaultdict(list)
        for group in groups:
            for request in group:
                requests_by_class[request.reducer_class].append(request)
        reducers = {cls: cls(requests) for cls, requests in requests_by_class.items()}
        callbacks = [LayerCallbacks() if _has_layer_callbacks(group) else None for group in groups]
        for group, group_callbacks in zip(groups, callbacks, strict=True):
            for request in group if group_callbacks else ():
                reducers[request.reducer_class].register_callbacks(request, group_callbacks)
        rows, target_ids, row_indices = _deduplicate_rows(groups)
        with contextlib.nullcontext() if self._is_compiled else select_matmul_backend(self._device):
            hidden_states = self.run_sequences([group[0].window.sequence for group in groups], rows, callbacks)
            output = BatchOutput(hidden_states, target_ids, row_indices, self.head)
            for reducer in reducers.values():
                reducer.reduce(output)
        return list(reducers.values()), len(groups)


def _deduplicate_rows(groups: list[_RequestGroup]) -> tuple[list[Array], Array, dict[WindowRequest, Array]]:
    """Return each sequence's distinct output rows, their target ids, and each request's indices into all of them.

    Two texts can be equal once masked, so a row is identified by its target id too.
    """
    row_requests = [
        (index, request)
        for index, group in enumerate(groups)
        for request in group
        if not request.reducer_class.uses_layer_callbacks
    ]
    row_counts = [len(request.window.rows) for _, request in row_requests]
    empty = np.empty(0, dtype=np.int64)
    sequence_indices = np.repeat(np.array([index for index, _ in row_requests], dtype=np.int64), row_counts)
    rows = np.concatenate([empty, *(request.window.rows for _, request in row_requests)])
    target_ids = np.concatenate([empty, *(request.window.target_ids for _, request in row_requests)])
    codes, inverse = np.unique(
        (sequence_indices << _FIELD_BITS | rows) << _FIELD_BITS | target_ids, return_inverse=True
    )
    sequence_ends = np.searchsorted(codes >> 2 * _FIELD_BITS, np.arange(1, len(groups)))
    requests = (request for _, request in row_requests)
    row_indices = dict(zip(requests, np.split(inverse, np.cumsum(row_counts, dtype=int)), strict=False))
    return np.split(codes >> _FIELD_BITS & _FIELD_MASK, sequence_ends), codes & _FIELD_MASK, row_indices


def _has_layer_callbacks(group: _RequestGroup) -> bool:
    return any(request.reducer_class.uses_layer_callbacks for request in group)


def _count_tokens(group: _RequestGroup) -> int:
    sequence = group[0].window.sequence
    return len(sequence.tokens) - sequence.shared_prefix_length
