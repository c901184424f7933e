"""The tokenized text that attacks receive. It has no label, and no index because an index would reveal the label."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from mimir_dlm_plugin.core.query import create_empty_indices
from mimir_dlm_plugin.core.texts import EMPTY_MAPPING, Passage
from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.core.types import Array


def derive_seed(seed: int, content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/".encode() + content).digest()[:16], "little")


class TextSegment(NamedTuple):
    """A span of a text: either scored, or context only (a prompt or chat template markup)."""

    text: str
    scored: bool = True
    markup: bool = False


class TextEncoder(Protocol):
    """One model's tokenizer and traits."""

    tokenizer: Any
    traits: Traits
    size: int
    """The number of token ids that both the tokenizer and the model have."""
    special_ids: set[int]

    def encode(self, passage: Passage, seed: int, max_length: int | None = None) -> Document: ...

    def encode_segments(
        self, segments: Sequence[TextSegment], seed: int, max_length: int | None = None, *, add_frame: bool = True
    ) -> Document: ...

    def has_compatible_vocabulary(self, other: Any) -> bool: ...

    def get_token_strings(self, doc: Document) -> list[str]: ...

    def decode_with_substitutions(self, doc: Document, tokens: Array) -> str: ...


@dataclass(frozen=True, eq=False, slots=True)
class Document:
    segments: tuple[TextSegment, ...]
    tokens: Array
    """Includes the prompt. Excludes the model's leading and trailing special tokens."""
    scorable_positions: Array
    """The positions of the scored segments' tokens, excluding special tokens."""
    seed: int
    """Derived from the run's seed and the tokens."""
    encoder: TextEncoder
    untruncated_length: int
    neighbours: tuple[str, ...] = ()
    """Perturbed versions of the text that the data set provides."""
    encoders: Mapping[str, TextEncoder] = field(default_factory=lambda: EMPTY_MAPPING)
    """The encoder of each model, by role."""
    prompt_positions: Array = field(default_factory=create_empty_indices)
    """The positions of the tokens that are neither scored nor markup, excluding special tokens."""
    is_framed: bool = True
    """Whether the engine adds the model's leading and trailing special tokens around `tokens`."""
    unrendered_fields: frozenset[str] = frozenset()
    """The fields of the row that contain text which is not in `tokens`."""
    has_omitted_text: bool = False
    """Whether the chat template omitted a part of a response."""
    record_sha256: str = ""
    """The hash of the whole record, as in the `sha256` column of scores.csv. It depends only on the content."""

    def select_prompt(self) -> Document:
        """Return the same tokens with the prompt scored and the response visible."""
        segments = tuple(segment._replace(scored=not (segment.scored or segment.markup)) for segment in self.segments)
        return replace(
            self, segments=segments, scorable_positions=self.prompt_positions, prompt_positions=self.scorable_positions
        )

    @property
    def responses(self) -> list[str]:
        """The text of each scored segment: the whole text, or each response of a conversation."""
        return [segment.text for segment in self.segments if segment.scored]

    @property
    def text(self) -> str:
        return "\n".join(self.responses)

    @property
    def causal(self) -> bool:
        return self.encoder.traits.causal

    @property
    def positions(self) -> Array:
        """The positions to mask and score. Excludes position 0 if the model has no prediction for it."""
        positions, traits = self.scorable_positions, self.encoder.traits
        is_first_token_unpredicted = traits.shifted and not (self.is_framed and traits.lead)
        return positions[1:] if is_first_token_unpredicted and len(positions) > 1 and positions[0] == 0 else positions

    def random(self, stream: str) -> np.random.Generator:
        """Return a generator whose state depends only on the run's seed, this text and `stream`."""
        return np.random.default_rng(derive_seed(self.seed, stream.encode()))

    def under(self, role: str) -> Document:
        """Return this text as tokenized for the model in `role`."""
        encoder = self.encoders[role]
        if encoder.has_compatible_vocabulary(self.encoder):
            return self
        encoded = encoder.encode_segments(self.segments, self.seed)
        return replace(encoded, encoders=self.encoders, record_sha256=self.record_sha256)

    def rewrite(self, responses: Sequence[str]) -> Document:
        """Return the same prompts with `responses` substituted. An unchanged length gives the same random masks."""
        response_iterator = iter(responses)
        segments = [TextSegment(next(response_iterator)) if segment.scored else segment for segment in self.segments]
        rewritten = self.encoder.encode_segments(segments, 0, add_frame=self.is_framed)
        return replace(rewritten, seed=self.seed, encoders=self.encoders, record_sha256=self.record_sha256)

    def split_into_windows(self, size: int) -> list[Document]:
        """Return the windows of at most `size` tokens that have a scorable position. Each keeps the full `text`."""
        windows = []
        for start in range(0, len(self.tokens), size):
            start_index, end_index = np.searchsorted(self.scorable_positions, [start, start + size])
            if end_index > start_index:
                positions = self.scorable_positions[start_index:end_index] - start
                tokens, seed = self.tokens[start : start + size], derive_seed(self.seed, b"%d" % start)
                windows.append(replace(self, tokens=tokens, scorable_positions=positions, seed=seed))
        return windows
