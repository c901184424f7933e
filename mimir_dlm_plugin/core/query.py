"""An attack's request for a model's predictions."""

from collections.abc import Generator
from dataclasses import dataclass, field

import numpy as np

from mimir_dlm_plugin.core.readout import LogProb, Readout
from mimir_dlm_plugin.core.types import Array

TARGET = "target"
REFERENCE = "reference"
ROLE_SEPARATOR = "/"
"""The roles of a reference set are `reference/1`, `reference/2` and so on."""


def get_role_group(role: str) -> str:
    """Return `REFERENCE` for each role of a reference set, and otherwise `role`."""
    return role.partition(ROLE_SEPARATOR)[0]


def create_empty_indices() -> Array:
    return np.empty(0, dtype=np.int64)


@dataclass(frozen=True, eq=False)
class Query:
    """Run the model in `role` on `tokens`, with `masked` replaced by noise, and reduce its predictions at `read`.

    Positions index `tokens`. The engine adds special tokens, undoes a logit shift and splits a long text
    into windows. `prefix` is visible before the text, and is left-truncated if it does not fit.
    """

    tokens: Array
    masked: Array = field(default_factory=create_empty_indices)
    read: Array = field(default_factory=create_empty_indices)
    readout: Readout = LogProb()
    role: str = TARGET
    prefix: Array = field(default_factory=create_empty_indices)
    is_framed: bool = field(default=True, kw_only=True)
    """Whether the model's leading and trailing special tokens are added. The engine sets it from the document."""
    turn_boundaries: Array = field(default_factory=create_empty_indices, kw_only=True)
    """For a model with canvases, the indices at which a new canvas starts. The engine sets them from the document."""

    def __post_init__(self) -> None:
        fields = vars(self)
        for name in ("tokens", "masked", "read", "prefix", "turn_boundaries"):
            fields[name] = np.asarray(fields[name], dtype=np.int64)
        for positions in (self.read,) if self.masked is self.read else (self.masked, self.read):
            # As unsigned integers, negative positions are out of range too.
            if positions.size and positions.view(np.uint64).max() >= len(self.tokens):
                raise ValueError(f"A query has `masked` or `read` positions outside its {len(self.tokens)} tokens.")


# A generator that yields lists of queries, is sent one array for each, and returns a T.
type Steps[T] = Generator[list[Query], list[Array], T]
