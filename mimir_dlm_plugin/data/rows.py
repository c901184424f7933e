"""Reads files, directories and data sets as a stream of rows: strings, lists or objects, each with its location."""

import contextlib
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

lazy import datasets
lazy from fsspec.compression import compr

from mimir_dlm_plugin.core.errors import AuditError, summarize_exception
from mimir_dlm_plugin.data import tables
from mimir_dlm_plugin.data.frames import decode_class_labels, transpose_columns
from mimir_dlm_plugin.utils.hub import clamp_hub_timeouts

COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
_JSON_LINES_SUFFIXES, _DELIMITED_SUFFIXES, _EXCEL_SUFFIXES = (".jsonl", ".ndjson"), (".csv", ".tsv"), (".xlsx", ".xlsm")
_TABLE_SUFFIXES = (*_JSON_LINES_SUFFIXES, ".json", *_DELIMITED_SUFFIXES, *_EXCEL_SUFFIXES, ".parquet")
_IGNORED_FILENAMES = ("thumbs.db", "desktop.ini")
_MAX_JSON_CHARACTERS = 2**31
_TEXT_AS_SOURCE_MESSAGE = (
    "A string source must name an existing file, directory or data set. To pass texts, use a list."
)


class Row(NamedTuple):
    location: str
    value: Any


def read_rows(source: str | Path, header_names: Collection[str], encoding: str | None = None) -> Iterator[Row]:
    """`header_names` are the column names, in lower case, that mark the header of a spreadsheet."""
    if "\n" in str(source) or any(len(part.encode(errors="replace")) > 255 for part in Path(source).parts):
        raise AuditError(_TEXT_AS_SOURCE_MESSAGE)
    path = Path(source).expanduser()
    if path.is_file():
        return _read_file(path, header_names, encoding)
    if path.is_dir() and not _is_saved_dataset(path):
        return _read_directory(path, header_names, encoding)
    name = str(source).partition("@")[0]
    is_local = (
        name.startswith((".", "/", "~")) or name.count("/") > 1 or get_format_suffix(path) in (*_TABLE_SUFFIXES, ".txt")
    )
    if is_local and not Path(name).expanduser().is_dir():
        raise AuditError(f"There is no file {source}. Check the path; the working directory is {Path.cwd()}.")
    if re.search(r"\s", name) and not Path(name).expanduser().is_dir():
        raise AuditError(_TEXT_AS_SOURCE_MESSAGE)
    return _read_dataset(str(source))


def get_format_suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSION_BY_SUFFIX else path).suffix.lower()


@contextlib.contextmanager
def open_binary(path: Path, encoding: str | None = None) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield compr[COMPRESSION_BY_SUFFIX.get(path.suffix.lower())](file, mode="rb")
    except AuditError:
        raise
    except UnicodeError:
        raise AuditError(
            f"{path} is not Unicode text. Save it as UTF-8, or pass its --encoding (Excel on Windows writes cp1252)."
        ) from None
    except RecursionError:
        raise AuditError(f"{path} contains JSON that is nested too deeply.") from None
    except Exception as error:
        # A parser's message may quote the file's content.
        cause = summarize_exception(error) if isinstance(error, LookupError) and encoding else type(error).__name__
        cause = getattr(error, "strerror", None) or cause
        raise AuditError(f"Could not read {path} ({cause}). Check that it is a complete {path.suffix} file.") from None


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    with open_binary(path) as file:
        detected_encoding = json.detect_encoding(file.read(4))
    with open_binary(path, encoding) as file:
        yield io.TextIOWrapper(file, encoding if encoding and detected_encoding == "utf-8" else detected_encoding)


def _read_file(path: Path, header_names: Collection[str], encoding: str | None) -> Iterator[Row]:
    suffix = get_format_suffix(path)
    if suffix in (*_EXCEL_SUFFIXES, ".parquet"):
        with open_binary(path) as file:
            numbered_rows = (
                tables.read_excel(file, header_names, path)
                if suffix in _EXCEL_SUFFIXES
                else tables.read_parquet(file, path)
            )
            yield from (Row(f"{path}, row {row_number}", value) for row_number, value in numbered_rows)
        return
    if suffix not in (*_TABLE_SUFFIXES, ".txt"):
        raise AuditError(
            f"Cannot infer the format of {path}. Use .jsonl, .json, .csv, .tsv, .xlsx, .parquet or .txt "
            "(one text per line), with .gz if compressed."
        )
    if suffix == ".json":
        _check_json_size(path, encoding)
    with open_text(path, encoding) as text_file:
        lines = _read_lines(text_file, path)
        if suffix in _DELIMITED_SUFFIXES:
            yield from (
                Row(f"{path}, line {line_number}", value)
                for line_number, value in tables.read_delimited(lines, header_names, path)
            )
        elif suffix == ".json":
            yield from _parse_json(text_file.read(), path)
        elif suffix == ".txt":
            yield from (
                Row(f"{path}, line {line_number}", line.rstrip("\n"))
                for line_number, line in enumerate(lines, 1)
                if line.strip()
            )
        else:
            yield from _parse_json_lines(lines, path)


def _read_lines(file: IO[str], path: Path) -> Iterator[str]:
    for line_number, line in enumerate(iter(lambda: file.readline(tables.MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > tables.MAX_ROW_CHARACTERS:
            raise AuditError(f"{path}, line {line_number} is longer than {tables.MAX_ROW_CHARACTERS:,} characters.")
        yield line


def _check_json_size(path: Path, encoding: str | None) -> None:
    """A JSON document is parsed whole, so measure its decompressed size first."""
    with open_text(path, encoding) as file:
        character_count = 0
        while chunk := file.read(1 << 22):
            if (character_count := character_count + len(chunk)) > _MAX_JSON_CHARACTERS:
                raise AuditError(f"{path} is longer than {_MAX_JSON_CHARACTERS:,} characters. Save it as .jsonl.")


def _parse_json_lines(lines: Iterable[str], path: Path) -> Iterator[Row]:
    for line_number, line in enumerate(lines, 1):
        # Concatenating files leaves their byte-order marks at the starts of lines.
        if content := line.lstrip("\ufeff").strip():
            try:
                yield Row(f"{path}, line {line_number}", json.loads(content))
            except json.JSONDecodeError as error:
                raise AuditError(
                    f"{path}, line {line_number} is not JSON ({error.msg}, column {error.colno}). Each line must "
                    "contain "
                    "one complete object or string; a file that is one JSON array should end in .json."
                ) from None


def _parse_json(content: str, path: Path) -> Iterator[Row]:
    try:
        value = json.loads(content)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise AuditError(f"{path}, line {error.lineno} is not JSON ({error.msg}, column {error.colno}).") from None
        yield from _parse_json_lines(io.StringIO(content), path)
        return
    # SAMA's train_subset.json is {"data": {"text": [...]}, "indices": [...]}.
    value = value.get("data", value) if isinstance(value, dict) else value
    if (
        isinstance(value, dict)
        and "messages" not in value
        and all(isinstance(column, list) for column in value.values())
    ):
        value = transpose_columns(value, str(path))
    for row_number, item in enumerate(value if isinstance(value, list) else [value], 1):
        yield Row(f"{path}, item {row_number}", item)


def _read_directory(directory: Path, header_names: Collection[str], encoding: str | None) -> Iterator[Row]:
    """Yield one row per file, unless the files are tables."""
    file_paths = [
        path
        for path in sorted(directory.rglob("*"))
        if path.is_file()
        and path.name.lower() not in _IGNORED_FILENAMES
        and not any(part.startswith((".", "~$", "__MACOSX")) for part in path.relative_to(directory).parts)
    ]
    table_paths = [path for path in file_paths if get_format_suffix(path) in _TABLE_SUFFIXES]
    if table_paths and (
        other_path := next((path for path in file_paths if get_format_suffix(path) not in _TABLE_SUFFIXES), None)
    ):
        raise AuditError(
            f"{directory} contains both tables ({table_paths[0].name}) and other files ({other_path.name}), so the "
            "source is ambiguous. Pass one file, or a directory of only tables or only text files."
        )
    for path in file_paths:
        if table_paths:
            yield from _read_file(path, header_names, encoding)
        else:
            with open_text(path, encoding) as file:
                yield Row(str(path), file.read(tables.MAX_ROW_CHARACTERS).removesuffix("\n"))


def _is_saved_dataset(directory: Path) -> bool:
    return (directory / "dataset_dict.json").exists() or (directory / "dataset_info.json").exists()


def _read_dataset(source: str) -> Iterator[Row]:
    """`source` is NAME[:CONFIG][@SPLIT], where NAME is a hub data set or a directory."""
    name, _, split = source.partition("@")
    try:
        if _is_saved_dataset(Path(name).expanduser()):
            dataset = datasets.load_from_disk(Path(name).expanduser())
        else:
            name, _, config = name.partition(":")
            clamp_hub_timeouts()
            dataset = datasets.load_dataset(name, config or None, split=split or None)
    except Exception as error:
        raise AuditError(
            f"{source} is neither a file nor a loadable data set ({summarize_exception(error)})."
        ) from None
    if isinstance(dataset, dict):
        if split not in dataset and (split or len(dataset) > 1):
            raise AuditError(
                f"{name} has the splits {', '.join(dataset)}. Choose one, as {name}@{next(iter(dataset))}."
            )
        dataset = dataset[split or next(iter(dataset))]
    for row_number, item in enumerate(decode_class_labels(dataset.with_format(None), dataset.features), 1):
        yield Row(f"{source}, row {row_number}", item)
