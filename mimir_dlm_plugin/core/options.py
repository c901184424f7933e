"""Declares, parses and validates the options of attacks and commands, which are dataclass fields."""

import dataclasses
import functools
import math
import typing
from annotationlib import Format, ForwardRef, get_annotations
from collections.abc import Sequence
from typing import Any

from mimir_dlm_plugin.core.errors import AuditError

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_TYPE_DESCRIPTIONS = {int: "an integer", float: "a number", bool: "true or false", str: "a string"}


def option(
    default: Any, help: str = "", *, low: float | None = None, high: float | None = None, choices: Sequence[str] = ()
) -> Any:
    """Declare a user-configurable field. `low` and `high` are inclusive bounds."""
    return dataclasses.field(
        default=default, metadata={"help": help, "low": low, "high": high, "choices": tuple(choices)}
    )


def prepared() -> Any:
    """Declare a field that `Attack.prepare` sets. It is not an option."""
    return dataclasses.field(default=None, repr=False, compare=False, metadata={"prepared": True})


def get_option_fields(options_object: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(options_object) if "prepared" not in field.metadata}


def get_option_values(options_object: Any) -> dict[str, Any]:
    return {name: getattr(options_object, name) for name in get_option_fields(options_object)}


@functools.cache
def get_option_type(cls: type, name: str) -> Any:
    """Return the declared type of the option `name`, without any `| None`."""
    declaring_class = next(base for base in cls.__mro__ if name in get_annotations(base, format=Format.FORWARDREF))
    # Resolve only this annotation: a prepared field may name a type that is imported under TYPE_CHECKING.
    annotation = get_annotations(declaring_class, format=Format.FORWARDREF)[name]
    if isinstance(annotation, str):
        annotation = typing.evaluate_forward_ref(ForwardRef(annotation, owner=declaring_class))
    if typing.get_origin(annotation) is typing.Union:
        return next(member for member in typing.get_args(annotation) if member is not type(None))
    return annotation


def convert_value(value: Any, option_type: Any, label: str) -> Any:
    """Convert `value`, a command-line string or a JSON or YAML value, to `option_type`."""
    if option_type not in _TYPE_DESCRIPTIONS:
        return value
    try:
        if option_type is bool:
            return _BOOLEANS[str(value).strip().lower()]
        if option_type is str and not isinstance(value, list | dict):
            return str(value)
        if option_type is int:
            return int(value) if isinstance(value, float) and value.is_integer() else int(str(value))
        if option_type is float and math.isfinite(float(str(value))):
            return float(value)
    except KeyError, ValueError:
        pass
    raise AuditError(f"{label} must be {_TYPE_DESCRIPTIONS[option_type]}, not {value!r}.")


def check_options(options_object: Any, prefix: str) -> None:
    """Convert each option of a frozen dataclass to its declared type, and validate its range and choices."""
    for name, field in get_option_fields(options_object).items():
        value, label = getattr(options_object, name), f"{prefix}{name}"
        if value is None and field.default is None:
            continue
        value = convert_value(value, get_option_type(options_object.__class__, name), label)
        low, high, choices = (field.metadata.get(key) for key in ("low", "high", "choices"))
        if choices and value not in choices:
            raise AuditError(f"{label} must be one of {', '.join(choices)}, not {value!r}.")
        if low is not None and value < low:
            raise AuditError(f"{label} must be at least {low}, not {value}.")
        if high is not None and value > high:
            raise AuditError(f"{label} must be at most {high}, not {value}.")
        object.__setattr__(options_object, name, value)
