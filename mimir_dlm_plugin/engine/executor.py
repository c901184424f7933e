"""Executes one round of queries, from the cache where possible and otherwise on the models."""

import contextlib
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np
import torch

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.derivatives import DerivativeReadout
from mimir_dlm_plugin.engine import overlap
from mimir_dlm_plugin.engine.batch_limits import BatchLimits
from mimir_dlm_plugin.engine.bound_query import BoundQuery, count_passes
from mimir_dlm_plugin.engine.cache import QueryCache
from mimir_dlm_plugin.engine.compilation import should_compile
from mimir_dlm_plugin.engine.cpu_matmul import select_matmul_backend
from mimir_dlm_plugin.engine.decoding import Decoder
from mimir_dlm_plugin.engine.differentiation import Differentiator
from mimir_dlm_plugin.engine.head import Head, disable_tf32
from mimir_dlm_plugin.engine.model_check import check_model
from mimir_dlm_plugin.engine.overlap import HostStep, Pipeline
from mimir_dlm_plugin.engine.pair_comparison import compare_models
from mimir_dlm_plugin.engine.reducers import WindowRequest
from mimir_dlm_plugin.engine.residency import ModelResidency
from mimir_dlm_plugin.engine.runner import Runner
from mimir_dlm_plugin.engine.scheduler import MAX_CHUNK_TOKENS
from mimir_dlm_plugin.engine.windowing import Window
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.readouts import PairReadout
from mimir_dlm_plugin.settings import EngineSettings
from mimir_dlm_plugin.utils.out_of_memory import is_out_of_memory_error, run_with_oom_retry

_MIN_PAIR_ROWS = 16

type _ModelOutput = tuple[Head, dict[BoundQuery, Any]]


class QueryExecutor:
    def __init__(self, settings: EngineSettings, cache: QueryCache | None) -> None:
        self._settings, self.cache, self._residency = settings, cache, ModelResidency(settings)
        self._limits: dict[torch.device, BatchLimits] = {}
        self._started_models: set[Model] = set()
        self._unwritten_results: deque[Mapping[BoundQuery, Array]] = deque()
        self._progress_lock = threading.Lock()
        self.pipeline = Pipeline(is_swapping=lambda: self._residency.is_swapping)
        self._pair_readouts: dict[tuple[str, tuple[Model, ...]], PairReadout] = {}
        self._differentiator = Differentiator(lambda: self.cache, self._run_on_model, self._compute)
        self.report_progress: Callable[[int], Any] = lambda pass_count: None
        self.passes_run = self.expected_token_count = 0

    def execute_queries(self, queries: Sequence[BoundQuery]) -> list[Array]:
        """Return one array for each query. Floating-point arrays are float64."""
        # A digest waits for the fingerprints of the weights, which is pointless if there is nothing to look up.
        skips_digests = (not self.cache or self.cache.is_empty) and _is_hashing(queries)
        keys: Sequence[Hashable] = queries if skips_digests else [query.digest for query in queries]
        distinct = dict(zip(keys, queries, strict=True))
        results: dict[Any, Array] = {
            key: np.empty(0) for key, query in distinct.items() if query.kind.reducer_class and not query.windows[0]
        }
        if self.cache and not skips_digests:
            for fingerprint, group in _group_by_fingerprint(distinct.values()).items():
                results |= self.cache.get(fingerprint, [query.digest for query in group])
        uncached = {query: key for key, query in distinct.items() if key not in results}
        if len(uncached) < len(distinct):
            self.report_progress(count_passes(queries) - count_passes(uncached))
        for computed in self._compute(uncached):
            self._cache_results(computed)
            results |= {uncached[query]: result for query, result in computed.items()}
        arrays = (results[key] for key in keys)
        return [array.astype(np.float64) if array.dtype.kind == "f" else array.copy() for array in arrays]

    @contextlib.contextmanager
    def open(self, *, keeps_models: bool = False) -> Iterator[Self]:
        """Call `release` after the block."""
        try:
            # Second moments need autograd, which a caller's inference mode would disable for the loaded weights.
            with torch.inference_mode(False):
                yield self
        finally:
            self.release(keeps_models=keeps_models)

    def release(self, *, keeps_models: bool = False) -> None:
        self._pair_readouts.clear()
        self._differentiator.release()
        if not keeps_models:
            self._residency.release_all()
        self._write_results(wait=True)

    def _compute(self, queries: Iterable[BoundQuery]) -> Iterator[dict[BoundQuery, Array]]:
        """Yield results as they finish, so that they are cached before a long round ends."""
        windows_by_model: dict[Model, dict[BoundQuery, list[Window]]] = defaultdict(dict)
        pair_groups, derivative_queries = defaultdict(list), []
        for query in queries:
            if isinstance(query.query.readout, DerivativeReadout):
                derivative_queries.append(query)
                continue
            for model, windows in zip(query.models, query.windows, strict=True):
                windows_by_model[model][query] = windows
            if len(query.models) > 1:
                pair_groups[query.query.readout.cache_key, query.models].append(query)
        heads, outputs = {}, defaultdict[Model, dict[BoundQuery, Any]](dict)
        for model, (heads[model], results) in self._run_models(windows_by_model):
            outputs[model] |= results
            yield {query: result for query, result in results.items() if len(query.models) == 1}
        for (_, models), pair_queries in pair_groups.items():
            for group in _split_into_slices(pair_queries):
                hidden_states = [[outputs[model][query] for query in group] for model in models]
                arrays = self._compare_pairs(group, [heads[model] for model in models], hidden_states)
                yield dict(zip(group, arrays, strict=True))
        for group in _split_into_slices(derivative_queries) if derivative_queries else ():
            yield self._differentiator.differentiate(group)

    def _run_models(
        self, windows_by_model: Mapping[Model, Mapping[BoundQuery, list[Window]]]
    ) -> Iterator[tuple[Model, _ModelOutput]]:
        """Each further device gets a thread once all models are loaded, since loading changes process-wide state."""
        # Starting with a loaded model halves the number of loads when models are swapped.
        models = sorted(windows_by_model, key=lambda model: not model.weights_handle.is_loaded)
        are_ready = all(model in self._started_models and model.weights_handle.is_loaded for model in models)
        with contextlib.ExitStack() as stack:
            pools, futures = {}, {}
            for model in models if are_ready else ():
                if (device := model.weights_handle.device) != models[0].weights_handle.device:
                    if device not in pools:
                        pools[device] = stack.enter_context(ThreadPoolExecutor(1))
                    futures[model] = pools[device].submit(
                        self._load_and_run, model, windows_by_model[model], lambda: False
                    )
            for model in sorted(models, key=futures.__contains__):
                error = futures[model].exception() if model in futures else None
                if model in futures and not (error and is_out_of_memory_error(error)):
                    yield model, futures[model].result()
                    continue
                for queries in _split_into_slices(windows_by_model[model]):
                    yield model, self._run_model(model, {query: windows_by_model[model][query] for query in queries})

    def _run_model(self, model: Model, windows_by_query: Mapping[BoundQuery, list[Window]]) -> _ModelOutput:
        return self._run_on_model(model, lambda _: self._load_and_run(model, windows_by_query, self._run_host_step))

    def _run_on_model[T](self, model: Model, operation: Callable[[BatchLimits], T]) -> T:
        def reduce_memory_use() -> bool:
            if not (self._residency.evict_others(model) or self._pair_readouts):
                return False
            self._pair_readouts.clear()
            self._limits.clear()
            return True

        with _explain_out_of_memory(
            f"{model.name} does not fit in the memory of {model.weights_handle.device}, even for one text. "
            "Try --dtype bfloat16, --device_map auto or a smaller --max_length."
        ):
            return run_with_oom_retry(lambda: operation(self._reserve(model)), reduce_memory_use)

    def _reserve(self, model: Model) -> BatchLimits:
        """Free the memory that `model` needs, and return the limits of its device."""
        self._residency.reserve(model)
        device = model.weights_handle.device
        return self._limits.setdefault(device, BatchLimits.for_device(device, self._settings.batch_size))

    def _load_and_run(
        self, model: Model, windows_by_query: Mapping[BoundQuery, list[Window]], run_host_step: HostStep
    ) -> _ModelOutput:
        limits = self._reserve(model)
        is_compiled = model.adapter.packs and should_compile(self._settings.compile, model, self.expected_token_count)
        runner = Runner(model, limits, is_compiled=is_compiled)
        unshifted = model.unshifted
        if unshifted not in self._started_models and any(windows_by_query.values()):
            if not self._settings.no_model_check:
                check_model(
                    unshifted, (query.query.tokens for query, windows in windows_by_query.items() if windows), limits
                )
            self._started_models.add(unshifted)
        requests = {
            query: [WindowRequest(window, query.query.readout, query.kind.reducer_class) for window in windows]
            for query, windows in windows_by_query.items()
            if query.kind.reducer_class
        }
        window_results = runner.run(
            [request for group in requests.values() for request in group], self._record_passes, run_host_step
        )
        decoded = Decoder(model, runner, limits, self._record_passes).decode(windows_by_query)
        results = {}
        for query, windows in windows_by_query.items():
            query_results = decoded.get(query) or [window_results[request] for request in requests.get(query, ())]
            results[query] = query.kind.combine(query.query, windows, query_results, runner)
            if query not in requests and query not in decoded:
                self._record_passes(len(windows) * query.query.readout.pass_cost)
        return runner.head, results

    @disable_tf32()
    def _compare_pairs(self, queries: list[BoundQuery], heads: list[Head], hidden_states: list[Any]) -> list[Array]:
        readout: Any = queries[0].query.readout
        key = (readout.cache_key, queries[0].models)

        def compare() -> list[Array]:
            if key not in self._pair_readouts:
                self._pair_readouts[key] = readout.with_heads(*(head.get_output_matrices() for head in heads))
            with select_matmul_backend(queries[0].models[0].weights_handle.device):
                return compare_models(
                    self._pair_readouts[key], [query.query for query in queries], heads, hidden_states
                )

        def reduce_memory_use() -> bool:
            if heads[0].limits.max_head_rows <= _MIN_PAIR_ROWS:
                return self._residency.evict_others()
            heads[0].limits.max_head_rows //= 2
            return True

        with _explain_out_of_memory("The heads of the two models do not fit in memory together. Pass --ref_device."):
            return run_with_oom_retry(compare, reduce_memory_use)

    def _record_passes(self, pass_count: int) -> None:
        with self._progress_lock:
            self.passes_run += pass_count
            self.report_progress(pass_count)

    def _run_host_step(self) -> bool:
        self._write_results()
        return self.pipeline.run_host_step()

    def _cache_results(self, results: Mapping[BoundQuery, Array]) -> None:
        for query, result in results.items():
            if np.isnan(result).any():
                raise AuditError(
                    f"{query.models[0].name} returned NaN for {type(query.query.readout).__name__}. In float16 "
                    "that is usually an overflow: pass --dtype bfloat16 or float32. Otherwise check its weights."
                )
        if not (self.cache and results):
            return
        self._write_results()
        self._unwritten_results.append(results)
        # With a GPU, they are written during its next batch.
        if not overlap.is_asynchronous(next(iter(results)).models[0].weights_handle.device):
            self._write_results()

    def _write_results(self, *, wait: bool = False) -> None:
        """Unless `wait` is set, postpone results whose models have no fingerprint yet."""
        while self.cache and self._unwritten_results and (wait or not _is_hashing(self._unwritten_results[0])):
            results = self._unwritten_results.popleft()
            for fingerprint, group in _group_by_fingerprint(results).items():
                self.cache.put(fingerprint, {query.digest: results[query] for query in group})


def _is_hashing(queries: Iterable[BoundQuery]) -> bool:
    return any(model.is_hashing for models in {query.models for query in queries} for model in models)


def _split_into_slices(queries: Iterable[BoundQuery]) -> Iterator[list[BoundQuery]]:
    """A slice ends between two texts, so that their queries still share forward passes."""
    current: list[BoundQuery] = []
    token_count = 0
    for query in queries:
        if token_count >= MAX_CHUNK_TOKENS and not np.array_equal(query.query.tokens, current[-1].query.tokens):
            yield current
            current, token_count = [], 0
        current.append(query)
        token_count += len(query.query.tokens)
    yield current


@contextlib.contextmanager
def _explain_out_of_memory(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory_error(error):
            raise AuditError(message) from error
        raise


def _group_by_fingerprint(queries: Iterable[BoundQuery]) -> dict[str, list[BoundQuery]]:
    groups = defaultdict(list)
    for query in queries:
        groups[query.models[0].fingerprint].append(query)
    return groups
