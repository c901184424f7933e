"""Locates secrets and windows in a document's tokens, and hides everything that would let a model copy them."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import fields
from functools import cached_property
from typing import Any

import numpy as np
lazy from tokenizers.decoders import DecodeStream

from mimir_dlm_plugin.core.document import Document, derive_seed
from mimir_dlm_plugin.core.extraction import BOTH, PREFIX, SUFFIX, WINDOW, Span
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.extraction.decoys import DecoySampler, Format
from mimir_dlm_plugin.extraction.detectors import NAME
from mimir_dlm_plugin.probes import hide_tokens

MAX_SPAN_TOKENS = 256
_MIN_WINDOW_TOKENS = 4
# A shorter value is hidden only where it is a whole word, since it also occurs by chance inside others.
_MIN_EMBEDDED_LENGTH = 4
_ADJACENT_TOKEN_COUNT = 2
_ALPHANUMERIC = re.compile(r"[^\W_]")

type Range = tuple[int, int]
"""The start and the end of a substring of a document's text."""


def normalize_value(value: str) -> str:
    """Return the letters and digits of `value`, with one lower-case character for each."""
    return "".join(character.lower()[0] for character in _ALPHANUMERIC.findall(value))


def list_supported_contexts(document: Document) -> tuple[str, ...]:
    """A block or a canvas sees no later one, so a suffix alone is no context for it."""
    traits = document.encoder.traits
    if traits.causal:
        return (PREFIX,)
    return (PREFIX, BOTH) if traits.block_size or traits.canvas_length else (PREFIX, SUFFIX, BOTH)


class SpanLocator:
    def __init__(self, document: Document, key: bytes) -> None:
        """`key` enters every random choice, or the choice would be a fast hash of the document."""
        self._document, self._seed = document, derive_seed(document.seed, key)
        strings = _get_token_strings(document)
        self._ends = np.cumsum(list(map(len, strings)))
        # A token with an empty string continues the previous token's character.
        self._starts = np.array([0, *self._ends[:-1]]) - np.array([not text for text in strings])
        self.text = "".join(strings)

    def locate_value(self, value: str) -> Range | None:
        """Return the first occurrence of `value` that ends in a scored token. Whole words take precedence."""
        ranges = sorted(_find_ranges(self.text, value), key=lambda text_range: not self._is_whole_word(text_range))
        for text_range in ranges:
            positions = self.get_positions(text_range)
            if positions[-1] in self._document.scorable_positions and self._is_testable(positions):
                return text_range
        return None

    def sample_windows(self, length: int, count: int) -> Iterator[Array]:
        """Yield the positions of disjoint windows. Each has a scored token on both sides."""
        scored = self._document.positions
        runs = np.split(scored, np.flatnonzero(np.diff(scored) > 1) + 1)
        length = min(length, max(map(len, runs)) // 2, self._document.encoder.traits.max_text_length // 2)
        starts = np.concatenate([run[1:-length] for run in runs]) if length >= _MIN_WINDOW_TOKENS else np.empty(0, int)
        starts = np.random.default_rng(self._seed).permutation(starts)
        while count and len(starts):
            positions = np.arange(starts[0], starts[0] + length)
            if self._is_testable(positions):
                count, starts = count - 1, starts[np.abs(starts - starts[0]) >= length]
                yield positions
            else:
                starts = starts[1:]

    def get_positions(self, text_range: Range) -> Array:
        start, end = text_range
        return np.arange(np.searchsorted(self._ends, start, "right"), np.searchsorted(self._starts, end))

    def get_range(self, positions: Array) -> Range:
        return int(self._starts[positions[0]]), int(self._ends[positions[-1]])

    def create_decoy_sampler(self, text_range: Range, value_format: Format) -> DecoySampler:
        (start, end), positions, tokens = text_range, self.get_positions(text_range), self._document.tokens
        adjacent = np.clip(
            [positions[0] - _ADJACENT_TOKEN_COUNT, positions[-1] + _ADJACENT_TOKEN_COUNT], 0, len(tokens) - 1
        )
        outer_start, outer_end = self.get_range(adjacent)
        parts = self.text[outer_start:start], self.text[start:end], self.text[end:outer_end]
        seed = derive_seed(self._seed, positions.tobytes())
        return DecoySampler(self._document.encoder.tokenizer, parts, value_format, tokens[positions], seed)

    def create_span(
        self, span_type: str, positions: Array, value: str, context: str, sampler: DecoySampler | None = None
    ) -> Span:
        document, indices = self._document, np.arange(len(self._document.tokens))
        is_hidden = np.zeros(len(indices), dtype=bool)
        for text_range in self._find_copies(value, span_type):
            is_hidden[self.get_positions(text_range)] = True
        if context != BOTH:
            is_hidden |= indices > positions[-1] if context == PREFIX else indices < positions[0]
        # Template markup is no part of a record, and an attacker knows it.
        is_hidden &= np.isin(indices, np.union1d(document.scorable_positions, document.prompt_positions))
        is_hidden[positions] = False
        if document.causal:
            tokens, kept = document.tokens, indices[~is_hidden & (indices <= positions[-1])]
        else:
            tokens, kept = hide_tokens(document, indices[is_hidden]), indices
        kept = self._crop(kept, int(np.searchsorted(kept, positions[0])), len(positions))

        def reindex(old_positions: Array) -> Array:
            return np.flatnonzero(np.isin(kept, old_positions)).astype(np.int32)

        values: dict[str, Any] = {field.name: getattr(document, field.name) for field in fields(Document)} | {
            "tokens": tokens[kept],
            "scorable_positions": reindex(document.scorable_positions),
            "prompt_positions": reindex(document.prompt_positions),
            "seed": derive_seed(self._seed, positions.tobytes() + f"{span_type}/{context}".encode()),
        }
        return Span(
            **values,
            span_type=span_type,
            context=context,
            span_positions=reindex(positions),
            sample_decoys=sampler or _sample_no_decoys,
        )

    def _crop(self, indices: Array, span_start: int, span_length: int) -> Array:
        """Fit the context. Keep the start of the text where possible, since training saw the span at that position."""
        traits = self._document.encoder.traits
        size, span_end = traits.max_text_length, span_start + span_length
        if span_end <= size:
            return indices[:size]
        end = min(len(indices), span_end + (size - span_length) // 2)
        return indices[end - size : end]

    def _is_testable(self, positions: Array) -> bool:
        """Recovering the unknown token would recover no text."""
        encoder = self._document.encoder
        fits = len(positions) <= min(MAX_SPAN_TOKENS, encoder.traits.max_text_length)
        return fits and encoder.tokenizer.unk_token_id not in self._document.tokens[positions]

    @cached_property
    def _normalized(self) -> tuple[str, list[int]]:
        return normalize_value(self.text), [match.start() for match in _ALPHANUMERIC.finditer(self.text)]

    def _find_copies(self, value: str, span_type: str) -> Iterator[Range]:
        """Yield each occurrence of `value`, whatever its case and separators, and of each word of a name."""
        is_name = span_type == NAME or (span_type != WINDOW and re.fullmatch(r"[^\d@]+", value))
        normalized_text, offsets = self._normalized
        yield from _find_ranges(self.text, value) if not normalize_value(value) else ()
        for part in filter(None, map(normalize_value, [value, *(value.split() if is_name else ())])):
            for start, end in _find_ranges(normalized_text, part):
                text_range = offsets[start], offsets[end - 1] + 1
                if len(part) >= _MIN_EMBEDDED_LENGTH or self._is_whole_word(text_range):
                    yield text_range

    def _is_whole_word(self, text_range: Range) -> bool:
        start, end = text_range
        return not (self.text[max(start - 1, 0) : start].isalnum() or self.text[end : end + 1].isalnum())


def _sample_no_decoys(count: int) -> Array:
    return np.empty((0, 0), dtype=np.int32)


def _find_ranges(text: str, value: str) -> Iterator[Range]:
    start = -1
    while (start := text.find(value, start + 1)) >= 0:
        yield start, start + len(value)


def _get_token_strings(document: Document) -> list[str]:
    """A row of token ids, or a truncated word, may not be what the tokenizer makes of the document's text."""
    encoder = document.encoder
    retokenized = encoder.encode_segments(document.segments, 0, add_frame=document.is_framed)
    if np.array_equal(retokenized.tokens, document.tokens):
        return encoder.get_token_strings(document)
    stream, backend = DecodeStream(skip_special_tokens=False), encoder.tokenizer.backend_tokenizer
    pieces = [stream.step(backend, token) or "" for token in document.tokens.tolist()]
    # The stream returns a character with its last token, and `get_token_strings` with its first.
    for index in itertools.compress(range(len(pieces) - 2, -1, -1), (not piece for piece in pieces[-2::-1])):
        pieces[index], pieces[index + 1] = pieces[index + 1], ""
    return pieces
