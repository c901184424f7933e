"""Determines a row's side from its label column, or from the name of the column that contains its text."""

import re

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.texts import MEMBER, NONMEMBER
from mimir_dlm_plugin.data.columns import get_cell, normalize_name
from mimir_dlm_plugin.data.rows import Row
from mimir_dlm_plugin.settings import ColumnSettings

_SIDE_BY_LABEL = {
    **dict.fromkeys(("1", "true", "yes", "member", "train", "in", "seen"), MEMBER),
    **dict.fromkeys(("0", "false", "no", "nonmember", "test", "out", "unseen"), NONMEMBER),
}


def _remove_separators(name: object) -> str:
    return re.sub(r"[ _-]", "", normalize_name(name))


def parse_side(row: Row, columns: ColumnSettings) -> str:
    label = get_cell(row, columns.label_column, "--label_column")
    try:
        normalized_label = f"{float(str(label)):g}"
    except ValueError:
        normalized_label = _remove_separators(label)
    if normalized_label not in _SIDE_BY_LABEL:
        raise AuditError(
            f"{row.location} has an unknown label in column {columns.label_column!r}. Use 1, member, 0 or nonmember."
        )
    return _SIDE_BY_LABEL[normalized_label]


def split_paired_row(row: Row) -> dict[str, Row] | None:
    """For a row with a `member` and a `nonmember` column, return one row for each side whose cell is not empty."""
    if not isinstance(row.value, dict):
        return None
    cells = {_remove_separators(name).removesuffix("s"): value for name, value in row.value.items()}
    if not (MEMBER in cells and NONMEMBER in cells):
        return None
    return {side: Row(row.location, cells[side]) for side in (MEMBER, NONMEMBER) if cells[side] not in (None, "")}
