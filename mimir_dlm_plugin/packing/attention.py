"""Attention over a packed batch, with one kernel call for each group of sequences of one shape."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.packing.metadata import LayerCallback, SequenceGroup

# cuDNN's kernel is excluded because it builds a plan for each new sequence length.
SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class GroupedAttention:
    """Supports every pattern, device and dtype, and can return attention weights."""

    def __init__(self, groups: Sequence[SequenceGroup], traits: Traits) -> None:
        self._groups, self._traits = groups, traits
        self._masks: dict[tuple[object, ...], Tensor] = {}

    @sdpa_kernel(SDPA_KERNELS)
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        outputs = [
            self._attend_group(
                group,
                _select_group(query, group),
                _select_group_with_prefix(key, group),
                _select_group_with_prefix(value, group),
                scale,
                window if window is not None and window < group.length else None,
            )
            for group in self._groups
        ]
        return torch.cat([output.transpose(1, 2).flatten(0, 1) for output in outputs])[None]

    def _attend_group(
        self, group: SequenceGroup, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        needs_mask = window is not None or group.prefix is not None or self._traits.block_size > 0
        needs_weights = bool(group.callbacks and group.callbacks.attention)
        # On a GPU only the flash kernel supports grouped queries, and it takes neither a mask nor float32.
        needs_copies = needs_weights or (query.is_cuda and (needs_mask or query.dtype == torch.float32))
        if needs_copies and (repeat_count := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(repeat_count, dim=1), value.repeat_interleave(repeat_count, dim=1)
        if group.callbacks and needs_weights:
            scores = (query * scale @ key.transpose(2, 3)).float()
            if needs_mask or self._traits.causal:
                scores.masked_fill_(~self._get_mask(group, window, query.device), -torch.inf)
            weights = scores.softmax(-1)
            _call_attention_callbacks(weights[0], group.length, group.callbacks.attention)
            return weights.to(value.dtype) @ value
        return scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=self._get_mask(group, window, query.device) if needs_mask else None,
            is_causal=self._traits.causal and not needs_mask,
            scale=scale,
            enable_gqa=query.shape[1] != key.shape[1],
        )

    def _get_mask(self, group: SequenceGroup, window: int | None, device: torch.device) -> Tensor:
        """Return a boolean (queries, keys) tensor that is true where a query attends to a key."""
        key_count = group.token_count + (group.prefix.stop - group.prefix.start if group.prefix else 0)
        cache_key = (group.token_count, key_count, group.length, group.first_index, window, device)
        if cache_key not in self._masks:
            # The shared tokens are those before the group's first token, or else those after its last one.
            first_key_index = 0 if group.prefix else group.first_index
            indices = torch.arange(first_key_index, first_key_index + key_count, device=device)
            indices = indices if group.first_index else indices.roll(-group.token_count)
            positions, is_clean = indices % group.length, indices >= group.length
            query_rows = (slice(key_count - group.token_count, None), None)
            mask = is_visible(self._traits, window, positions[query_rows], is_clean[query_rows], positions, is_clean)
            self._masks[cache_key] = mask.expand(group.token_count, key_count).contiguous()
        return self._masks[cache_key]


def is_visible(
    traits: Traits,
    window: int | None,
    query_position: Tensor,
    is_query_clean: Tensor,
    key_position: Tensor,
    is_key_clean: Tensor,
) -> Tensor:
    """The attention pattern within one sequence. The tensors broadcast."""
    if traits.block_size:
        # A token attends to its block in the same copy, and to earlier blocks in the clean copy.
        query_block, key_block = query_position // traits.block_size, key_position // traits.block_size
        visible = ((query_block == key_block) & (is_query_clean == is_key_clean)) | (
            (query_block > key_block) & is_key_clean
        )
        if traits.is_clean_copy_causal:
            visible = visible & (~is_query_clean | (query_position >= key_position))
    else:
        visible = query_position >= key_position if traits.causal else key_position >= 0
    return visible if window is None else visible & ((query_position - key_position).abs() < window)


def _select_group(heads: Tensor, group: SequenceGroup) -> Tensor:
    """From (1, heads, tokens, width) to (sequences, heads, tokens of a sequence, width)."""
    selected = heads[0, :, group.start : group.start + group.sequence_count * group.token_count]
    return selected.unflatten(1, (group.sequence_count, group.token_count)).transpose(0, 1)


def _select_group_with_prefix(heads: Tensor, group: SequenceGroup) -> Tensor:
    if group.prefix is None:
        return _select_group(heads, group)
    prefix = heads[:, :, group.prefix].expand(group.sequence_count, -1, -1, -1)
    return torch.cat([prefix, _select_group(heads, group)], dim=2)


def _call_attention_callbacks(weights: Tensor, length: int, callbacks: list[LayerCallback]) -> None:
    if (clean_count := weights.shape[-1] - length) > 0:
        # The clean and the masked copy of a position count as one key.
        summed = weights[:, :length, :length].clone()
        summed[:, :, :clean_count] += weights[:, :length, length:]
        weights = summed
    for callback in callbacks:
        callback(weights)
