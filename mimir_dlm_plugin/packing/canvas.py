"""Batches for a model whose decoder denoises fixed-length canvases, given the keys and values of a causal encoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.packing.batch import Batch, InputSequence
from mimir_dlm_plugin.packing.transfer import copy_to_device

# cuDNN's kernel is excluded because it builds a plan for each new sequence length.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True, eq=False)
class CanvasSequence(InputSequence):
    """`tokens[:length]` are noisy canvases, and `tokens[length:]` is the clean text that precedes the last one."""

    canvas_starts: tuple[int, ...] = ()
    """The position of each canvas. It attends to the clean tokens before that position."""

    @cached_property
    def key(self) -> bytes:
        return np.array([self.length, *self.canvas_starts]).tobytes() + self.tokens.tobytes()

    @cached_property
    def prefix_key(self) -> bytes:
        """Sequences of a batch that have an equal `prefix_key` share one pass of the encoder."""
        return self.tokens[self.length :].tobytes()


class CanvasBatch:
    """`input_ids` and `position_ids` are the canvases', with shape (1, tokens). `rows` indexes the required outputs."""

    def __init__(
        self, sequences: Sequence[CanvasSequence], rows: Sequence[Array], traits: Traits, device: torch.device
    ) -> None:
        prefixes = {sequence.prefix_key: sequence.tokens[sequence.length :] for sequence in sequences}
        offsets = dict(zip(prefixes, np.cumsum([0, *map(len, prefixes.values())]), strict=False))
        encoder_inputs = [InputSequence(tokens, len(tokens)) for tokens in prefixes.values() if len(tokens)]
        no_rows = [np.empty(0, dtype=np.int64)] * len(encoder_inputs)
        self.prefixes = Batch(encoder_inputs, no_rows, traits.to_causal(), device) if encoder_inputs else None
        """The encoder's input: each distinct clean prefix once. None if no canvas has a prefix."""
        self._canvas_length = traits.canvas_length
        self._starts = np.array([start for sequence in sequences for start in sequence.canvas_starts])
        self._prefix_ends = self._starts + [
            offsets[sequence.prefix_key] for sequence in sequences for _ in sequence.canvas_starts
        ]
        tokens = np.concatenate([sequence.tokens[: sequence.length] for sequence in sequences])
        row_offsets = np.cumsum([0, *(sequence.length for sequence in sequences[:-1])])
        self.input_ids = copy_to_device(tokens, device)[None]
        self.position_ids = copy_to_device(self._starts[:, None] + np.arange(self._canvas_length), device).view(1, -1)
        self.rows = copy_to_device(np.concatenate(list(map(np.add, rows, row_offsets, strict=True))), device)
        self._groups: dict[tuple[int | None, torch.device], list[tuple[Tensor, Tensor]]] = {}

    @sdpa_kernel(_KERNELS)
    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        prefix_key_value: Sequence[Tensor],
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        """Attention from (1, heads, tokens, width) to (1, tokens, heads, width).

        `prefix_key_value` has the encoder's keys and values for `prefixes`, or is empty if that is None. A canvas
        attends to all of itself and to its prefix; with `window`, to the last `window - 1` tokens of the prefix.
        """
        query, key, value = (
            heads[0].unflatten(1, (-1, self._canvas_length)).transpose(0, 1) for heads in (query, key, value)
        )
        output = query.new_empty(len(query), self._canvas_length, query.shape[1], value.shape[-1])
        for canvas_indices, prefix_indices in self._group_canvases(window, query.device):
            key_value = [key[canvas_indices], value[canvas_indices]]
            for index, prefix in enumerate(prefix_key_value):
                visible = prefix[0].to(query.device)[:, prefix_indices].transpose(0, 1)
                key_value[index] = torch.cat([visible, key_value[index]], dim=2)
            # There is no mask, so the query heads that share a key head can be one longer sequence.
            queries = query[canvas_indices].unflatten(1, (key.shape[1], -1)).flatten(2, 3)
            attended = scaled_dot_product_attention(queries, key_value[0], key_value[1], scale=scale)
            output[canvas_indices] = attended.unflatten(2, (-1, self._canvas_length)).flatten(1, 2).transpose(1, 2)
        return output.flatten(0, 1)[None]

    def _group_canvases(self, window: int | None, device: torch.device) -> list[tuple[Tensor, Tensor]]:
        """Group by visible prefix length. Return each group's canvas indices and (canvases, length) prefix indices."""
        if (window, device) not in self._groups:
            lengths = self._starts if window is None else np.minimum(self._starts, window - 1)
            self._groups[window, device] = [
                (
                    copy_to_device(indices, device),
                    copy_to_device(self._prefix_ends[indices, None] + np.arange(-length, 0), device),
                )
                for length in np.unique(lengths)
                for indices in [np.flatnonzero(lengths == length)]
            ]
        return self._groups[window, device]
