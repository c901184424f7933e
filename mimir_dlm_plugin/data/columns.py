"""Access to the columns of a row by name, and error messages that never quote a row's content."""

import re
from collections.abc import Iterable
from typing import Any

from mimir_dlm_plugin.core.errors import AuditError, is_printable_name
from mimir_dlm_plugin.data.rows import Row

_MAX_ID_LENGTH = 256


def normalize_name(name: object) -> str:
    return str(name).strip().casefold()


def format_column_names(names: Iterable[object]) -> str:
    """Join the names that look like identifiers and count the others, since an object's keys may be texts."""
    all_names = [str(name).strip() for name in names]
    printable_names = [name for name in all_names if is_printable_name(name)][:20]
    hidden_count = len(all_names) - len(printable_names)
    return ", ".join([*printable_names, *([f"{hidden_count} not shown"] if hidden_count else [])]) or "none"


def get_cell(row: Row, name: str, flag: str) -> Any:
    """Return the value of column `name`, ignoring case. `flag` is the option that selects another column."""
    if not isinstance(row.value, dict):
        raise AuditError(f"{row.location} has no columns, so it has no column {name!r}.")
    values = [value for key, value in row.value.items() if normalize_name(key) == normalize_name(name)]
    if not values:
        raise AuditError(
            f"{row.location} has no column {name!r}; its columns are {format_column_names(row.value)}. "
            f"Select one with {flag}."
        )
    if any(value != values[0] for value in values[1:]):
        raise AuditError(
            f"{row.location} has several columns named {name!r} with different values. Rename all but one."
        )
    return values[0]


def format_cell(cell: Any) -> str:
    """pandas converts an integer column with an empty cell to floats."""
    return "" if cell is None else str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def read_id(row: Row, id_column: str | None) -> str | None:
    """Return the row's value of --id_column, or None if it is absent or empty, as in a canary."""
    if not (id_column and isinstance(row.value, dict) and normalize_name(id_column) in map(normalize_name, row.value)):
        return None
    cell = get_cell(row, id_column, "--id_column")
    if isinstance(cell, list | dict) or len(record_id := format_cell(cell)) > _MAX_ID_LENGTH:
        raise AuditError(
            f"{row.location}: --id_column {id_column} must be a number, or a string of at most {_MAX_ID_LENGTH} "
            "characters."
        )
    return record_id.encode(errors="backslashreplace").decode() or None


def require_text(value: Any, location: str) -> str:
    if value is not None and not isinstance(value, str):
        raise AuditError(
            f"{location} holds a {type(value).__name__} where a string is expected. In JSON, write one string or "
            "object "
            "for each text; in a spreadsheet, format the column as text."
        )
    return value or ""


def is_number(text: str) -> bool:
    return re.fullmatch(r"[\s\d.,eE+-]*", text) is not None
