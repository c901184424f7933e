"""Converts data frames, Arrow tables and `datasets` objects to rows of built-in Python values."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.utils.json_values import MAX_NESTING_DEPTH


def iterate_items(source: Any, description: str) -> Iterator[Any]:
    """Yield the rows of `source`. Iterating over a frame or a mapping directly would yield its column names."""
    if isinstance(source, Mapping):
        items: Iterable[Any] = transpose_columns(_convert_to_builtin(source), description)
    elif hasattr(source, "features"):
        items = decode_class_labels(source.with_format(None), source.features)
    elif hasattr(source, "iter_rows"):
        items = source.iter_rows(named=True)
    elif hasattr(source, "itertuples"):
        cells = source.astype(object).where(source.notna(), None).itertuples(index=False, name=None)
        items = (dict(zip(map(str, source.columns), row, strict=True)) for row in cells)
    elif hasattr(source, "to_pylist"):
        items = source.to_pylist()
    elif isinstance(source, Iterable):
        items = source
    else:
        raise AuditError(f"{description} must be a path, a list or a data frame, not a {type(source).__name__}.")
    return map(_convert_to_builtin, items)


def transpose_columns(columns: Mapping[str, Any], description: str) -> list[dict[str, Any]]:
    if not all(isinstance(column, list) for column in columns.values()):
        raise AuditError(f"{description} are a mapping whose values are not all lists. Pass one split, or a list.")
    if len(lengths := {len(column) for column in columns.values()}) > 1:
        raise AuditError(
            f"{description}: the lists have lengths {sorted(lengths)}, but columns must have equal lengths."
        )
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def decode_class_labels(rows: Iterable[dict[str, Any]], features: Mapping[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Replace each `ClassLabel` code by its name. The codes follow alphabetical order, so `member` is often 0."""
    class_labels = {name: feature for name, feature in (features or {}).items() if hasattr(feature, "int2str")}
    for row in rows:
        codes = {name: row[name] for name in class_labels if row[name] is not None and row[name] >= 0}
        yield row | {name: class_labels[name].int2str(code) for name, code in codes.items()}


def _convert_to_builtin(value: Any, depth: int = 0) -> Any:
    """Convert arrays, tensors and tuples to lists, and NaN to None. `check_nesting` rejects deeper values."""
    if isinstance(value, str) or depth > MAX_NESTING_DEPTH:
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _convert_to_builtin(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_builtin(item, depth + 1) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value
