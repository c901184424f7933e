"""Introspection of the suite's `pytest.mark.parametrize` lists."""

import importlib
from pathlib import Path

import pytest

_ParameterSet = type(pytest.param())


def collect_parameter_values(parameter_name):
    """Return every value of `parameter_name` in the `parametrize` marks of all test modules and their functions."""
    values = set()
    for path in Path(__file__).parents[1].glob("test_*.py"):
        if f'"{parameter_name}"' not in path.read_text():
            continue
        module = importlib.import_module(path.stem)
        for owner in [module, *(member for name, member in vars(module).items() if name.startswith("test_"))]:
            marks = getattr(owner, "pytestmark", [])
            for mark in marks if isinstance(marks, list) else [marks]:
                if mark.name == "parametrize":
                    values.update(_get_column(parameter_name, *mark.args))
    return values


def _get_column(parameter_name, names, rows):
    if names == parameter_name:
        return [row.values[0] if isinstance(row, _ParameterSet) else row for row in rows]
    if isinstance(names, str) or parameter_name not in names:
        return []
    return [(row.values if isinstance(row, _ParameterSet) else row)[names.index(parameter_name)] for row in rows]
