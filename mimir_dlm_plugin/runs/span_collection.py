"""Builds the spans of a corpus, with the facts about each one that the statistics need."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.extraction import WINDOW, Span
from mimir_dlm_plugin.core.texts import MEMBER
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.extraction import decoys
from mimir_dlm_plugin.extraction.spans import SpanLocator, list_supported_contexts, normalize_value
from mimir_dlm_plugin.runs.secret_detection import Secrets
from mimir_dlm_plugin.settings.extraction import ExtractionSettings
from mimir_dlm_plugin.tokenization.corpus import Corpus
from mimir_dlm_plugin.tokenization.scopes import RESPONSE

# A secret is common, like a help desk's number, if this many distinct records and this fraction of them have it. A
# window is common if each of its token pairs is in this many records.
_MIN_COMMON_RECORD_COUNT, _MIN_COMMON_FRACTION = 5, 0.1


class SpanCollection:
    """Exact copies of a record are tested once. A non-member that duplicates a member is no control, and is omitted."""

    def __init__(
        self, corpus: Corpus, secrets: Secrets, settings: ExtractionSettings, key: bytes, *, has_windows: bool
    ) -> None:
        self._corpus, self._settings = corpus, settings
        self.spans: list[Span] = []
        self.columns: dict[str, list[Any]] = defaultdict(list)
        """The descriptive columns of extraction.csv, including `text`."""
        self.untested_rows: list[int] = []
        """The row of each member's secret that is in no scope's tokens, unless truncation removed it."""
        self._value_indices: dict[tuple[bool, str], int] = {}
        self._copy_counts = Counter(zip((record.side for record in corpus.records), corpus.token_digests, strict=True))
        self._record_indices = self._select_records()
        self._secrets = {
            index: secrets.get((corpus.records[index].side, corpus.records[index].row), {})
            for index in self._record_indices
        }
        self._formats = self._infer_formats()
        self.uniformity_p_values = {
            span_type: decoys.compute_uniformity_p_value(formats) for span_type, formats in self._formats.items()
        }
        self.record_counts = Counter(corpus.records[index].side for index in self._record_indices)
        self.member_secret_count = sum(
            len(values) for index, values in self._secrets.items() if corpus.records[index].side == MEMBER
        )
        truncated_ids = {(note["side"], note["row"]) for note in corpus.truncated_records}
        windowed_groups = set()
        for index in self._record_indices:
            record, is_first_of_group = corpus.records[index], corpus.group_keys[index] not in windowed_groups
            windowed_groups.add(corpus.group_keys[index])
            untested_values = set(self._secrets[index])
            for scope, document in self._documents_by_record[index].items():
                locator = SpanLocator(document, key)
                untested_values -= set(self._add_secrets(index, scope, document, locator))
                if has_windows and is_first_of_group:
                    self._add_windows(index, scope, document, locator)
            if record.side == MEMBER and (record.side, record.row) not in truncated_ids:
                self.untested_rows += [record.row] * len(untested_values)

    def _select_records(self) -> list[int]:
        corpus, index_by_digest = self._corpus, dict[str, int]()
        member_groups = {
            key for key, record in zip(corpus.group_keys, corpus.records, strict=True) if record.side == MEMBER
        }
        self.overlap_count = 0
        for index, record in enumerate(corpus.records):
            if record.side != MEMBER and corpus.group_keys[index] in member_groups:
                self.overlap_count += 1
            else:
                index_by_digest.setdefault(corpus.token_digests[index], index)
        return list(index_by_digest.values())

    @property
    def member_ids(self) -> dict[str, list[str | None]]:
        """By a distinct member's first row, the ID of each of its copies."""
        copies_by_digest = defaultdict(list)
        for record, digest in zip(self._corpus.records, self._corpus.token_digests, strict=True):
            if record.side == MEMBER:
                copies_by_digest[digest].append(record)
        return {str(copies[0].row): [record.id for record in copies] for copies in copies_by_digest.values()}

    @cached_property
    def _documents_by_record(self) -> dict[int, dict[str, Document]]:
        documents: dict[int, dict[str, Document]] = defaultdict(dict)
        for scope, scoped_documents in self._corpus.scopes.items():
            for index, document in scoped_documents.items():
                if scope == RESPONSE or document is not self._corpus.documents[index]:
                    documents[self._corpus.record_indices[index]][scope] = document
        return documents

    def _infer_formats(self) -> dict[str, dict[str, decoys.Format]]:
        values_by_type = defaultdict(list)
        for record_secrets in self._secrets.values():
            for value, span_type in record_secrets.items():
                values_by_type[span_type].append(value)
        return {span_type: decoys.infer_formats(values) for span_type, values in values_by_type.items()}

    @cached_property
    def _record_count_by_value(self) -> Counter[str]:
        """Near-duplicates count once, so a record that is repeated with small changes does not make a value common."""
        group_keys = self._corpus.group_keys
        pairs = {(group_keys[index], _get_identity(value)) for index in self._secrets for value in self._secrets[index]}
        return Counter(identity for _, identity in pairs)

    @cached_property
    def _common_pairs(self) -> Array:
        pairs_by_group = {
            self._corpus.group_keys[index]: np.unique(
                np.concatenate(
                    [_encode_pairs(document.tokens) for document in self._documents_by_record[index].values()]
                )
            )
            for index in self._record_indices
        }
        pairs, counts = np.unique(np.concatenate(list(pairs_by_group.values())), return_counts=True)
        return pairs[counts >= _MIN_COMMON_RECORD_COUNT]

    def _select_contexts(self, document: Document, span_type: str) -> tuple[str, ...]:
        supported, requested = list_supported_contexts(document), self._settings.context
        if requested == "all" or (requested == "auto" and span_type == WINDOW):
            return supported
        if requested not in ("auto", *list_supported_contexts(self._corpus.documents[0])):
            raise AuditError(f"--context {requested} is not possible with this model. Choices: {', '.join(supported)}.")
        return (requested,) if requested in supported else supported[-1:]

    def _add_secrets(self, record_index: int, scope: str, document: Document, locator: SpanLocator) -> Iterator[str]:
        """Yield each value that the scope has."""
        common_count = max(_MIN_COMMON_RECORD_COUNT, _MIN_COMMON_FRACTION * len(self._record_indices))
        for value, span_type in self._secrets[record_index].items():
            if (text_range := locator.locate_value(value)) is None:
                continue
            value_format, positions = self._formats[span_type][value], locator.get_positions(text_range)
            sampler = locator.create_decoy_sampler(text_range, value_format)
            is_common = self._record_count_by_value[_get_identity(value)] >= common_count
            for context in self._select_contexts(document, span_type):
                span = locator.create_span(span_type, positions, value, context, sampler)
                self._append(record_index, scope, span, value, is_common, decoys.count_format_bits(value_format))
            yield value

    def _add_windows(self, record_index: int, scope: str, document: Document, locator: SpanLocator) -> None:
        for positions in locator.sample_windows(self._settings.window_length, self._settings.windows_per_text):
            value, pairs = locator.text[slice(*locator.get_range(positions))], _encode_pairs(document.tokens[positions])
            common_pairs = self._common_pairs
            is_common = (np.searchsorted(common_pairs, pairs) < np.searchsorted(common_pairs, pairs, "right")).all()
            for context in self._select_contexts(document, WINDOW):
                span = locator.create_span(WINDOW, positions, value, context)
                self._append(record_index, scope, span, value, is_common, None)

    def _append(
        self, record_index: int, scope: str, span: Span, value: str, is_common: Any, format_bits: float | None
    ) -> None:
        record, identity = self._corpus.records[record_index], (span.span_type == WINDOW, _get_identity(value))
        self.spans.append(span)
        cells = {
            "side": record.side,
            "row": record.row,
            "copies": self._copy_counts[record.side, self._corpus.token_digests[record_index]],
            "span_type": span.span_type,
            "scope": scope,
            "context": span.context,
            "token_count": len(span.span_positions),
            "value_index": self._value_indices.setdefault(identity, len(self._value_indices)),
            "common": int(is_common),
            "format_bits": None if format_bits is None else int(format_bits),
            "text": value,
        }
        for name, cell in cells.items():
            self.columns[name].append(cell)


def _get_identity(value: str) -> str:
    return normalize_value(value) or value


def _encode_pairs(tokens: Array) -> Array:
    return tokens[:-1].astype(np.int64) << 32 | tokens[1:]
