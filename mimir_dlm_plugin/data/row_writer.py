"""Writes rows in the file format of the source that they were read from."""

import csv
import io
import itertools
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

lazy import openpyxl
lazy import pyarrow
lazy from fsspec.compression import compr
lazy from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
lazy from pyarrow import parquet

from mimir_dlm_plugin.data import rows, tables
from mimir_dlm_plugin.data.sources import Source
from mimir_dlm_plugin.utils.files import replace_atomically


class RowWriter:
    """A directory, a data set or an in-memory source has no file format, so its rows are written as JSON Lines."""

    def __init__(self, source: Source, encoding: str | None) -> None:
        path = Path(source).expanduser() if isinstance(source, str | Path) else None
        self._is_file = path is not None and path.is_file()
        self._path, self._encoding = path if path and self._is_file else Path("rows.jsonl"), encoding
        self._format = rows.get_format_suffix(self._path).replace(".xlsm", ".xlsx")
        self._compression = rows.COMPRESSION_BY_SUFFIX.get(self._path.suffix.lower())
        self.suffix = self._format + (self._path.suffix.lower() if self._compression else "")

    def write(self, path: Path, values: Sequence[Any]) -> None:
        """Write a file that only its owner can read."""
        content = self._serialize(values)
        with replace_atomically(path) as temporary_path:
            temporary_path.touch(0o600)
            with temporary_path.open("wb") as file, compr[self._compression](file, mode="wb") as stream:
                stream.write(content)

    def _serialize(self, values: Sequence[Any]) -> bytes:
        if self._format == ".parquet":
            return self._serialize_parquet(values)
        if self._format == ".xlsx":
            return _serialize_excel(values)
        encoding, leading_lines = "utf-8", []
        if self._is_file:
            with rows.open_text(self._path, self._encoding) as file:
                encoding = cast("io.TextIOWrapper", file).encoding
                leading_lines = list(itertools.islice(file, tables.MAX_HEADER_SEARCH_ROWS))
        else:
            values = [{"text": value} if isinstance(value, str) else value for value in values]
        serialize_json = partial(json.dumps, ensure_ascii=not encoding.lower().startswith("utf"), default=str)
        match self._format:
            case ".csv" | ".tsv":
                text = self._serialize_delimited(values, leading_lines)
            case ".txt":
                text = "".join(f"{value}\n" for value in values)
            case ".json":
                text = "[\n" + ",\n".join(map(serialize_json, values)) + "\n]\n"
            case _:
                text = "".join(f"{serialize_json(value)}\n" for value in values)
        return text.encode(encoding, errors="backslashreplace")

    def _serialize_delimited(self, values: Sequence[Any], leading_lines: list[str]) -> str:
        """The cells are not escaped for spreadsheets, because a trainer must read the original text."""
        names, buffer = _list_columns(values), io.StringIO()
        header = next((line for line in leading_lines if all(name in line for name in names)), "")
        delimiter = max("\t,;|" if self._format == ".tsv" else ",;\t|", key=header.count)
        writer = csv.DictWriter(buffer, names, delimiter=delimiter)
        writer.writeheader()
        writer.writerows(values)
        return buffer.getvalue()

    def _serialize_parquet(self, values: Sequence[Any]) -> bytes:
        with rows.open_binary(self._path) as file:
            schema = parquet.read_schema(file)
        # The reader replaces each `ClassLabel` code by its name.
        for name, feature in (tables.read_class_labels(schema) or {}).items():
            if hasattr(feature, "str2int"):
                codes = {label: code for code, label in enumerate(feature.names)}
                values = [value | {name: codes.get(value[name], value[name])} for value in values]
        buffer = io.BytesIO()
        parquet.write_table(pyarrow.Table.from_pylist(values, schema), buffer)
        return buffer.getvalue()


def _list_columns(values: Sequence[Any]) -> list[str]:
    return list(dict.fromkeys(name for value in values for name in value))


def _serialize_excel(values: Sequence[Any]) -> bytes:
    def escape_cell(cell: Any) -> Any:
        is_text = isinstance(cell, str)
        return ILLEGAL_CHARACTERS_RE.sub(lambda match: f"_x{ord(match[0]):04X}_", cell) if is_text else cell

    workbook, names, buffer = openpyxl.Workbook(), _list_columns(values), io.BytesIO()
    for cells in (names, *([value.get(name) for name in names] for value in values)):
        workbook.active.append(list(map(escape_cell, cells)))
    for cell in itertools.chain.from_iterable(workbook.active.iter_rows()):
        # openpyxl stores a string that starts with "=" as a formula.
        if isinstance(cell.value, str):
            cell.data_type = "s"
    workbook.save(buffer)
    return buffer.getvalue()
