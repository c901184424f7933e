"""From a query to the sequences that a model runs: special tokens, prefix, windows, shift, blocks and canvases."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mimir_dlm_plugin.core.query import Query, create_empty_indices
from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.engine.noise import apply_noise
from mimir_dlm_plugin.packing import InputSequence
from mimir_dlm_plugin.packing.canvas import CanvasSequence

# A prefix keeps this fraction of the context even if the text could fill it.
_MIN_PREFIX_FRACTION = 1 / 8


class Window(NamedTuple):
    """The part of a query that fits one sequence."""

    sequence: InputSequence
    rows: Array
    """The output rows that predict the positions that are read."""
    target_ids: Array
    read_indices: Array
    """The indices of those positions in the query's `read`."""
    text: slice
    """The range of the sequence that holds the query's tokens."""


def build_windows(query: Query, traits: Traits) -> list[Window]:
    """Return all windows, including those in which no position is read."""
    if traits.causal and len(query.masked):
        raise ValueError("A left-to-right model has no mask token. Declare Need.MASKING, or pass an empty `masked`.")
    if not query.is_framed:
        traits = replace(traits, lead=(), tail=())
    if traits.canvas_length:
        return list(_iterate_canvas_windows(query, traits))
    return list((_iterate_causal_windows if traits.causal else _iterate_masked_windows)(query, traits))


def _truncate_prefix(query: Query, max_length: int) -> tuple[Array, int]:
    """Left-truncate `query.prefix` to fit `max_length`. Return it and the number of tokens left for `query.tokens`."""
    length = min(len(query.prefix), max(max_length - len(query.tokens), int(max_length * _MIN_PREFIX_FRACTION)))
    return query.prefix[len(query.prefix) - length :], max_length - length


def _concatenate(*parts: Array | tuple[int | None, ...]) -> Array:
    arrays = [np.asarray(part, dtype=np.int64) for part in parts if len(part)]
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays or [create_empty_indices()])


def _iterate_masked_windows(query: Query, traits: Traits) -> Iterator[Window]:
    """Windows do not overlap, as when a text is truncated or chunked for training."""
    prefix, size = _truncate_prefix(query, traits.max_text_length)
    masked_tokens = apply_noise(query, traits)
    for start in range(0, len(masked_tokens), size):
        read_indices, read = np.arange(len(query.read)), query.read
        if len(masked_tokens) > size:
            read_indices = np.flatnonzero((read >= start) & (read < start + size))
            read = read[read_indices]
        leading = _concatenate(traits.lead, prefix) if traits.lead else prefix
        # A later window always gets the start token, so that a block model's blocks do not depend on the mask.
        if traits.shifted and not len(leading) and (start or 0 in read):
            leading = _concatenate((traits.start_id,))
        tokens = _concatenate(leading, masked_tokens[start : start + size], traits.tail)
        text = slice(len(leading), len(tokens) - len(traits.tail))
        if traits.block_size and traits.block_padding_id is not None:
            tokens = _concatenate(tokens, (traits.block_padding_id,) * (-len(tokens) % traits.block_size))
        length = len(tokens)
        if traits.block_size:
            clean_tokens = _concatenate(leading, query.tokens[start : start + size], traits.tail)
            tokens = _concatenate(tokens, clean_tokens[: (length - 1) // traits.block_size * traits.block_size])
        rows = read + (len(leading) - start - traits.shifted)
        yield Window(InputSequence(tokens, length), rows, query.tokens[read], read_indices, text)


def _split_into_canvases(query: Query, token_count: int, canvas_length: int) -> list[tuple[int, int]]:
    """Return the start and end of each canvas. `token_count` includes the trailing special tokens."""
    boundaries = sorted({0, *query.turn_boundaries[query.turn_boundaries < len(query.tokens)].tolist(), token_count})
    return [
        (start, min(start + canvas_length, turn_end))
        for turn_start, turn_end in itertools.pairwise(boundaries)
        for start in range(turn_start, turn_end, canvas_length)
    ]


def _iterate_canvas_windows(query: Query, traits: Traits) -> Iterator[Window]:
    """A window has whole canvases, and its sequence only those in which a position is read."""
    prefix, size = _truncate_prefix(query, traits.max_text_length)
    leading, length = _concatenate(traits.lead, prefix), traits.canvas_length
    clean_tokens, noisy_tokens = (
        _concatenate(tokens, traits.tail) for tokens in (query.tokens, apply_noise(query, traits))
    )
    windows: list[list[tuple[int, int]]] = []
    for start, end in _split_into_canvases(query, len(clean_tokens), length):
        if not windows or end - windows[-1][0][0] > size + len(traits.tail):
            windows.append([])
        windows[-1].append((start, end))
    for bounds in windows:
        starts, ends = np.array(bounds).T
        read_indices = np.flatnonzero((query.read >= starts[0]) & (query.read < ends[-1]))
        read = query.read[read_indices]
        canvas_indices, ranks = np.unique(np.searchsorted(ends, read, side="right"), return_inverse=True)
        read_starts = starts[canvas_indices]
        canvases = np.full((len(canvas_indices), length), traits.fill_id)
        for canvas, start, end in zip(canvases, read_starts, ends[canvas_indices], strict=True):
            canvas[: end - start] = noisy_tokens[start:end]
        sequence = CanvasSequence(
            _concatenate(canvases.flatten(), leading, clean_tokens[starts[0] : read_starts.max(initial=0)]),
            canvases.size,
            canvas_starts=tuple((read_starts - starts[0] + len(leading)).tolist()),
        )
        rows = ranks * length + read - read_starts[ranks]
        yield Window(sequence, rows, query.tokens[read], read_indices, slice(canvases.size))


def _iterate_causal_windows(query: Query, traits: Traits) -> Iterator[Window]:
    """MIMIR's sliding window: beyond the context length, each half context is scored after the half before it."""
    prefix, size = _truncate_prefix(query, traits.context - len(traits.lead))
    if len(prefix):
        repeated, leading = _concatenate(traits.lead, prefix), _concatenate(())
    else:
        repeated, size = _concatenate(()), traits.context
        leading = _concatenate((traits.start_id,) if traits.needs_start and 0 in query.read else traits.lead)
    stream, read = _concatenate(leading, query.tokens), query.read + len(leading)
    stride, previous_end = size // 2, 0
    for end in [len(stream)] if len(stream) <= size else range(2 * stride, len(stream) + stride, stride):
        start = max(end - size, 0)
        read_indices = np.flatnonzero((read >= previous_end) & (read < end))
        tokens = _concatenate(repeated, stream[start:end])
        # The last row of the prefix predicts the first token of the text, so it is not shared.
        sequence = InputSequence(tokens, len(tokens), shared_prefix_length=max(len(repeated) - 1, 0))
        text = slice(len(repeated) + max(len(leading) - start, 0), len(tokens))
        rows = read[read_indices] + (len(repeated) - start - 1)
        yield Window(sequence, rows, stream[read[read_indices]], read_indices, text)
        previous_end = end


def build_read_windows(query: Query, traits: Traits) -> list[Window]:
    """Omit the windows in which `query` reads no position."""
    return [window for window in build_windows(query, traits) if len(window.rows)]
