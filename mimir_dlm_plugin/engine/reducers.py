"""Reduces the output of one batch to a small result for each window, on the model's device."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.engine.head import Head
from mimir_dlm_plugin.engine.windowing import Window
from mimir_dlm_plugin.packing.transfer import HostCopy, convert_to_array, copy_to_device
from mimir_dlm_plugin.readouts import AttentionReadout, LogProb


@dataclass(frozen=True, eq=False, slots=True)
class WindowRequest:
    """One readout of one window."""

    window: Window
    readout: Any
    reducer_class: type[BatchReducer]


class BatchOutput(NamedTuple):
    hidden_states: Tensor
    """The input of the head, for each distinct row that is read."""
    target_ids: Array
    row_indices: Mapping[WindowRequest, Array]
    head: Head


class BatchReducer(ABC):
    """Handles the requests of one kind in one batch."""

    uses_layer_callbacks: ClassVar[bool] = False

    def __init__(self, requests: Sequence[WindowRequest]) -> None:
        self._requests = requests

    def register_callbacks(self, request: WindowRequest, callbacks: Any) -> None:  # noqa: B027
        """Called before the forward pass, with the `LayerCallbacks` of the request's sequence."""

    @abstractmethod
    def reduce(self, output: BatchOutput) -> None:
        """Queue the work on the device."""

    @abstractmethod
    def collect_results(self) -> dict[WindowRequest, Any]:
        """Wait for the device, and return each request's result."""


class TokenReducer(BatchReducer):
    """Computes the head once for each row, and applies every token readout that reads the row."""

    def reduce(self, output: BatchOutput) -> None:
        self._row_indices = output.row_indices
        readouts = {request.readout.cache_key: request.readout for request in self._requests}
        self._row_masks = {key: np.zeros(len(output.target_ids), dtype=bool) for key in readouts}
        for request in self._requests:
            self._row_masks[request.readout.cache_key][output.row_indices[request]] = True
        rows = np.flatnonzero(np.any(list(self._row_masks.values()), axis=0))
        hidden_states = output.hidden_states[copy_to_device(rows, output.hidden_states.device)]
        all_target_ids = copy_to_device(output.target_ids[rows], hidden_states.device)
        if all(type(readout) is LogProb for readout in readouts.values()):
            values = torch.cat(list(output.head.iterate_token_log_probs(hidden_states, all_target_ids)))
            self._values = {key: HostCopy(values) for key in readouts}
            return
        chunks: dict[str, list[Tensor]] = defaultdict(list)
        end = 0
        for log_probs in output.head.iterate_log_probs(hidden_states):
            start, end = end, end + len(log_probs)
            target_ids = all_target_ids[start:end].to(log_probs.device)
            for key, row_mask in self._row_masks.items():
                is_read = row_mask[rows[start:end]]
                if is_read.all():
                    chunks[key].append(readouts[key].read(log_probs, target_ids))
                elif is_read.any():
                    indices = copy_to_device(np.flatnonzero(is_read), log_probs.device)
                    chunks[key].append(readouts[key].read(log_probs[indices], target_ids[indices]))
        self._values = {key: HostCopy(torch.cat(tensors)) for key, tensors in chunks.items()}

    def collect_results(self) -> dict[WindowRequest, Array]:
        values = {key: convert_to_array(copy.wait_for_tensor()) for key, copy in self._values.items()}
        ranks = {key: np.cumsum(row_mask) - 1 for key, row_mask in self._row_masks.items()}
        return {
            request: values[request.readout.cache_key][ranks[request.readout.cache_key][self._row_indices[request]]]
            for request in self._requests
        }


class HiddenStateReducer(BatchReducer):
    """Returns the head's input on the CPU, where it stays until the other model of a pair has run."""

    def reduce(self, output: BatchOutput) -> None:
        rows = np.concatenate([output.row_indices[request] for request in self._requests])
        self._hidden_states = HostCopy(output.hidden_states[copy_to_device(rows, output.hidden_states.device)])

    def collect_results(self) -> dict[WindowRequest, Tensor]:
        row_counts = [len(request.window.rows) for request in self._requests]
        # Pinned memory is scarce and slow to allocate, so it is returned to the allocator for the next batch.
        return dict(zip(self._requests, self._hidden_states.wait_for_tensor().clone().split(row_counts), strict=True))


class LayerReducer(BatchReducer):
    """Folds each layer's hidden states or attention weights into a readout's state."""

    uses_layer_callbacks = True

    def __init__(self, requests: Sequence[WindowRequest]) -> None:
        super().__init__(requests)
        self._states: dict[tuple[bytes, str, int], Any] = {}

    def register_callbacks(self, request: WindowRequest, callbacks: Any) -> None:
        key, readout = _get_state_key(request), request.readout
        if key in self._states:
            return
        states = self._states
        states[key] = None

        def step(layer: Tensor) -> None:
            states[key] = readout.step(states[key], layer, request.window.text)

        (callbacks.attention if isinstance(readout, AttentionReadout) else callbacks.hidden).append(step)

    def reduce(self, output: BatchOutput) -> None:
        for key, readout in {_get_state_key(request): request.readout for request in self._requests}.items():
            if self._states[key] is None:
                raise ValueError(f"The model passed no layer to {readout}. Declare the attack's needs().")
            self._states[key] = readout.finish(self._states[key])

    def collect_results(self) -> dict[WindowRequest, Array]:
        return {request: convert_to_array(self._states[_get_state_key(request)]) for request in self._requests}


def _get_state_key(request: WindowRequest) -> tuple[bytes, str, int]:
    return request.window.sequence.key, request.readout.cache_key, request.window.text.start
