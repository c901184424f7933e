"""Executes `GreedyDecoding` queries. All of them advance together, and each stops at its first wrong token.

Until that token the decoded text is the true text. So a left-to-right model needs one pass for a whole span, and a
block model's clean copy is known in advance.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mimir_dlm_plugin.core.query import Query
from mimir_dlm_plugin.core.readout import TokenReadout
from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.engine.batch_limits import BatchLimits
from mimir_dlm_plugin.engine.bound_query import BoundQuery
from mimir_dlm_plugin.engine.reducers import TokenReducer, WindowRequest
from mimir_dlm_plugin.engine.runner import Runner
from mimir_dlm_plugin.engine.windowing import Window, build_read_windows
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.packing.prefix_cache import PrefixCache, PrefixCachedBatch
from mimir_dlm_plugin.packing.transfer import convert_to_array, copy_to_device
from mimir_dlm_plugin.readouts import GreedyDecoding
from mimir_dlm_plugin.utils.out_of_memory import run_with_oom_retry


@dataclass(frozen=True)
class _TopPrediction(TokenReadout):
    """The highest log probability, and whether the true token has it."""

    cache_name = "TopPrediction"

    def read(self, log_probs: Tensor, tokens: Tensor) -> Tensor:
        confidences, top_tokens = log_probs.max(1)
        return torch.stack([confidences, (top_tokens == tokens).float()], 1)


_TOP_PREDICTION = _TopPrediction()


class _Decoding:
    """The state of one query."""

    def __init__(self, query: Query, traits: Traits) -> None:
        self._query, self._traits = replace(query, read=np.unique(query.read)), traits
        self._is_decoded = np.zeros(len(self._query.read), dtype=bool)
        self.is_active, self.result = bool(len(query.read)), 0.0
        self.prefix_cache = PrefixCache()

    def build_window(self) -> Window:
        """Return the next pass, which reads the undecoded positions of the first block or canvas that has any."""
        query, traits = self._query, self._traits
        if not traits.causal:
            masked = np.setdiff1d(np.union1d(query.masked, query.read), query.read[self._is_decoded])
            query = replace(query, masked=masked)
        window, *other_windows = build_read_windows(query, traits)
        if other_windows:
            raise ValueError("The positions that `GreedyDecoding` reads must be in one window of the model's context.")
        is_read = ~self._is_decoded
        if group_length := traits.block_size or traits.canvas_length:
            group_indices = (window.rows + traits.shifted) // group_length
            is_read &= group_indices == group_indices[is_read].min()
        return window._replace(
            rows=window.rows[is_read], target_ids=window.target_ids[is_read], read_indices=np.flatnonzero(is_read)
        )

    def advance(self, window: Window, predictions: Array) -> None:
        confidences, is_correct = predictions.T
        if np.isnan(confidences).any():
            self.is_active, self.result = False, np.nan
        elif self._traits.causal:
            self.is_active, self.result = False, is_correct.cumprod().sum()
        else:
            index = confidences.argmax()
            self._is_decoded[window.read_indices[index]] = is_correct[index]
            self.is_active = is_correct[index] and not self._is_decoded.all()
            self.result = float(self._is_decoded.sum())


class Decoder:
    def __init__(self, model: Model, runner: Runner, limits: BatchLimits, record_passes: Callable[[int], Any]) -> None:
        self._model, self._runner, self._limits, self._record_passes = model, runner, limits, record_passes

    def decode(self, queries: Iterable[BoundQuery]) -> dict[BoundQuery, list[Array]]:
        """Execute those of `queries` that have a `GreedyDecoding` readout. Each has one window, and so one result."""
        selected = [query for query in queries if isinstance(query.query.readout, GreedyDecoding)]
        results = self._decode_all([query.query for query in selected])
        return {query: [result] for query, result in zip(selected, results, strict=True)}

    def _decode_all(self, queries: Sequence[Query]) -> list[Array]:
        if not (self._model.traits.block_size and self._model.adapter.packs):
            return self._run_steps(queries, self._predict)
        results: list[Array] = []
        while len(results) < len(queries):
            results += run_with_oom_retry(
                partial(self._decode_cached_batch, queries[len(results) :]), self._halve_limits
            )
        return results

    def _run_steps(
        self, queries: Sequence[Query], predict: Callable[[list[_Decoding], list[Window]], list[Array]]
    ) -> list[Array]:
        decodings = [_Decoding(query, self._model.traits) for query in queries]
        while active := [decoding for decoding in decodings if decoding.is_active]:
            windows = [decoding.build_window() for decoding in active]
            for decoding, window, predictions in zip(active, windows, predict(active, windows), strict=True):
                decoding.advance(window, predictions)
        return [np.array([decoding.result], dtype=np.float32) for decoding in decodings]

    def _predict(self, decodings: list[_Decoding], windows: list[Window]) -> list[Array]:
        requests = [WindowRequest(window, _TOP_PREDICTION, TokenReducer) for window in windows]
        results = self._runner.run(requests, self._record_passes)
        return [results[request] for request in requests]

    @torch.no_grad()
    def _predict_with_cache(self, decodings: list[_Decoding], windows: list[Window]) -> list[Array]:
        batch = PrefixCachedBatch(
            [window.sequence for window in windows],
            [window.rows for window in windows],
            [decoding.prefix_cache for decoding in decodings],
            self._model.traits,
            self._model.weights_handle.device,
        )
        target_ids, chunks = np.concatenate([window.target_ids for window in windows]), []
        for log_probs in self._runner.head.iterate_log_probs(self._runner.compute_hidden_states(batch)):
            chunk_ids, target_ids = np.split(target_ids, [len(log_probs)])
            chunks.append(_TOP_PREDICTION.read(log_probs, copy_to_device(chunk_ids, log_probs.device)))
        self._record_passes(len(windows))
        return np.split(convert_to_array(torch.cat(chunks)), np.cumsum([len(window.rows) for window in windows[:-1]]))

    def _decode_cached_batch(self, queries: Sequence[Query]) -> list[Array]:
        """Decode the first queries that fit the token limit, which thereby bounds their KV caches too."""
        token_counts = np.cumsum([len(query.prefix) + len(query.tokens) for query in queries])
        selected = queries[: max(1, np.sum(token_counts <= self._limits.max_tokens))][: self._limits.max_sequences]
        return self._run_steps(selected, self._predict_with_cache)

    def _halve_limits(self) -> bool:
        limits = self._limits
        if limits.max_tokens == 1:
            return False
        limits.max_tokens, limits.max_head_rows = limits.max_tokens // 2, max(1, limits.max_head_rows // 2)
        return True
