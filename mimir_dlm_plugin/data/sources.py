"""Reads a run's texts from files or from in-memory objects."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.texts import MEMBER, NONMEMBER, Passage, Record, Texts
from mimir_dlm_plugin.data.columns import read_id
from mimir_dlm_plugin.data.frames import iterate_items
from mimir_dlm_plugin.data.labels import parse_side, split_paired_row
from mimir_dlm_plugin.data.layouts import get_header_names, parse_passage
from mimir_dlm_plugin.data.rows import Row, read_rows
from mimir_dlm_plugin.settings import ColumnSettings

# The name of a file, directory or data set; a data frame; or an iterable of strings or rows.
Source = str | Path | Iterable[Any]
LABELLED = "labelled"


def iterate_rows(source: Source, columns: ColumnSettings, side: str) -> Iterator[Row]:
    if isinstance(source, str | Path):
        return read_rows(source, {*get_header_names(columns), NONMEMBER, "non-member", "non_member"}, columns.encoding)
    items = iterate_items(source, f"The {side} texts")
    return (Row(f"Item {row_number} of the {side} texts", value) for row_number, value in enumerate(items, 1))


def read_passages(source: Source, columns: ColumnSettings) -> Iterator[Passage]:
    return (parse_passage(row, columns) for row in iterate_rows(source, columns, "input"))


def _read_records(source: Source, columns: ColumnSettings, side: str) -> Iterator[Record]:
    for row_number, row in enumerate(iterate_rows(source, columns, side), 1):
        row_by_side = None if columns.text_column else split_paired_row(row)
        if row_by_side is None or side not in (LABELLED, MEMBER, NONMEMBER):
            row_by_side = {parse_side(row, columns) if side == LABELLED else side: row}
        for row_side, side_row in row_by_side.items():
            if side in (LABELLED, row_side):
                yield Record(row_side, row_number, (parse_passage(side_row, columns),), read_id(row, columns.id_column))


def read_texts(sources: Mapping[str, Source], columns: ColumnSettings) -> Texts:
    """`sources` maps each side to its source, with non-members last, or has one `LABELLED` source with both sides."""
    records: list[Record] = []
    for side, source in sources.items():
        source_records = list(_read_records(source, columns, side))
        name = source if isinstance(source, str | Path) else "The input"
        for required_side in (MEMBER, NONMEMBER) if side == LABELLED else (side,):
            if not any(record.side == required_side for record in source_records):
                raise AuditError(f"{name} has no {required_side} texts; at least 1 is required.")
        if columns.id_column and side != NONMEMBER and not any(record.id for record in source_records):
            raise AuditError(
                f"{name} has no column {columns.id_column!r}, or it is empty in every row. Check --id_column."
            )
        records += sorted(source_records, key=lambda record: record.side == NONMEMBER)
    files = {side: _make_absolute(source) for side, source in sources.items() if isinstance(source, str | Path)}
    if len(files) < len(sources):
        return Texts(records, {"kind": "memory", "columns": asdict(columns)})
    return Texts(records, {"kind": "files", "files": files, "columns": asdict(columns)})


def _make_absolute(source: str | Path) -> str:
    is_local = Path(source).expanduser().exists() or Path(str(source).partition("@")[0]).expanduser().exists()
    return str(Path(source).expanduser().absolute()) if is_local else str(source)
