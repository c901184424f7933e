"""Converts what an attack yields and returns, with errors that name the attack and the expected type."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.query import Query
from mimir_dlm_plugin.core.types import Array


def describe_type(value: Any) -> str:
    """The value itself is omitted, since it may contain an audited text."""
    if value is None:
        return "None"
    return f"an array of shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"


def convert_queries(key: str, value: Any) -> list[Query]:
    queries: list[Any] = list(value) if isinstance(value, Iterable) else [None]
    if not all(isinstance(query, Query) for query in queries):
        raise AuditError(
            f"The attack {key} yielded {describe_type(value)}, but must yield a list of Query objects, as in "
            "`(result,) = yield [query]`. Call a probe such as per_token() with `yield from`."
        )
    return queries


def convert_score(key: str, value: Any) -> float:
    try:
        return float(value)
    except TypeError, ValueError, RuntimeError:
        remedy = "Reduce it to one number, or override aggregate()."
        if isinstance(value, Mapping):
            remedy = "Subclass LearnedAttack to train a classifier on features, or override aggregate()."
        elif value is None:
            remedy = "Add a return statement."
        raise AuditError(
            f"The attack {key} returned {describe_type(value)} for a text, but a score must be one number. {remedy}"
        ) from None


def convert_features(key: str, value: Any) -> Array:
    try:
        return np.fromiter(value.values(), dtype=np.float32)
    except AttributeError, TypeError, ValueError:
        raise AuditError(
            f"The attack {key} returned {describe_type(value)} for a text, but a LearnedAttack must return a dict with "
            'one number for each feature, such as {"group/name": 0.5}.'
        ) from None
