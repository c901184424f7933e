"""Attention over a whole packed batch in one kernel call. Keys and values are not copied for grouped queries."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
lazy from torch.nn.attention.flex_attention import BlockMask, flex_attention
lazy from torch.nn.attention.varlen import varlen_attn

from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.packing.attention import SDPA_KERNELS, is_visible
from mimir_dlm_plugin.packing.metadata import SequenceGroup
from mimir_dlm_plugin.packing.transfer import copy_to_device
from mimir_dlm_plugin.packing.verification import VerifiedKernel

TILE_SIZE = 128
# The tensors that a mask function reads have a constant size, since inductor miscompiles symbolic ones on a CPU.
_FIELD_CAPACITY = 32768


class VarlenAttention:
    """Bidirectional, causal and sliding patterns."""

    kernel = VerifiedKernel("varlen_attn")

    def __init__(self, groups: Sequence[SequenceGroup], traits: Traits, device: torch.device) -> None:
        self._is_causal = traits.causal
        spans = [(group.prefix or slice(0, 0), span) for group in groups for span in group.list_spans()]
        query_lengths = np.array([span.stop - span.start for _, span in spans])
        key_lengths = query_lengths + [prefix.stop - prefix.start for prefix, _ in spans]
        lengths = query_lengths, key_lengths
        self._layout: list[Any] = [copy_to_device(np.cumsum([0, *side], dtype=np.int32), device) for side in lengths]
        self._layout += [int(side.max()) for side in lengths]
        self._key_rows = None
        if any(group.prefix for group in groups):
            self._key_rows = copy_to_device(np.r_[*(part for parts in spans for part in parts)], device)

    @staticmethod
    def supports(query: Tensor) -> bool:
        return query.is_cuda and query.dtype in (torch.bfloat16, torch.float16)

    @sdpa_kernel(SDPA_KERNELS)
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        query, key, value = (heads[0].transpose(0, 1) for heads in (query, key, value))
        if self._key_rows is not None:
            # The kernel aligns the last query with the last key, so a prefix precedes all queries.
            key, value = key[self._key_rows], value[self._key_rows]
        distance = -1 if window is None else window - 1
        options: dict[str, Any] = {"scale": scale, "window_size": (distance, 0 if self._is_causal else distance)}
        if query.shape[1] != key.shape[1]:
            options["enable_gqa"] = True
        output: Any = varlen_attn(query, key, value, *self._layout, **options)
        return output[None]


class FlexAttention:
    """Block patterns. The kernel must be compiled, and the batch's token count a multiple of `TILE_SIZE`."""

    kernel = VerifiedKernel("flex_attention")

    def __init__(self, groups: Sequence[SequenceGroup], traits: Traits, device: torch.device) -> None:
        self._traits, self._masks = traits, dict[int | None, Any]()
        token_count = groups[-1].list_spans()[-1].stop
        capacity = -(-token_count // _FIELD_CAPACITY) * _FIELD_CAPACITY
        # A span is identified by its first row.
        span_ids, prefix_ids, positions, is_clean = token_fields = np.zeros((4, capacity), dtype=np.int32)
        has_visible_key = np.zeros((token_count // TILE_SIZE,) * 2, dtype=bool)
        for group in groups:
            indices = group.first_index + np.arange(group.token_count)
            for span in group.list_spans():
                span_ids[span], prefix_ids[span] = span.start, group.prefix.start if group.prefix else -1
                positions[span], is_clean[span] = indices % group.length, indices >= group.length
                for key_span in filter(None, (span, group.prefix)):
                    has_visible_key[_select_tiles(span), _select_tiles(key_span)] = True
        self._token_fields = [copy_to_device(field.copy(), device) for field in token_fields]
        self._tile_counts, self._tile_indices = (
            copy_to_device(array.astype(np.int32), device)[None, None]
            for array in (has_visible_key.sum(1), np.argsort(~has_visible_key, axis=1, kind="stable"))
        )

    @staticmethod
    def supports(query: Tensor) -> bool:
        return True

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if window not in self._masks:
            self._masks[window] = self._create_mask(window)
        return _compile_flex_attention()(
            query, key, value, block_mask=self._masks[window], scale=scale, enable_gqa=query.shape[1] != key.shape[1]
        ).transpose(1, 2)

    def _create_mask(self, window: int | None) -> Any:
        traits, (span_ids, prefix_ids, positions, is_clean) = self._traits, self._token_fields

        def is_key_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            is_in_sequence = (span_ids[key] == span_ids[query]) | (span_ids[key] == prefix_ids[query])
            return is_in_sequence & is_visible(
                traits, window, positions[query], is_clean[query] > 0, positions[key], is_clean[key] > 0
            )

        return BlockMask.from_kv_blocks(
            self._tile_counts, self._tile_indices, BLOCK_SIZE=TILE_SIZE, mask_mod=is_key_visible
        )


def _select_tiles(span: slice) -> slice:
    return slice(span.start // TILE_SIZE, (span.stop - 1) // TILE_SIZE + 1)


@functools.cache
def _compile_flex_attention() -> Callable[..., Tensor]:
    # Without fullgraph, a failure would silently run the eager kernel, which stores every attention score.
    return torch.compile(flex_attention, fullgraph=True)
