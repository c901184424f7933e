"""An executor for one of several consecutive audits, which reuses the loaded models and the reference's passes."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from mimir_dlm_plugin.core.readout import LogProb
from mimir_dlm_plugin.derivatives import DerivativeReadout, LinearLayer, SecondMoments
from mimir_dlm_plugin.engine.batch_limits import BatchLimits
from mimir_dlm_plugin.engine.bound_query import BoundQuery
from mimir_dlm_plugin.engine.cache import QueryCache
from mimir_dlm_plugin.engine.differentiation import Differentiator
from mimir_dlm_plugin.engine.executor import QueryExecutor, _ModelOutput
from mimir_dlm_plugin.engine.residency import ModelResidency
from mimir_dlm_plugin.engine.windowing import Window
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.readouts import PairReadout
from mimir_dlm_plugin.settings import EngineSettings
from mimir_dlm_plugin.utils.devices import get_host_buffer_bytes


class EngineState:
    """What outlives an executor."""

    def __init__(self, settings: EngineSettings) -> None:
        self.residency, self.limits = ModelResidency(settings), dict[torch.device, BatchLimits]()
        self.reference_states: dict[bytes, Tensor] = {}
        """The references' hidden states for pair readouts, whose results the query cache has for one target only."""
        self.moments: dict[Hashable, Mapping[str, SecondMoments]] = {}
        self._remaining_bytes = get_host_buffer_bytes()

    def reserve_bytes(self, byte_count: int) -> bool:
        """Return whether that much more may be kept in the host's memory, and count it if so."""
        if byte_count > self._remaining_bytes:
            return False
        self._remaining_bytes -= byte_count
        return True

    def open_executor(self, settings: EngineSettings, cache_directory: Path) -> AbstractContextManager[QueryExecutor]:
        """Open an executor whose models stay loaded after the block."""
        # A cache object does not read its own writes, so each audit has a new one.
        return _SessionExecutor(settings, QueryCache(cache_directory), self).open(keeps_models=True)


class _SessionDifferentiator(Differentiator):
    def __init__(self, executor: QueryExecutor, state: EngineState) -> None:
        super().__init__(lambda: executor.cache, executor._run_on_model, executor._compute)
        self._state = state

    def _get_moments(
        self, readout: DerivativeReadout, reference: Model, layers: Sequence[LinearLayer]
    ) -> Mapping[str, SecondMoments]:
        key = reference.fingerprint, str(readout.sample), readout.max_block_width, tuple(layers)
        moments = self._state.moments.get(key)
        if moments is None:
            moments = super()._get_moments(readout, reference, layers)
            # An attack keeps eigenvectors of the same size beside them.
            if self._state.reserve_bytes(2 * sum(tensor.nbytes for layer in moments.values() for tensor in layer)):
                self._state.moments[key] = moments
        return moments


class _SessionExecutor(QueryExecutor):
    def __init__(self, settings: EngineSettings, cache: QueryCache, state: EngineState) -> None:
        super().__init__(settings, cache)
        self._state, self._residency, self._limits = state, state.residency, state.limits
        self._differentiator = _SessionDifferentiator(self, state)

    def _run_models(
        self, windows_by_model: Mapping[Model, Mapping[BoundQuery, list[Window]]]
    ) -> Iterator[tuple[Model, _ModelOutput]]:
        """A reference whose states are all known still runs, on no sequence, since the comparison needs its head."""
        state = self._state
        digests = {model: _get_reference_digests(model, windows) for model, windows in windows_by_model.items()}
        known_states = {
            model: {
                query: state.reference_states[digest]
                for query, digest in digest_by_query.items()
                if digest in state.reference_states
            }
            for model, digest_by_query in digests.items()
        }
        remaining_windows = {
            model: {query: windows for query, windows in windows_by_query.items() if query not in known_states[model]}
            for model, windows_by_query in windows_by_model.items()
        }
        for model, (head, results) in super()._run_models(remaining_windows):
            for query in digests[model].keys() & results.keys():
                if state.reserve_bytes(results[query].nbytes):
                    state.reference_states[digests[model][query]] = results[query].clone()
            yield model, (head, results | known_states.pop(model, {}))


def _get_reference_digests(model: Model, windows: Mapping[BoundQuery, list[Window]]) -> dict[BoundQuery, bytes]:
    """Return, for each pair query that has `model` as its reference, a key that does not depend on the target."""
    return {
        query: BoundQuery(replace(query.query, readout=LogProb()), (model,)).digest
        for query in windows
        if isinstance(query.query.readout, PairReadout) and query.models[0] is not model
    }
