"""Imports the class that `module:Class` names. Only the user's own arguments may reach this module."""

import importlib
import importlib.machinery
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Container
from dataclasses import Field
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from mimir_dlm_plugin.core.errors import AuditError, format_choices, summarize_exception


class ClassPath(NamedTuple):
    module: str
    """A module name, or the path of a .py file."""
    class_name: str
    option_text: str

    def __str__(self) -> str:
        return f"{self.module}:{self.class_name}"


def parse_class_path(text: str, installed_names: Container[str]) -> ClassPath | None:
    """Return None unless `text` is `module:Class[:options]`. `sama:steps` is an option with no value instead."""
    match = re.fullmatch(r"\s*([\w.]+|[^=]+?\.py)\s*:\s*([^\W\d]\w*)\s*(?::(.*))?", text, re.DOTALL)
    if match is None or (match[1] in installed_names and not match[2][0].isupper()):
        return None
    return ClassPath(match[1], match[2], match[3] or "")


def import_class(class_path: ClassPath) -> type:
    module = _import_module(class_path)
    cls = getattr(module, class_path.class_name, None)
    if not isinstance(cls, type):
        class_names = [
            name for name, value in inspect.getmembers(module, inspect.isclass) if _is_defined_in(value, module)
        ]
        raise AuditError(
            f"The module {class_path.module} has no class {class_path.class_name!r}. "
            f"{format_choices(class_path.class_name, class_names)}"
        )
    return cls


def validate_plugin_class(cls: Any) -> None:
    """Raise for the mistakes that would otherwise fail when the attack or extraction method is instantiated."""
    if not isinstance(getattr(cls, "name", None), str):
        raise AuditError(f'{cls.__name__} has no name. Add a class attribute such as name = "my_attack".')
    if inspect.isabstract(cls):
        raise AuditError(f"{cls.__name__} must implement {', '.join(sorted(cls.__abstractmethods__))}().")
    if names := [name for name, value in vars(cls).items() if isinstance(value, Field)]:
        raise AuditError(f"{cls.__name__} declares the field {names[0]}, so it needs @dataclass(frozen=True).")


def _is_defined_in(cls: type, module: ModuleType) -> bool:
    return cls.__module__ == module.__name__


def _import_module(class_path: ClassPath) -> ModuleType:
    directory, name = Path.cwd(), class_path.module
    if name.endswith(".py"):
        path = Path(name).expanduser().absolute()
        if not path.is_file() or "." in path.stem:
            raise AuditError(f"Cannot import {class_path}: {path} must be an existing file named MODULE.py.")
        directory, name = path.parent, path.stem
    importlib.invalidate_caches()
    _add_search_directory(directory, name.partition(".")[0])
    try:
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise AuditError(
                f"Cannot import {class_path}: there is no module {name!r} in {directory} or among the installed ones."
            ) from None
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        location = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise AuditError(f"Importing {class_path} failed{location}: {summarize_exception(error)}") from error


def _add_search_directory(directory: Path, top_level_name: str) -> None:
    """Append `directory` to `sys.path` if it has the module. As the last entry, it cannot shadow a library."""
    local_spec = importlib.machinery.PathFinder.find_spec(top_level_name, [str(directory)])
    if local_spec is None:
        return
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    found_spec = importlib.util.find_spec(top_level_name)
    origin = found_spec.origin if found_spec else None
    if local_spec.origin and origin and Path(origin).resolve() != Path(local_spec.origin).resolve():
        raise AuditError(
            f"{local_spec.origin} cannot be imported, because {origin} has the same module name. Rename your module. "
            "If the other is an installed copy of it, reinstall that with `pip install --editable`."
        )
