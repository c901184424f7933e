"""The input tensors of one forward pass over several sequences."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.packing.attention import GroupedAttention
from mimir_dlm_plugin.packing.fused_attention import TILE_SIZE, FlexAttention, VarlenAttention
from mimir_dlm_plugin.packing.metadata import LayerCallbacks, SequenceGroup
from mimir_dlm_plugin.packing.transfer import copy_to_device


@dataclass(frozen=True, eq=False)
class InputSequence:
    tokens: Array
    length: int
    """The tokens from this index on are a block-diffusion model's clean copy, whose positions restart at 0."""
    shared_prefix_length: int = 0
    """The number of leading tokens that a causal model computes only once in a batch."""

    @cached_property
    def key(self) -> bytes:
        return self.length.to_bytes(4, "little") + self.tokens.tobytes()


_PADDING = InputSequence(np.zeros(1, dtype=np.int64), 1)


class Batch:
    """`input_ids` and `position_ids` have shape (1, tokens). `rows` indexes the tokens whose output is required."""

    def __init__(
        self,
        sequences: Sequence[InputSequence],
        rows: Sequence[Array],
        traits: Traits,
        device: torch.device,
        callbacks: Sequence[LayerCallbacks | None] | None = None,
        *,
        is_compiled: bool = False,
    ) -> None:
        """With `is_compiled`, compiled kernels are used where gradients are disabled."""
        self._groups: list[SequenceGroup] = []
        self._token_arrays: list[Array] = []
        self._traits, self._token_count = traits, 0
        callbacks = callbacks or [None] * len(sequences)
        parts = [_split_shared_tokens(*inputs) for inputs in zip(sequences, rows, callbacks, strict=True)]
        shared_keys = [
            sequence.tokens[shared].tobytes() for sequence, (shared, _) in zip(sequences, parts, strict=True)
        ]
        use_counts, prefix_slices, output_rows = Counter(shared_keys), dict[bytes, slice](), []
        for sequence, sequence_rows, sequence_callbacks, (shared, unshared), key in zip(
            sequences, rows, callbacks, parts, shared_keys, strict=True
        ):
            if not key or use_counts[key] == 1:
                unshared = slice(0, len(sequence.tokens))
            elif key not in prefix_slices:
                prefix_slices[key] = slice(self._token_count, self._token_count + shared.stop - shared.start)
                self._append_tokens(sequence, shared)
            output_rows.append(sequence_rows + (self._token_count - unshared.start))
            self._append_tokens(sequence, unshared, prefix_slices.get(key), sequence_callbacks)
        self.is_compiled = is_compiled and not torch.is_grad_enabled()
        # Compiled kernels get whole tiles. The padding consists of sequences of one token.
        self.padding_count = -self._token_count % TILE_SIZE if self.is_compiled else 0
        for _ in range(self.padding_count):
            self._append_tokens(_PADDING, slice(0, 1))
        self._tokens = np.concatenate(self._token_arrays)
        self._positions = np.concatenate(
            [
                np.tile((group.first_index + np.arange(group.token_count)) % group.length, group.sequence_count)
                for group in self._groups
            ]
        )
        self.input_ids = copy_to_device(self._tokens, device)[None]
        self.position_ids = copy_to_device(self._positions, device)[None]
        self.rows = copy_to_device(np.concatenate(output_rows), device)
        self.watched = any(group.callbacks for group in self._groups)
        """Whether a callback needs every row of every layer."""
        self._attention = GroupedAttention(self._groups, traits)
        self._fused_attention: dict[torch.device, VarlenAttention | FlexAttention] = {}

    def _append_tokens(
        self, sequence: InputSequence, span: slice, prefix: slice | None = None, callbacks: LayerCallbacks | None = None
    ) -> None:
        shape = (span.stop - span.start, sequence.length, prefix, span.start)
        last = self._groups[-1] if self._groups else None
        is_mergeable = last and (last.token_count, last.length, last.prefix, last.first_index) == shape
        if last and is_mergeable and not (callbacks or last.callbacks):
            last.sequence_count += 1
        else:
            self._groups.append(SequenceGroup(self._token_count, *shape, callbacks))
        self._token_arrays.append(sequence.tokens[span])
        self._token_count += shape[0]

    def find_distinct_rows(self) -> tuple[Tensor, Tensor]:
        """Return the index of one row for each (token, position) pair, and each row's index among those."""
        _, distinct, inverse = np.unique(self._positions << 32 | self._tokens, return_index=True, return_inverse=True)
        return copy_to_device(distinct, self.rows.device), copy_to_device(inverse, self.rows.device)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None, window: int | None = None
    ) -> Tensor:
        """Attention from (1, heads, tokens, width) to (1, tokens, heads, width), in the model's pattern.

        With `window`, a query attends to the keys that are less than `window` positions away.
        """
        inputs = (query, key, value, query.shape[-1] ** -0.5 if scale is None else scale, window)
        backend = FlexAttention if self._traits.block_size else VarlenAttention
        is_worthwhile = self.is_compiled if backend is FlexAttention else len(self._groups) > 1
        if self.watched or torch.is_grad_enabled() or not (is_worthwhile and backend.supports(query)):
            return self._attention(*inputs)

        def attend_fused() -> Tensor:
            if query.device not in self._fused_attention:
                self._fused_attention[query.device] = backend(self._groups, self._traits, query.device)
            return self._fused_attention[query.device](*inputs)

        case = (self._verification_case, query.device, query.dtype, query.shape[1::2], key.shape[1], window)
        return backend.kernel.run(case, attend_fused, lambda: self._attention(*inputs))

    @cached_property
    def _verification_case(self) -> tuple[object, ...]:
        """A kernel may take another code path for longer sequences, so each doubling is verified again."""
        max_length = max(group.token_count for group in self._groups)
        return self._traits, max_length.bit_length(), any(group.prefix for group in self._groups)

    def show_hidden(self, states: Tensor) -> None:
        """Pass one layer's (1, tokens, width) states to the hidden-state callbacks."""
        for group in self._groups if self.watched else ():
            for callback in group.callbacks.hidden if group.callbacks else ():
                callback(states[0, group.start : group.start + group.length].float())


def _split_shared_tokens(sequence: InputSequence, rows: Array, callbacks: LayerCallbacks | None) -> tuple[slice, slice]:
    """Return the span that other sequences of a batch may share, which may be empty, and the remaining span."""
    token_count, prefix_length = len(sequence.tokens), sequence.shared_prefix_length
    if prefix_length and not callbacks and not (rows < prefix_length).any():
        return slice(0, prefix_length), slice(prefix_length, token_count)
    # A clean copy attends only to itself. Sharing it would add up the gradients of different sequences.
    is_shareable = sequence.length < token_count and not callbacks and not torch.is_grad_enabled()
    end = sequence.length if is_shareable and (rows < sequence.length).all() else token_count
    return slice(end, token_count), slice(0, end)
