"""A KV cache for block diffusion: a block's predictions depend on earlier blocks only through their clean copy."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.packing.attention import SDPA_KERNELS, is_visible
from mimir_dlm_plugin.packing.batch import Batch, InputSequence
from mimir_dlm_plugin.packing.transfer import copy_to_device


@dataclass
class PrefixCache:
    """The keys and values of the first `length` tokens of one sequence's clean copy, by layer index."""

    length: int = 0
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)


class PrefixCachedBatch(Batch):
    """Has only each sequence's uncached clean tokens, and the blocks that contain its `rows`. Run it once."""

    def __init__(
        self,
        sequences: Sequence[InputSequence],
        rows: Sequence[Array],
        caches: Sequence[PrefixCache],
        traits: Traits,
        device: torch.device,
    ) -> None:
        self._traits, self._caches, self._layer_index = traits, caches, 0
        self._key_layouts: list[tuple[Tensor, Tensor]] = []
        parts, part_rows, positions = [], [], []
        for sequence, sequence_rows, cache in zip(sequences, rows, caches, strict=True):
            first_start, last_start = sequence_rows[[0, -1]] // traits.block_size * traits.block_size
            # With shifted logits, the last position of a block to be decoded may be read from the block before it.
            clean_length = max(cache.length, int(last_start))
            clean = np.arange(cache.length, clean_length)
            noisy = np.arange(first_start, min(last_start + traits.block_size, sequence.length))
            tokens = sequence.tokens[np.concatenate([clean + sequence.length, noisy])]
            parts.append(InputSequence(tokens, len(tokens)))
            part_rows.append(sequence_rows - first_start + len(clean))
            positions += [clean, noisy]
            key_positions = copy_to_device(np.concatenate([np.arange(clean_length), noisy]), device)
            self._key_layouts.append((key_positions, torch.arange(len(key_positions), device=device) < clean_length))
            cache.length = clean_length
        super().__init__(parts, part_rows, traits, device)
        self._token_counts = [part.length for part in parts]
        self._positions = np.concatenate(positions)
        self.position_ids = copy_to_device(self._positions, device)[None]

    @sdpa_kernel(SDPA_KERNELS)
    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None, window: int | None = None
    ) -> Tensor:
        outputs = []
        heads_by_sequence = zip(*(heads.split(self._token_counts, 2) for heads in (query, key, value)), strict=True)
        for cache, layout, (queries, keys, values) in zip(
            self._caches, self._key_layouts, heads_by_sequence, strict=True
        ):
            cached_keys, cached_values = cache.layers.get(self._layer_index, (keys[:, :, :0], values[:, :, :0]))
            keys, values = torch.cat([cached_keys, keys], 2), torch.cat([cached_values, values], 2)
            cache.layers[self._layer_index] = keys[:, :, : cache.length], values[:, :, : cache.length]
            positions, is_clean = (tensor.to(queries.device) for tensor in layout)
            query_rows = (slice(-queries.shape[2], None), None)
            mask = is_visible(self._traits, window, positions[query_rows], is_clean[query_rows], positions, is_clean)
            outputs.append(scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True))
        self._layer_index += 1
        return torch.cat(outputs, 2).transpose(1, 2)
