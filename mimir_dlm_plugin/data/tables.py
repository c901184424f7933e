"""Reads spreadsheets and Parquet files as numbered rows. Text cells such as "NA" and "007" are not converted."""

import csv
import itertools
import logging
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

lazy import datasets
lazy import openpyxl
lazy from openpyxl.utils.escape import unescape
lazy from pyarrow.parquet import ParquetFile

from mimir_dlm_plugin.core.errors import AuditError, is_printable_name
from mimir_dlm_plugin.data.frames import decode_class_labels

log = logging.getLogger("mimir_dlm")
NumberedRows = Iterator[tuple[int, dict[str, Any]]]
MAX_ROW_CHARACTERS = 2**24
"""The limit for a line or cell, which contains an escaped text and the row's other columns."""
_MAX_DECOMPRESSED_BYTES = 2**31
MAX_HEADER_SEARCH_ROWS = 20
# The first entry never splits a line, so a single-column file keeps any delimiters in its texts.
_DELIMITERS = ("\x1f", ",", ";", "\t", "|")


def _is_header(cells: Sequence[Any], header_names: Collection[str]) -> bool:
    return any(isinstance(cell, str) and cell.strip().casefold() in header_names for cell in cells)


def _count_nonempty_cells(cells: Sequence[Any]) -> int:
    return sum(cell is not None and str(cell).strip() != "" for cell in cells)


def _infer_header_names(rows: Sequence[Sequence[Any]], path: Path) -> set[str]:
    """Return the cells of the first row if they are all identifiers and the next rows contain prose."""
    stripped_rows = ([str(cell).strip() for cell in row if _count_nonempty_cells([cell])] for row in rows)
    first_row, *other_rows = [cells for cells in stripped_rows if cells] or [[]]
    has_prose = bool(other_rows) and all(any(" " in cell for cell in cells) for cells in other_rows[:3])
    if not (has_prose and all(map(is_printable_name, first_row))):
        return set()
    log.warning("%s has no standard column name, so its first row is taken as the header.", path)
    return {name.casefold() for name in first_row}


def _check_decompressed_size(byte_count: int, description: str) -> None:
    if byte_count > _MAX_DECOMPRESSED_BYTES:
        raise AuditError(f"{description} expands to {byte_count:,} bytes; the limit is {_MAX_DECOMPRESSED_BYTES:,}.")


def _create_missing_header_error(path: Path, header_names: Collection[str]) -> AuditError:
    return AuditError(
        f"{path} has no header that names a text column ({', '.join(sorted(header_names))}). "
        "Add a header row, or name the column with --text_column."
    )


def read_delimited(file: Iterator[str], header_names: Collection[str], path: Path) -> NumberedRows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    leading_lines = list(itertools.islice(file, MAX_HEADER_SEARCH_ROWS))
    cells_by_delimiter = {
        delimiter: [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in leading_lines]
        for delimiter in _DELIMITERS
    }
    if not any(_is_header(cells, header_names) for rows in cells_by_delimiter.values() for cells in rows):
        header_names = (
            _infer_header_names(max(cells_by_delimiter.values(), key=lambda rows: sum(map(len, rows[:1]))), path)
            or header_names
        )
    for header_index, line in enumerate(leading_lines):
        header_by_delimiter = {delimiter: rows[header_index] for delimiter, rows in cells_by_delimiter.items()}
        if delimiters := [
            delimiter for delimiter, cells in header_by_delimiter.items() if _is_header(cells, header_names)
        ]:
            delimiter = max(delimiters, key=lambda delimiter: len(header_by_delimiter[delimiter]))
            title_rows = csv.reader(leading_lines[:header_index], delimiter=delimiter)
            lines = itertools.chain(leading_lines[header_index + 1 :], file)
            # "id, text" means that every row has a space after the delimiter; " text " is only a padded name.
            has_space_after_delimiter = len(header_by_delimiter[delimiter]) > 1 and line.rstrip(
                "\n"
            ) == f"{delimiter} ".join(map(str.strip, line.split(delimiter)))
            reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=has_space_after_delimiter)
            return _iterate_records(
                header_by_delimiter[delimiter],
                list(title_rows),
                _iterate_csv_rows(reader, header_index + 1, path),
                path,
            )
    if not "".join(leading_lines).strip():
        return iter(())
    raise _create_missing_header_error(path, header_names)


def _iterate_csv_rows(reader: Any, offset: int, path: Path) -> Iterator[tuple[int, Sequence[Any]]]:
    line_number = offset + 1
    try:
        for cells in reader:
            yield line_number, cells
            line_number = offset + reader.line_num + 1
    except csv.Error as error:
        raise AuditError(
            f"{path}, line {line_number} has a stray or unclosed quote ({error}). Put the cell in quotes, and "
            'write each quote inside it twice ("").'
        ) from error


def read_excel(file: IO[bytes], header_names: Collection[str], path: Path) -> NumberedRows:
    def iterate_rows(sheet: Any) -> Iterator[tuple[int, Sequence[Any]]]:
        for row_number, row in enumerate(sheet.iter_rows(values_only=True), 1):
            texts = [unescape(cell).replace("\r\n", "\n") if isinstance(cell, str) else cell for cell in row]
            yield row_number, [str(cell) if type(cell) is int else cell for cell in texts]

    _check_decompressed_size(sum(zip_info.file_size for zip_info in zipfile.ZipFile(file).infolist()), str(path))
    sheets = openpyxl.load_workbook(file, data_only=True).worksheets
    leading_rows = {
        sheet: [row for _, row in itertools.islice(iterate_rows(sheet), MAX_HEADER_SEARCH_ROWS)] for sheet in sheets
    }
    if not any(_is_header(row, header_names) for rows in leading_rows.values() for row in rows):
        header_names = _infer_header_names(leading_rows[sheets[0]], path) or header_names
    header_index_by_sheet = {
        sheet: header_indices[0]
        for sheet, rows in leading_rows.items()
        if (header_indices := [index for index, row in enumerate(rows) if _is_header(row, header_names)])
    }
    if not header_index_by_sheet:
        raise _create_missing_header_error(path, header_names)
    if len(header_index_by_sheet) > 1:
        raise AuditError(
            f"{path} has texts on the sheets {', '.join(sheet.title for sheet in header_index_by_sheet)}. Keep one "
            "sheet per file."
        )
    ((sheet, header_index),) = header_index_by_sheet.items()
    data_rows = itertools.islice(iterate_rows(sheet), header_index + 1, None)
    return _iterate_records(leading_rows[sheet][header_index], leading_rows[sheet][:header_index], data_rows, path)


def _iterate_records(
    header: Sequence[Any], title_rows: Sequence[Sequence[Any]], rows: Iterable[tuple[int, Sequence[Any]]], path: Path
) -> NumberedRows:
    names = {index: str(name).strip() for index, name in enumerate(header) if _count_nonempty_cells([name])}
    if any(_count_nonempty_cells(row) >= max(len(names), 3) for row in title_rows):
        raise AuditError(f"{path} has full rows above its header, on row {len(title_rows) + 1}. Put the header first.")
    if any(map(_count_nonempty_cells, title_rows)):
        log.warning(
            "%s: using row %d as the header, and skipping the rows above it as a title.", path, len(title_rows) + 1
        )
    for row_number, cells in rows:
        if not _count_nonempty_cells(cells) or (len(names) > 1 and list(cells) == list(header)):
            continue
        if len(cells) <= max(names) or _count_nonempty_cells(cells[max(names) + 1 :]):
            raise AuditError(
                f"{path}, row {row_number} has {len(cells)} cells where the header has {max(names) + 1}. "
                "A text that contains the delimiter or a line break must be in quotes."
            )
        record = {name: cells[index] for index, name in names.items()}
        # A trailing space keeps duplicate column names distinct, so that `get_cell` detects a conflict.
        duplicate_cells = {f"{name} ": cells[index] for index, name in names.items() if record[name] != cells[index]}
        yield row_number, record | duplicate_cells


def read_parquet(file: IO[bytes], path: Path) -> NumberedRows:
    table = ParquetFile(file)
    for index in range(table.num_row_groups):
        _check_decompressed_size(table.metadata.row_group(index).total_byte_size, f"Row group {index} of {path}")
    rows = (row for batch in table.iter_batches(1024) for row in batch.to_pylist())
    return enumerate(decode_class_labels(rows, read_class_labels(table.schema_arrow)), 1)


def read_class_labels(schema: Any) -> Any:
    """Return the features that `datasets` stored in an Arrow schema, or None if none is a `ClassLabel`."""
    has_class_labels = b"ClassLabel" in (schema.metadata or {}).get(b"huggingface", b"")
    return datasets.Features.from_arrow_schema(schema) if has_class_labels else None
