"""Executes `DerivativeReadout` queries as a central difference between two shifted views of the target."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol, cast

import numpy as np
import torch
from torch import Tensor

from mimir_dlm_plugin.core.query import Query
from mimir_dlm_plugin.core.readout import LogProb
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.derivatives import DerivativeReadout, Direction, LinearLayer, SecondMoments
from mimir_dlm_plugin.engine.batch_limits import BatchLimits
from mimir_dlm_plugin.engine.bound_query import BoundQuery
from mimir_dlm_plugin.engine.cache import QueryCache
from mimir_dlm_plugin.engine.head import disable_tf32
from mimir_dlm_plugin.engine.second_moments import MomentCollector
from mimir_dlm_plugin.engine.windowing import build_read_windows
from mimir_dlm_plugin.models.linear_layers import get_layer_shape, iterate_linear_layers, read_matrix
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.models.shifted_model import ShiftedModel
from mimir_dlm_plugin.utils.distributed import is_main_process
from mimir_dlm_plugin.utils.rounding import are_equal_after_rounding

_COMPARED_ROW_COUNT = 16
_CALIBRATION_QUERY_COUNT, _MAX_CALIBRATION_ROUNDS, _MAX_CORRECTION = 8, 4, 300

type _Views = tuple[Model, ...]
type _Compute = Callable[[list[BoundQuery]], Iterator[dict[BoundQuery, Array]]]


class _RunOnModel(Protocol):
    def __call__[T](self, model: Model, operation: Callable[[BatchLimits], T]) -> T:
        """Call `operation` with memory reserved for `model`, and again after an out-of-memory error."""


class Differentiator:
    def __init__(
        self, get_cache: Callable[[], QueryCache | None], run_on_model: _RunOnModel, compute: _Compute
    ) -> None:
        self._get_cache, self._run_on_model, self._compute = get_cache, run_on_model, compute
        self._views: dict[tuple[str, tuple[Model, ...]], _Views] = {}

    def differentiate(self, queries: Sequence[BoundQuery]) -> dict[BoundQuery, Array]:
        differences = self._compute_differences([(query.query, self._get_views(query)) for query in queries])
        steps = (cast(DerivativeReadout, query.query.readout).step for query in queries)
        return {query: values / step for query, values, step in zip(queries, differences, steps, strict=True)}

    def release(self) -> None:
        self._views.clear()

    def _compute_differences(self, requests: Sequence[tuple[Query, _Views]]) -> list[Array]:
        """Return half the difference of the log probabilities under the two views."""
        pairs = [
            [BoundQuery(replace(query, readout=LogProb()), (view,)) for view in views] for query, views in requests
        ]
        log_probs: dict[BoundQuery, Array] = defaultdict(lambda: np.empty(0, np.float32))
        for computed in self._compute([query for pair in pairs for query in pair if query.windows[0]]):
            log_probs.update(computed)
        return [(log_probs[forward] - log_probs[backward]) / 2 for forward, backward in pairs]

    def _get_views(self, query: BoundQuery) -> _Views:
        readout = cast(DerivativeReadout, query.query.readout)
        key = (readout.cache_key, query.models)
        if key not in self._views:
            self._views[key] = self._create_views(readout, *query.models)
        return self._views[key]

    def _create_views(self, readout: DerivativeReadout, target: Model, reference: Model) -> _Views:
        """Measure the step on the first queries of the sample, since the predicted variance can be far off."""
        directions, variance = self._compute_directions(readout, target, reference)
        if not variance:
            return target, target

        def shift_target(distance: float) -> _Views:
            return tuple(ShiftedModel.from_model(target, directions, sign * distance) for sign in (1, -1))

        distance = readout.step / math.sqrt(variance)
        for _ in range(_MAX_CALIBRATION_ROUNDS):
            views = shift_target(distance)
            requests = [(query, views) for query in readout.sample.queries[:_CALIBRATION_QUERY_COUNT]]
            step = math.sqrt(np.mean(np.concatenate(self._compute_differences(requests)) ** 2))
            distance *= readout.step / max(step, readout.step / _MAX_CORRECTION)
            if readout.step / 4 < step < 4 * readout.step:
                break
        return shift_target(distance)

    def _compute_directions(
        self, readout: DerivativeReadout, target: Model, reference: Model
    ) -> tuple[dict[str, Direction], float]:
        """Return the directions, on the CPU, and their total predicted variance. One model is used at a time."""
        changed_layers = self._find_changed_layers(readout, target, reference)
        layers = readout.select_layers(changed_layers) if changed_layers else []
        moments = self._get_moments(readout, reference, layers)
        layers = [layer for layer in layers if moments[layer.name].gradients.any()]
        matrices = self._read_matrices(reference, layers)

        @disable_tf32()
        def compute_directions(_: BatchLimits) -> tuple[dict[str, Direction], float]:
            modules, directions, variance = dict(iterate_linear_layers(target.network)), {}, 0.0
            for layer in layers:
                target_matrix = read_matrix(modules[layer.name])
                matrix = matrices[layer.name].to(target_matrix.device)
                layer_moments = SecondMoments(*(blocks.to(matrix.device) for blocks in moments[layer.name]))
                left, right = readout.compute_direction(layer, target_matrix - matrix, matrix, layer_moments)
                variance += layer_moments.predict_variance(Direction(left, right))
                directions[layer.name] = Direction(left.cpu(), right if right is None else right.cpu())
            return directions, variance

        return self._run_on_model(target, compute_directions)

    def _find_changed_layers(self, readout: DerivativeReadout, target: Model, reference: Model) -> list[LinearLayer]:
        window = build_read_windows(readout.sample.queries[0], reference.traits)[0]
        layers = self._run_on_model(reference, lambda limits: MomentCollector(reference, limits).list_layers(window))
        before, after = (self._read_matrices(model, layers, _COMPARED_ROW_COUNT) for model in (reference, target))
        return [
            layer
            for layer in layers
            if layer.name in after and not are_equal_after_rounding(after[layer.name], before[layer.name])
        ]

    def _read_matrices(
        self, model: Model, layers: Sequence[LinearLayer], row_count: int | None = None
    ) -> dict[str, Tensor]:
        """Omit a layer that `model` lacks or has in another shape."""

        def read_matrices(_: BatchLimits) -> dict[str, Tensor]:
            modules = dict(iterate_linear_layers(model.network))
            return {
                name: read_matrix(modules[name], row_count).cpu()
                for name, output_width, input_width, _ in layers
                if name in modules and get_layer_shape(modules[name]) == (output_width, input_width)
            }

        return self._run_on_model(model, read_matrices)

    def _get_moments(
        self, readout: DerivativeReadout, reference: Model, layers: Sequence[LinearLayer]
    ) -> Mapping[str, SecondMoments]:
        """The moments do not depend on the target, so the cache serves every checkpoint of a training run."""
        digests = {
            layer.name: [
                hashlib.sha256(f"{readout.sample} {readout.max_block_width} {layer.name} {field}".encode()).digest()
                for field in SecondMoments._fields
            ]
            for layer in layers
        }
        moments, cache = {}, self._get_cache()
        for name, keys in digests.items() if cache else ():
            if cache and len(stored := cache.get(reference.fingerprint, keys)) == len(keys):
                moments[name] = SecondMoments(*(torch.tensor(stored[digest]) for digest in keys))
        missing_layers = [layer for layer in layers if layer.name not in moments]
        if not missing_layers:
            return moments
        windows = [window for query in readout.sample.queries for window in build_read_windows(query, reference.traits)]
        computed = self._run_on_model(
            reference,
            lambda limits: MomentCollector(reference, limits).collect(windows, missing_layers, readout.max_block_width),
        )
        for name, tensors in computed.items():
            if cache and is_main_process():
                cache.put(reference.fingerprint, dict(zip(digests[name], map(Tensor.numpy, tensors), strict=True)))
        return moments | computed
