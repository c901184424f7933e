"""Shows the fields of settings classes as keyword parameters of a function that takes them as `**options`."""

import inspect
import textwrap
from annotationlib import Format
from collections.abc import Callable, Collection, Iterator
from dataclasses import Field
from typing import Any

from mimir_dlm_plugin.core.options import get_option_fields

_PATH_OPTIONS = ("cache_dir", "query_cache", "lora_base")
_HEADING = "Options, which have the names of the flags:"


def declare_options[F: Callable[..., Any]](*settings_classes: type, omit: Collection[str] = ()) -> Callable[[F], F]:
    """Set the `__signature__` and extend the docstring. Of two fields with one name, the first is shown.

    Editors read __init__.pyi instead, which `python tests/generate_stub.py` derives from these signatures.
    """

    def decorate(function: F) -> F:
        signature = inspect.signature(function, annotation_format=Format.STRING)
        parameters = [item for item in signature.parameters.values() if item.kind is not item.VAR_KEYWORD]
        fields: dict[str, Field[Any]] = {}
        for settings_class in settings_classes:
            for name, field in get_option_fields(settings_class).items():
                if name not in omit and name not in signature.parameters:
                    fields.setdefault(name, field)
        parameters += [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=_format_type(field)
            )
            for name, field in fields.items()
        ]
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", _HEADING, *_format_help(fields)])
        return function

    return decorate


def _format_type(field: Field[Any]) -> str:
    if choices := field.metadata["choices"]:
        return f"Literal[{', '.join(map(repr, choices))}]" + (" | None" if field.default is None else "")
    return "PathLike | None" if field.name in _PATH_OPTIONS else inspect.formatannotation(field.type)


def _format_help(fields: dict[str, Field[Any]]) -> Iterator[str]:
    for name, field in fields.items():
        yield textwrap.fill(f"{name}: {field.metadata['help']}", 110, initial_indent="    ", subsequent_indent=" " * 8)
