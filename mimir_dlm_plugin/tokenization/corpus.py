"""A run's records in the target's tokens, with a note for each truncated or excluded record."""

import copy
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from mimir_dlm_plugin.core.document import Document, derive_seed
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.records import RecordNote
from mimir_dlm_plugin.core.texts import Passage, Record, compute_digest
from mimir_dlm_plugin.core.token_scores import WHOLE_TEXT, WINDOW_NAMES, count_window_tokens
from mimir_dlm_plugin.tokenization.duplicates import find_duplicate_groups
from mimir_dlm_plugin.tokenization.encoder import Encoder
from mimir_dlm_plugin.tokenization.plan import TokenizationPlan
from mimir_dlm_plugin.tokenization.rendering import Rendering
from mimir_dlm_plugin.tokenization.scopes import (
    PROMPT,
    RESPONSE,
    VERBATIM,
    get_alternative_scope,
    get_attention_scope,
    get_causal_scope,
)
from mimir_dlm_plugin.utils.hashing import compute_pool_hash

log = logging.getLogger("mimir_dlm")
_MAX_LOGGED_EXCLUSIONS = 10


class Corpus:
    def __init__(self, records: Sequence[Record], encoder: Encoder, plan: TokenizationPlan, seed: int) -> None:
        self.encoder, self.plan, self.seed = encoder, plan, seed
        self.records: list[Record] = []
        """The records that have a token to score."""
        self.documents: list[Document] = []
        """One for each passage that has a token to score in some scope."""
        self.record_indices: list[int] = []
        """For each document, its index in `records`."""
        self.scopes: dict[str, dict[int, Document]] = {RESPONSE: {}}
        """For each scope, the documents that have a token in it, by their index in `documents`."""
        self._passages: list[Passage] = []
        self.truncated_records: list[RecordNote] = []
        self.excluded_records: list[RecordNote] = []
        documents_by_record = [[self._encode(record, passage) for passage in record.passages] for record in records]
        self._has_omitted_text = plan.includes_omitted_text and any(
            document.has_omitted_text for documents in documents_by_record for document in documents
        )
        for record, documents in zip(records, documents_by_record, strict=True):
            self._add_record(record, documents)
        scored_sides = {self.records[self.record_indices[index]].side for index in self.scopes[RESPONSE]}
        for record, documents in zip(records, documents_by_record, strict=True):
            if record.side not in scored_sides:
                reason = _get_exclusion_reason(record, documents)
                raise AuditError(
                    f"None of the {record.side} texts can be scored (the first: {reason}). Check the file."
                )

    def log_exclusions(self) -> None:
        for exclusion in self.excluded_records[:_MAX_LOGGED_EXCLUSIONS]:
            log.warning("Excluded %s row %d: %s.", exclusion["side"], exclusion["row"], exclusion["reason"])
        if len(self.excluded_records) > _MAX_LOGGED_EXCLUSIONS:
            log.warning(
                "Excluded %d more records; run.json lists all of them.",
                len(self.excluded_records) - _MAX_LOGGED_EXCLUSIONS,
            )
        if self.truncated_records:
            log.info(
                "%d of %d texts were truncated to %d tokens.",
                len(self.truncated_records),
                len(self.records),
                self.plan.max_length,
            )

    def reseed(self, seed: int) -> Corpus:
        """Return the corpus that `seed` would have given, without tokenizing again."""

        def reseed_document(document: Document) -> Document:
            return replace(document, seed=derive_seed(seed, document.tokens.tobytes()))

        reseeded = copy.copy(self)
        reseeded.seed, reseeded.documents = seed, list(map(reseed_document, self.documents))
        reseeded.scopes = {
            scope: {index: reseed_document(document) for index, document in documents.items()}
            for scope, documents in self.scopes.items()
        }
        for cached_name in ("_documents_by_record", "token_digests", "group_keys"):
            vars(reseeded).pop(cached_name, None)
        return reseeded

    def truncate(self, scope: str, max_length: int) -> Corpus:
        """Return a copy that has only `scope`, truncated to `max_length`. All indices are preserved."""
        truncated = copy.copy(self)
        truncated.plan, truncated.scopes = replace(self.plan, max_length=max_length), {scope: {}}
        for index in self.scopes[scope]:
            record, passage = self.records[self.record_indices[index]], self._passages[index]
            document_by_scope = truncated._split_into_scopes(record, passage, truncated._encode(record, passage))
            if scope in document_by_scope:
                truncated.scopes[scope][index] = document_by_scope[scope]
        return truncated

    def _encode(
        self, record: Record, passage: Passage, rendering: Rendering | None = None, *, verbatim: bool = False
    ) -> Document:
        try:
            document = self.encoder.encode(
                passage, self.seed, self.plan.max_length, rendering or self.plan.rendering, verbatim=verbatim
            )
        except AuditError as error:
            raise type(error)(f"Cannot read {record}: {error}") from None
        return replace(document, record_sha256=record.sha256)

    def _split_into_scopes(self, record: Record, passage: Passage, document: Document) -> dict[str, Document]:
        plan, document_by_scope = self.plan, {RESPONSE: document}
        has_prompt_scope = plan.includes_labelled_prompts if passage.has_labels else plan.includes_prompts
        if has_prompt_scope and len(document.prompt_positions):
            document_by_scope[PROMPT] = document.select_prompt()
        if plan.includes_alternative and passage.has_prompt_columns:
            chat_template = not plan.rendering.chat_template
            alternative = self._encode(record, passage, replace(plan.rendering, chat_template=chat_template))
            document_by_scope[get_alternative_scope(RESPONSE, chat_template=chat_template)] = alternative
            if has_prompt_scope:
                document_by_scope[get_alternative_scope(PROMPT, chat_template=chat_template)] = (
                    alternative.select_prompt()
                )
        if self._has_omitted_text and (passage.is_conversation or passage.has_prompt_columns):
            document_by_scope[VERBATIM] = (
                self._encode(record, passage, verbatim=True) if document.has_omitted_text else document
            )
        primary_documents = dict(document_by_scope)
        if (encoder := self.encoder.alternative_attention_view) is not self.encoder:
            document_by_scope |= {
                get_attention_scope(scope, encoder.traits.block_size): replace(scoped_document, encoder=encoder)
                for scope, scoped_document in primary_documents.items()
            }
        if (causal_encoder := self.encoder.causal_view) is not self.encoder:
            document_by_scope |= {
                get_causal_scope(scope): replace(scoped_document, encoder=causal_encoder)
                for scope, scoped_document in primary_documents.items()
            }
        return {
            scope: scoped_document
            for scope, scoped_document in document_by_scope.items()
            if len(scoped_document.positions)
        }

    def _add_record(self, record: Record, documents: list[Document]) -> None:
        empty_count = 0
        for passage, document in zip(record.passages, documents, strict=True):
            document_by_scope = self._split_into_scopes(record, passage, document)
            for scope, scoped_document in document_by_scope.items():
                self.scopes.setdefault(scope, {})[len(self.documents)] = scoped_document
            if document_by_scope:
                self.documents.append(document)
                self._passages.append(passage)
                self.record_indices.append(len(self.records))
            empty_count += not document_by_scope
        if empty_count == len(documents):
            self.excluded_records.append(record.create_note(_get_exclusion_reason(record, documents)))
            return
        if empty_count:
            self.excluded_records.append(record.create_note(f"{empty_count} of its passages, which are empty"))
        token_count = sum(document.untruncated_length for document in documents)
        kept_count = sum(len(document.tokens) for document in documents)
        if kept_count < token_count:
            self.truncated_records.append(
                {**record.create_note("longer than --max_length"), "tokens": token_count, "kept": kept_count}
            )
        self.records.append(record)

    @cached_property
    def _documents_by_record(self) -> list[list[Document]]:
        documents: list[list[Document]] = [[] for _ in self.records]
        verbatim = self.scopes.get(VERBATIM, {})
        for index, record_index in enumerate(self.record_indices):
            documents[record_index].append(verbatim.get(index, self.documents[index]))
        return documents

    @cached_property
    def token_digests(self) -> list[str]:
        """For each record, a hash of its tokens."""
        return [
            compute_digest(f"{document.seed:x}" for document in documents) for documents in self._documents_by_record
        ]

    @cached_property
    def duplicate_groups(self) -> list[list[int]]:
        """Each group of copies and near-duplicates, as indices into `records`."""

        def join_text(documents: list[Document], *, scored: bool) -> str:
            segments = (segment for document in documents for segment in document.segments if not segment.markup)
            return "\n".join(segment.text for segment in segments if segment.scored == scored)

        prompts, responses = (
            [join_text(documents, scored=scored) for documents in self._documents_by_record] for scored in (False, True)
        )
        return find_duplicate_groups(self.token_digests, prompts, responses)

    @cached_property
    def group_keys(self) -> list[str]:
        """For each record, a key that its near-duplicates share and that does not depend on the records' order."""
        keys = list(self.token_digests)
        for group in self.duplicate_groups:
            group_key = min(self.token_digests[index] for index in group)
            for index in group:
                keys[index] = group_key
        return keys

    def count_tokens(self, scope: str) -> dict[str, list[int]]:
        """Return each record's number of scored tokens, in the whole text and in each window where that differs."""
        counts = np.zeros((len(self.records), 1 + len(WINDOW_NAMES)), dtype=np.int32)
        for index, document in self.scopes[scope].items():
            record_counts = counts[self.record_indices[index]]
            np.maximum(record_counts, [len(document.positions), *count_window_tokens(document)], out=record_counts)
        return {
            name: column.tolist()
            for name, column in zip((WHOLE_TEXT, *WINDOW_NAMES), counts.T, strict=True)
            if name == WHOLE_TEXT or (column.any() and (column != counts[:, 0]).any())
        }

    def count_minority_class(self, scope: str = RESPONSE) -> int:
        """Return the number of distinct records that the smaller side has in `scope`."""
        record_indices = {self.record_indices[index] for index in self.scopes[scope]}
        distinct_records = {(self.records[index].side, self.group_keys[index]) for index in record_indices}
        counts = Counter(side for side, _ in distinct_records)
        return min(counts[side] for side in {record.side for record in self.records})

    def compute_pool_hashes(self) -> dict[int, set[str]]:
        """For each record, hashes of its complete and truncated texts, for detecting overlap with a shadow pool."""
        hashes: dict[int, set[str]] = defaultdict(set)
        for index, (record, documents) in enumerate(zip(self.records, self._documents_by_record, strict=True)):
            hashes[index] |= {
                compute_pool_hash(passage.prompt + passage.text) for passage in record.passages if passage.text.strip()
            }
            hashes[index] |= {
                compute_pool_hash("".join(segment.text for segment in document.segments)) for document in documents
            }
        return hashes


def _get_exclusion_reason(record: Record, documents: list[Document]) -> str:
    if any(len(document.tokens) < document.untruncated_length for document in documents):
        return "--max_length cuts it before its first scored token"
    if any(passage.has_labels for passage in record.passages):
        return "its labels are all -100"
    return (
        "it has no assistant message" if any(passage.is_conversation for passage in record.passages) else "it is empty"
    )
