"""A query together with the models that execute it."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np

from mimir_dlm_plugin.core.plugin_code import get_cache_salt
from mimir_dlm_plugin.core.query import Query
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.engine.readout_kinds import get_readout_kind
from mimir_dlm_plugin.engine.windowing import Window, build_windows
from mimir_dlm_plugin.models.model import Model


class BoundQuery:
    """`models` has one model for each of the readout kind's roles."""

    def __init__(self, query: Query, models: tuple[Model, ...]) -> None:
        self.query, self.models, self.kind = query, models, get_readout_kind(query.readout)
        self.windows: list[list[Window]] = []
        for index, model in enumerate(models):
            if index and not self.kind.uses_passes_of_every_role:
                self.windows.append([])
            elif index and model.traits == models[0].traits:
                self.windows.append(self.windows[0])
            else:
                self.windows.append(self.kind.select_windows(build_windows(query, model.traits)))
        prefix = b"" if self.kind.reducer_class else query.readout.cache_key.encode()
        self.pass_keys = [[prefix + window.sequence.key for window in windows] for windows in self.windows]
        """For each model, a key for each forward pass. Queries with an equal key share that pass."""

    @cached_property
    def digest(self) -> bytes:
        """The key of the result in the query cache. Stored caches depend on every byte of its input."""
        query = self.query
        arrays = (query.tokens, query.masked, query.read, query.prefix)
        fingerprints, lengths = [model.fingerprint for model in self.models], [len(array) for array in arrays]
        header = f"(({fingerprints}, {query.readout.cache_key}), {lengths}){'' if query.is_framed else 'unframed'}"
        for traits in (model.traits for model in self.models):
            # The fingerprint omits a reduced context, which affects only the queries that exceed it.
            if traits.fingerprint_context and len(query.prefix) + len(query.tokens) > traits.max_text_length:
                header += f"context={traits.context}"
        readout_class: type = type(query.readout)
        header += get_cache_salt(readout_class)
        if len(query.turn_boundaries):
            header += f"turns{query.turn_boundaries.tolist()}"
        return hashlib.sha256(header.encode() + np.concatenate(arrays, dtype="<i4").tobytes()).digest()


type ExecuteQueries = Callable[[Sequence[BoundQuery]], list[Array]]


def count_passes(queries: Iterable[BoundQuery]) -> int:
    """Return the total cost of the distinct passes, in forward passes."""
    costs: dict[tuple[Model, bytes], int] = {}
    for query in queries:
        for model, keys in zip(query.models, query.pass_keys, strict=True):
            for key in keys:
                costs[model, key] = max(costs.get((model, key), 0), query.query.readout.pass_cost)
    return sum(costs.values())
