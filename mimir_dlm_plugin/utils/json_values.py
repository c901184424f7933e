"""Limits on nested data, and JSON inside strings."""

import ast
import json
import warnings
from typing import Any

from mimir_dlm_plugin.core.errors import AuditError


def decode_json_cell(value: Any, location: str) -> Any:
    """Parse a cell that contains a list or an object, as JSON or a Python literal (pandas). Return others unchanged."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        decoded = _parse_literal(value)
    except ValueError, SyntaxError, TypeError:
        return value
    except RecursionError, MemoryError:
        raise AuditError(f"{location} is nested too deeply; the limit is {MAX_NESTING_DEPTH} levels.") from None
    check_nesting(decoded, location)
    return decoded if isinstance(decoded, list | dict) else value


def _parse_literal(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text.strip())


MAX_NESTING_DEPTH = 64
_MAX_NESTED_VALUES = 20_000_000


def check_nesting(value: Any, location: object, max_values: int = _MAX_NESTED_VALUES) -> None:
    """Reject data that recursive code cannot process. YAML aliases can expand a small file to any size."""
    level_values, value_count = [value], 0
    for _ in range(MAX_NESTING_DEPTH):
        containers = [item for item in level_values if isinstance(item, dict | list)]
        if not containers:
            return
        if (value_count := value_count + sum(map(len, containers))) > max_values:
            raise AuditError(f"{location} contains more than {max_values:,} values, which is the limit.")
        level_values = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise AuditError(f"{location} is nested too deeply; the limit is {MAX_NESTING_DEPTH} levels.")
