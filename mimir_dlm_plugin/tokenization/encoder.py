"""Encodes passages as documents with one model's tokenizer."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import xxhash

from mimir_dlm_plugin.adapter import frame
from mimir_dlm_plugin.core.document import Document, TextSegment, derive_seed
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.texts import Passage, iterate_strings, standardize_role
from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.tokenization.chat_template import SegmentedConversation, segment_conversation
from mimir_dlm_plugin.tokenization.rendering import DEFAULT_RENDERING, Rendering

# Documents share this, since an empty object for each would take more memory than a short text.
_NO_FIELDS = frozenset[str]()


@lru_cache(maxsize=4096)
def _find_positions(mask: bytes) -> Array:
    """Return the indices at which a boolean array is true. Documents with equal masks share the read-only result."""
    positions = np.flatnonzero(np.frombuffer(mask, dtype=bool)).astype(np.int32)
    positions.flags.writeable = False
    return positions


class Tokenization(NamedTuple):
    """Each array has one element per token."""

    ids: Array
    segment_indices: Array
    end_offsets: Array
    """Where each token ends in the concatenated segments, in characters."""
    is_framed: bool


class Encoder:
    def __init__(self, tokenizer: Any, traits: Traits, embeddings: int | None = None) -> None:
        self.tokenizer, self.traits, self.size = tokenizer, traits, min(embeddings or len(tokenizer), len(tokenizer))
        added_special_ids = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        # The unknown token stands for text, so it is masked and scored like any other.
        self.special_ids: set[int] = {*tokenizer.all_special_ids, *added_special_ids} - {tokenizer.unk_token_id}
        self.special_ids |= {index for index in (traits.mask_id, traits.start_id) if index is not None}
        self._is_compatible_by_encoder: dict[Encoder, bool] = {self: True}

    @cached_property
    def causal_view(self) -> Encoder:
        """The encoder of a diffusion model's causal mode, or this encoder if there is no such mode."""
        if self.traits.causal or not self.traits.has_causal_mode:
            return self
        return Encoder(self.tokenizer, self.traits.to_causal(), self.size)

    @cached_property
    def alternative_attention_view(self) -> Encoder:
        """The encoder for `traits.alternative_block_size`, or this encoder if that is None."""
        traits = self.traits.to_alternative_attention()
        return self if traits is self.traits else Encoder(self.tokenizer, traits, self.size)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self.tokenizer.get_vocab())

    @cached_property
    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(json.dumps(sorted(self.vocabulary.items())).encode())

    def has_compatible_vocabulary(self, other: Encoder) -> bool:
        """Whether both have the same objective and token ids. An additional padding token is ignored."""
        if other not in self._is_compatible_by_encoder:
            differing_ids = {index for _, index in self.vocabulary.items() ^ other.vocabulary.items()}
            shared_size = min(len(self.vocabulary), len(other.vocabulary))
            extra_special_ids = {index for index in self.special_ids | other.special_ids if index >= shared_size}
            self._is_compatible_by_encoder[other] = (
                self.traits.causal == other.traits.causal and differing_ids <= extra_special_ids
            )
        return self._is_compatible_by_encoder[other]

    def encode(
        self,
        passage: Passage,
        seed: int,
        max_length: int | None = None,
        rendering: Rendering = DEFAULT_RENDERING,
        *,
        verbatim: bool = False,
    ) -> Document:
        """`max_length` includes special tokens, as in training. `verbatim` keeps what the template would omit."""
        if passage.tokens:
            return self._encode_token_ids(passage, seed, max_length)
        uses_template = passage.is_conversation or (passage.has_prompt_columns and rendering.chat_template)
        if uses_template:
            segmented = segment_conversation(self.tokenizer, passage, rendering, verbatim=verbatim)
        else:
            segmented = SegmentedConversation(_segment_plain_text(passage), set(passage.template_arguments))
        is_rendered = uses_template or passage.text.startswith(self._rendered_text_starts)
        add_frame = rendering.add_special_tokens or not is_rendered
        document = self.encode_segments(segmented.segments, seed, max_length, add_frame=add_frame)
        return replace(
            document,
            neighbours=passage.neighbours,
            unrendered_fields=frozenset(segmented.unrendered_fields) or _NO_FIELDS,
            has_omitted_text=segmented.has_omitted_text,
        )

    @cached_property
    def _rendered_text_starts(self) -> tuple[str, ...]:
        """Trainers add only the tokenizer's special tokens to a `text` column, not those that an adapter adds."""
        if frame(self.tokenizer) == (self.traits.lead, self.traits.tail):
            return ()
        return tuple(token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)

    def encode_segments(
        self, segments: Sequence[TextSegment], seed: int, max_length: int | None = None, *, add_frame: bool = True
    ) -> Document:
        all_ids, segment_indices, end_offsets, is_framed = self.tokenize(segments, add_frame=add_frame)
        ids = all_ids[: self._get_token_limit(max_length, is_framed)]
        if len(ids) < len(all_ids):
            last_index, last_offset = segment_indices[len(ids) - 1], end_offsets[len(ids) - 1]
            segments, last_segment = segments[:last_index], segments[last_index]
            segments = [
                *segments,
                last_segment._replace(
                    text=last_segment.text[: last_offset - sum(len(segment.text) for segment in segments)]
                ),
            ]
        self._check_ids(ids)
        is_content = np.array([not segment.markup and bool(segment.text.strip()) for segment in segments])
        is_scorable = is_content[segment_indices[: len(ids)]] & ~self._is_special[ids]
        is_response = np.array([segment.scored for segment in segments])[segment_indices[: len(ids)]]
        return self._create_document(segments, ids, is_scorable, is_response, seed, len(all_ids), is_framed)

    def _create_document(
        self,
        segments: Sequence[TextSegment],
        ids: Array,
        is_scorable: Array,
        is_response: Array,
        seed: int,
        untruncated_length: int,
        is_framed: bool,
    ) -> Document:
        is_prompt = is_scorable & ~is_response
        return Document(
            segments=tuple(segments),
            tokens=ids,
            scorable_positions=_find_positions((is_scorable & is_response).tobytes()),
            seed=derive_seed(seed, ids.tobytes()),
            encoder=self,
            untruncated_length=untruncated_length,
            prompt_positions=_find_positions(is_prompt.tobytes()),
            is_framed=is_framed,
        )

    @cached_property
    def _is_special(self) -> Array:
        return np.isin(np.arange(self.size), list(self.special_ids))

    def _get_token_limit(self, max_length: int | None, is_framed: bool) -> int | None:
        if max_length is None:
            return None
        limit = max_length - (len(self.traits.lead) + len(self.traits.tail) if is_framed else 0)
        if limit < 1:
            raise AuditError(
                f"--max_length {max_length} must exceed the number of special tokens that this model adds "
                f"({max_length - limit})."
            )
        return limit

    def tokenize(self, segments: Sequence[TextSegment], *, add_frame: bool = True) -> Tokenization:
        """Segments are tokenized as one string if any is markup, and otherwise one at a time."""
        texts = [segment.text for segment in segments]
        chunks = ["".join(texts)] if any(segment.markup for segment in segments) else texts
        ids: list[int] = []
        ends: list[int] = []
        for chunk, offset in zip(chunks, itertools.accumulate(map(len, chunks), initial=0), strict=False):
            chunk_ids, chunk_ends = self._tokenize_text(chunk)
            ids += chunk_ids
            ends += [offset + end for end in chunk_ends]
        content, is_framed = self._find_content(ids, add_frame)
        end_offsets = np.array(ends[content], dtype=np.int64)
        segment_indices = np.searchsorted(np.cumsum(list(map(len, texts))), end_offsets)
        return Tokenization(np.array(ids[content], dtype=np.int32), segment_indices, end_offsets, is_framed)

    def get_token_strings(self, document: Document) -> list[str]:
        """Return each token's substring, which may be empty if it shares a character with the previous token."""
        text = "".join(segment.text for segment in document.segments)
        ends = self.tokenize(document.segments, add_frame=document.is_framed).end_offsets.tolist()
        return [text[start:end] for start, end in zip([0, *ends], [*ends[:-1], len(text)], strict=False)]

    def decode_with_substitutions(self, document: Document, tokens: Any) -> str:
        """Return the text of `document`, decoding only the positions where `tokens` differs from its tokens."""
        parts = self.get_token_strings(document)
        for index in np.flatnonzero(tokens != document.tokens):
            leading_space = parts[index][: len(parts[index]) - len(parts[index].lstrip())]
            parts[index] = leading_space + self.tokenizer.decode(tokens[index]).strip().removeprefix("##")
        return "".join(parts)

    def _call_tokenizer(self, text: str, *, parse_special_tokens: bool) -> tuple[list[int], list[tuple[int, int]]]:
        encoded = self.tokenizer(
            text,
            add_special_tokens=False,
            split_special_tokens=not parse_special_tokens,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        return encoded["input_ids"], encoded["offset_mapping"]

    def _tokenize_text(self, text: str) -> tuple[list[int], list[int]]:
        """Return ids and end offsets. Special tokens are parsed as trainers parse them, except for the mask."""
        ids, offsets = self._call_tokenizer(text, parse_special_tokens=True)
        if self.traits.mask_id not in ids:
            return ids, [end for _, end in offsets]
        tokens = [
            (plain_id, end)
            for token_id, (start, end) in zip(ids, offsets, strict=True)
            for plain_id in (
                self._tokenize_as_plain_text(text[start:end]) if token_id == self.traits.mask_id else [token_id]
            )
        ]
        return [token_id for token_id, _ in tokens], [end for _, end in tokens]

    def _tokenize_as_plain_text(self, token_text: str) -> list[int]:
        """Split after the first character if the vocabulary also has the token as an ordinary word."""
        ids = self._call_tokenizer(token_text, parse_special_tokens=False)[0]
        if self.traits.mask_id not in ids:
            return ids
        split_index = len(token_text) - len(token_text.lstrip()) + 1
        halves = token_text[:split_index], token_text[split_index:]
        return [token_id for half in halves for token_id in self._call_tokenizer(half, parse_special_tokens=False)[0]]

    def _find_content(self, ids: Sequence[int], add_frame: bool) -> tuple[slice, bool]:
        """Return the part of `ids` to keep, and whether the engine must add `traits.lead` and `traits.tail`."""
        lead, tail = self.traits.lead, self.traits.tail
        has_lead, has_tail = tuple(ids[: len(lead)]) == lead, tuple(ids[len(ids) - len(tail) :]) == tail
        if not (add_frame or (has_lead and has_tail)):
            return slice(None), False
        return slice(len(lead) * has_lead, len(ids) - len(tail) * has_tail), True

    def _check_ids(self, ids: Array) -> None:
        if len(invalid_ids := ids[(ids < 0) | (ids >= self.size)]):
            raise AuditError(
                f"the token id {invalid_ids[0]} is outside the model's vocabulary of {self.size} tokens. Check "
                "--tokenizer."
            )

    def _encode_token_ids(self, passage: Passage, seed: int, max_length: int | None) -> Document:
        self._check_ids(np.array(passage.tokens))
        content, is_framed = self._find_content(passage.tokens, add_frame=not passage.response_mask)
        all_ids = passage.tokens[content]
        ids = np.array(all_ids[: self._get_token_limit(max_length, is_framed)], dtype=np.int32)
        is_response = np.array(passage.response_mask[content] or [True] * len(ids), dtype=bool)[: len(ids)]
        # A causal model predicts the separators of packed texts too, and MIMIR scores them.
        is_scorable = ~self._is_special[ids] | self.traits.causal
        index_ranges = np.split(np.arange(len(ids)), np.flatnonzero(np.diff(is_response)) + 1)
        segments = [
            TextSegment(self.tokenizer.decode(ids[indices]), bool(is_response[indices].all()))
            for indices in index_ranges
        ]
        return self._create_document(segments, ids, is_scorable, is_response, seed, len(all_ids), is_framed)


def _segment_plain_text(passage: Passage) -> list[TextSegment]:
    """Segment a passage that is not rendered with a chat template."""
    # An empty markup segment makes `tokenize` treat the segments as one string.
    empty_markup = [TextSegment("", scored=False, markup=True)]
    if passage.formatted_text:
        start = passage.formatted_text.rfind(passage.text.strip())
        return [
            *empty_markup,
            TextSegment(passage.formatted_text[:start], scored=False),
            TextSegment(passage.formatted_text[start:]),
        ]
    history = [
        TextSegment(
            "".join(iterate_strings(message["content"])) + "\n", standardize_role(message)["role"] == "assistant"
        )
        for message in passage.messages
    ]
    prompt = [TextSegment(passage.prompt, scored=False)] if passage.prompt else []
    return [*(empty_markup if passage.is_concatenated else []), *history, *prompt, TextSegment(passage.text)]
