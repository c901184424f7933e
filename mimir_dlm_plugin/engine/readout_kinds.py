"""One class for each kind of readout. A new kind is added here, with its reducer if it needs a new one."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from mimir_dlm_plugin.core.query import REFERENCE, TARGET, Query
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.derivatives import DerivativeReadout
from mimir_dlm_plugin.engine.reducers import BatchReducer, HiddenStateReducer, LayerReducer, TokenReducer
from mimir_dlm_plugin.engine.runner import Runner
from mimir_dlm_plugin.engine.windowing import Window
from mimir_dlm_plugin.packing.transfer import convert_to_array
from mimir_dlm_plugin.readouts import (
    AttentionReadout,
    GreedyDecoding,
    LayerReadout,
    NetworkReadout,
    PairReadout,
    Readout,
    TokenReadout,
)

_PLACEHOLDER_ROW_COUNT, _PLACEHOLDER_WIDTH = 8, 64


class ReadoutKind(ABC):
    reducer_class: ClassVar[type[BatchReducer] | None]
    """None if the readout runs the model itself, and so shares no forward pass."""
    uses_passes_of_every_role: ClassVar[bool] = True
    """If false, only the model in the first role runs on the query's tokens."""

    def get_roles(self, query: Query) -> tuple[str, ...]:
        return (query.role,)

    def select_windows(self, windows: list[Window]) -> list[Window]:
        return [window for window in windows if len(window.rows)]

    @abstractmethod
    def combine(self, query: Any, windows: Sequence[Window], window_results: list[Any], runner: Runner) -> Any:
        """Return one model's result for `query`, while that model is loaded."""

    @abstractmethod
    def create_placeholder(self, query: Any, windows: Sequence[Window], vocabulary_size: int) -> Array:
        """Return a result of the right shape, for the cost estimate."""


class _TokenKind(ReadoutKind):
    reducer_class = TokenReducer

    def combine(self, query: Any, windows: Sequence[Window], window_results: list[Any], runner: Runner) -> Any:
        if len(windows) == 1:
            return window_results[0]
        order = np.argsort(np.concatenate([window.read_indices for window in windows]))
        is_tensor = torch.is_tensor(window_results[0])
        return (torch.cat(window_results) if is_tensor else np.concatenate(window_results))[order]

    def create_placeholder(self, query: Any, windows: Sequence[Window], vocabulary_size: int) -> Array:
        log_probs, tokens = _create_log_probs(vocabulary_size), torch.zeros(_PLACEHOLDER_ROW_COUNT, dtype=torch.int64)
        values = convert_to_array(self._read_placeholder(query.readout, log_probs, tokens))
        return values[np.arange(len(query.read)) % len(values)]

    def _read_placeholder(self, readout: Any, log_probs: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return readout.read(log_probs, tokens)


class _PairKind(_TokenKind):
    """`combine` returns hidden states, from which `engine.pair_comparison` computes the result."""

    reducer_class = HiddenStateReducer  # type: ignore[assignment]

    def get_roles(self, query: Query) -> tuple[str, ...]:
        return TARGET, REFERENCE

    def _read_placeholder(self, readout: Any, log_probs: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return readout.compare(log_probs.clone(), log_probs.flip(1), tokens)


class _LayerKind(ReadoutKind):
    reducer_class = LayerReducer

    def select_windows(self, windows: list[Window]) -> list[Window]:
        return windows

    def combine(self, query: Any, windows: Sequence[Window], window_results: list[Any], runner: Runner) -> Array:
        lengths = [window.sequence.length for window in windows]
        return np.average(window_results, axis=0, weights=lengths).astype(np.float32)

    def create_placeholder(self, query: Any, windows: Sequence[Window], vocabulary_size: int) -> Array:
        length, readout, state = windows[0].sequence.length, query.readout, None
        shape = (1, length, length) if isinstance(readout, AttentionReadout) else (length, _PLACEHOLDER_WIDTH)
        generator = torch.Generator().manual_seed(length)
        for _ in range(2):
            state = readout.step(state, torch.rand(shape, generator=generator).softmax(-1), windows[0].text)
        return convert_to_array(readout.finish(state))


class _NetworkKind(ReadoutKind):
    reducer_class = None

    def combine(self, query: Any, windows: Sequence[Window], window_results: list[Any], runner: Runner) -> Array:
        return convert_to_array(query.readout.run(runner, query))

    def create_placeholder(self, query: Any, windows: Sequence[Window], vocabulary_size: int) -> Array:
        return np.ones(())


class _DecodingKind(ReadoutKind):
    """`engine.decoding` executes all queries of this kind together, so `combine` receives the finished result."""

    reducer_class = None

    def combine(self, query: Any, windows: Sequence[Window], window_results: list[Any], runner: Runner) -> Any:
        return window_results[0]

    def create_placeholder(self, query: Any, windows: Sequence[Window], vocabulary_size: int) -> Array:
        return np.zeros(1)


class _DerivativeKind(_TokenKind):
    """`engine.differentiation` executes it as token queries on two shifted views of the target."""

    reducer_class = None  # type: ignore[assignment]
    uses_passes_of_every_role = False

    def get_roles(self, query: Query) -> tuple[str, ...]:
        return TARGET, REFERENCE

    def _read_placeholder(self, readout: Any, log_probs: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return log_probs[:, 0]


_KINDS: Mapping[type, ReadoutKind] = {
    TokenReadout: _TokenKind(),
    PairReadout: _PairKind(),
    LayerReadout: _LayerKind(),
    NetworkReadout: _NetworkKind(),
    GreedyDecoding: _DecodingKind(),
    DerivativeReadout: _DerivativeKind(),
}


def get_readout_kind(readout: Readout) -> ReadoutKind:
    for base, kind in _KINDS.items():
        if isinstance(readout, base):
            return kind
    raise TypeError(f"{type(readout).__name__} must subclass one of {', '.join(base.__name__ for base in _KINDS)}.")


@functools.lru_cache(maxsize=2)
def _create_log_probs(vocabulary_size: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_PLACEHOLDER_ROW_COUNT, vocabulary_size, generator=generator).log_softmax(-1)
