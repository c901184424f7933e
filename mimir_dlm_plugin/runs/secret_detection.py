"""Finds each record's secrets in its text, before any weights load."""

import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from mimir_dlm_plugin.core.errors import AuditError, format_choices, is_printable_name
from mimir_dlm_plugin.core.extraction import WINDOW
from mimir_dlm_plugin.core.texts import NONMEMBER, Passage, Record
from mimir_dlm_plugin.data.columns import format_cell, get_cell
from mimir_dlm_plugin.data.passage_text import collect_strings
from mimir_dlm_plugin.data.sources import LABELLED, Source, iterate_rows
from mimir_dlm_plugin.extraction.detectors import (
    NAME,
    PATTERN_TYPES,
    Detector,
    create_name_detector,
    create_pattern_detector,
    detect_built_in_types,
)
from mimir_dlm_plugin.settings import ColumnSettings
from mimir_dlm_plugin.settings.extraction import ExtractionSettings
from mimir_dlm_plugin.utils.devices import choose_device
from mimir_dlm_plugin.utils.json_values import decode_json_cell

log = logging.getLogger("mimir_dlm")
_DETECTORS = (*PATTERN_TYPES, NAME, WINDOW)

type RecordId = tuple[str, int]
"""A record's side and row."""
type Secrets = dict[RecordId, dict[str, str]]
"""For each record, the type of each of its values."""


@dataclass(frozen=True)
class SpanSelection:
    """The values of --detector, --pattern and --secret_column."""

    detectors: Sequence[str] = ()
    patterns: Sequence[str] = ()
    secret_columns: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in self.detectors:
            if name not in _DETECTORS:
                raise AuditError(f"There is no --detector {name!r}. {format_choices(name, _DETECTORS)}")
        if not (self.detectors or self.patterns or self.secret_columns):
            object.__setattr__(self, "detectors", (*PATTERN_TYPES, WINDOW))


def detect_secrets(
    selection: SpanSelection,
    records: Sequence[Record],
    sources: Mapping[str, Source],
    columns: ColumnSettings,
    settings: ExtractionSettings,
    decode_tokens: Callable[[Sequence[int]], str],
) -> Secrets:
    """A value that several sources find has the type of the first: a column, then a pattern, then a detector."""

    def get_strings(passage: Passage) -> list[str]:
        if passage.tokens:
            return [decode_tokens(passage.tokens)]
        # An argument of a tool call may be a number, which the chat template prints.
        messages = tuple(json.loads(json.dumps(passage.messages), parse_int=str))
        prompts, responses = collect_strings(replace(passage, messages=messages))
        return [*prompts, *responses, passage.formatted_text]

    pattern_detectors = [
        create_pattern_detector(pattern, _get_pattern_label(index, selection))
        for index, pattern in enumerate(selection.patterns)
    ]
    strings = [get_strings(record.passages[0]) for record in records]
    secrets: list[dict[str, str]] = [{} for _ in records]

    def add_values(span_type: str, values_by_record: Sequence[Sequence[str]]) -> None:
        for record_secrets, values in zip(secrets, values_by_record, strict=True):
            for value in filter(None, map(str.strip, values)):
                record_secrets.setdefault(value, span_type)

    for name in selection.secret_columns:
        span_type = name if is_printable_name(name) and name != WINDOW else "column"
        add_values(span_type, _read_secret_column(name, records, strings, sources, columns))
    for index, detector in enumerate(pattern_detectors):
        values_by_record = _run_detector(detector, strings)
        pairs = zip(records, values_by_record, strict=True)
        if not any("".join(values).strip() for record, values in pairs if record.side != NONMEMBER):
            raise AuditError(f"{_get_pattern_label(index, selection)} matches no text of the members.")
        add_values(f"pattern{index + 1 if index else ''}", values_by_record)
    if set(selection.detectors) & set(PATTERN_TYPES):
        for record_secrets, record_strings in zip(secrets, strings, strict=True):
            for span_type, value in detect_built_in_types("\n".join(record_strings)):
                if span_type in selection.detectors:
                    record_secrets.setdefault(value, span_type)
    if NAME in selection.detectors:
        log.info("Finding names with %s.", settings.ner_model)
        detector = create_name_detector(settings.ner_model, choose_device(settings.device), settings.cache_dir)
        add_values(NAME, _run_detector(detector, strings))
    secrets_by_id = {(record.side, record.row): values for record, values in zip(records, secrets, strict=True)}
    has_member_secret = any(values for (side, _), values in secrets_by_id.items() if side != NONMEMBER)
    if not has_member_secret and WINDOW not in selection.detectors:
        raise AuditError(f"--detector {', '.join(selection.detectors)} finds nothing in the members.")
    return secrets_by_id


def _get_pattern_label(index: int, selection: SpanSelection) -> str:
    return "--pattern" if len(selection.patterns) == 1 else f"--pattern number {index + 1}"


def _run_detector(detector: Detector, strings_by_record: Sequence[Sequence[str]]) -> list[list[str]]:
    distinct_strings = list(dict.fromkeys(text for strings in strings_by_record for text in strings))
    values_by_string = dict(zip(distinct_strings, detector(distinct_strings), strict=True))
    return [[value for text in strings for value in values_by_string[text]] for strings in strings_by_record]


def _read_secret_column(
    name: str,
    records: Sequence[Record],
    strings_by_record: Sequence[Sequence[str]],
    sources: Mapping[str, Source],
    columns: ColumnSettings,
) -> list[list[str]]:
    """Return each record's values as its text spells them, which may differ in case and spacing."""
    rows_by_side = {side: list(iterate_rows(source, columns, side)) for side, source in sources.items()}
    values_by_record: list[list[str]] = []
    missing_locations, member_value_count = [], 0
    for record, strings in zip(records, strings_by_record, strict=True):
        row, text = rows_by_side.get(LABELLED, rows_by_side.get(record.side, []))[record.row - 1], "\n".join(strings)
        cell = decode_json_cell(get_cell(row, name, "--secret_column"), row.location)
        values_by_record.append([])
        for value in filter(None, map(format_cell, cell if isinstance(cell, list) else [cell])):
            match = None if value in text else re.search(r"\s+".join(map(re.escape, value.split())), text, re.I)
            if match or value in text:
                values_by_record[-1].append(match[0] if match else value)
                member_value_count += record.side != NONMEMBER
            elif record.side != NONMEMBER:
                missing_locations.append(row.location)
    if not member_value_count and not missing_locations:
        raise AuditError(f"--secret_column {name} is empty in every row of the members.")
    if missing_locations:
        raise AuditError(
            f"--secret_column {name}: {len(missing_locations)} of {len(missing_locations) + member_value_count} values "
            f"are not in the text of their row (the first: {missing_locations[0]}). Write each value as the text has "
            "it, and leave the cell empty where the text has none."
        )
    return values_by_record
