"""The queries that attacks made for one text, and their format. It has no audited text without `show_texts`."""

import html
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
lazy import pandas as pd

from mimir_dlm_plugin.core.document import Document, TextEncoder
from mimir_dlm_plugin.core.query import Query
from mimir_dlm_plugin.core.types import Array

_MAX_LISTED_VALUES = 12


@dataclass(frozen=True, repr=False, eq=False)
class TracedQuery:
    round_number: int
    """1 for the queries of the attack's first `yield`."""
    roles: tuple[str, ...]
    query: Query
    result: Array
    encoder: TextEncoder

    @property
    def readout_name(self) -> str:
        """The readout's fields are omitted, since they may contain text or token ids."""
        return type(self.query.readout).__name__

    def __repr__(self) -> str:
        return f"<TracedQuery: round {self.round_number}, {' and '.join(self.roles)}, {self.readout_name}>"


@dataclass(frozen=True, repr=False, eq=False)
class TracedCall:
    """One call of `Attack.measure`."""

    key: str
    document: Document
    queries: list[TracedQuery] = field(default_factory=list)
    value: Any = None
    """What `measure` returned."""
    is_score: bool = False
    """False if `aggregate` or a classifier computes the score from `value`."""
    pass_counts: Mapping[str, int] | None = None
    """By role. None if `measure` raised an exception."""

    def __repr__(self) -> str:
        return f"<TracedCall: {self.key}, {len(self.queries)} queries>"


@dataclass(frozen=True, repr=False, eq=False)
class Trace:
    """Every query that the attacks made for one row, with its result. `print` shows them."""

    row: int
    calls: list[TracedCall]
    """One for each attack and scope."""
    show_texts: bool

    def __repr__(self) -> str:
        query_count = sum(len(call.queries) for call in self.calls)
        return f"<Trace of row {self.row}: {query_count} queries of {', '.join(call.key for call in self.calls)}>"

    def __str__(self) -> str:
        return "\n\n".join("\n".join(self._format_call(call)) for call in self.calls)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    def to_frame(self) -> pd.DataFrame:
        """Return one row per query: key, round, model, readout, masked, read and result."""
        rows = [
            (
                *(call.key, traced.round_number, " and ".join(traced.roles), traced.readout_name),
                *(traced.query.masked, traced.query.read, traced.result if self._may_show(traced.result) else None),
            )
            for call in self.calls
            for traced in call.queries
        ]
        return pd.DataFrame(rows, columns=["key", "round", "model", "readout", "masked", "read", "result"])

    def _may_show(self, result: Array) -> bool:
        """An array of integers may be token ids."""
        return self.show_texts or np.asarray(result).dtype.kind not in "iu"

    def _format_call(self, call: TracedCall) -> Iterator[str]:
        document = call.document
        yield f"{call.key} on row {self.row}: {len(document.tokens)} tokens, {len(document.positions)} scored"
        for round_number, queries in itertools.groupby(call.queries, lambda traced: traced.round_number):
            yield f"Round {round_number}"
            for traced in queries:
                yield f"  {' and '.join(traced.roles)}, {traced.readout_name}: {_describe_positions(traced.query)}"
                if self.show_texts:
                    yield f"    input:  {_decode_input(traced.query, traced.encoder)}"
                yield f"    result: {_format_array(traced.result, show_values=self._may_show(traced.result))}"
        if call.pass_counts is not None:
            yield "Passes: " + (", ".join(f"{count} {role}" for role, count in call.pass_counts.items()) or "none")
            value = f"{call.value:.6g}" if isinstance(call.value, Real) else f"a {type(call.value).__name__}"
            yield f"Score: {value}" if call.is_score else f"Returned, for aggregate() or a classifier: {value}"


def _describe_positions(query: Query) -> str:
    masked, read = _format_positions(query.masked), _format_positions(query.read)
    prefix = f", after a prefix of {len(query.prefix)} tokens" if len(query.prefix) else ""
    if np.array_equal(query.masked, query.read) and len(query.read):
        return f"masks and reads {read}{prefix}"
    return f"masks {masked}; reads {read}{prefix}" if len(query.masked) else f"reads {read}{prefix}"


def _format_positions(positions: Array) -> str:
    """Abbreviate consecutive positions, as in `0-3, 7`."""
    if not len(positions):
        return "no position"
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MAX_LISTED_VALUES]]
    return ", ".join(parts) + (f", ... ({len(positions)} in total)" if len(runs) > _MAX_LISTED_VALUES else "")


def _format_array(result: Array, *, show_values: bool) -> str:
    values = np.asarray(result)
    if not show_values:
        return f"integers of shape {values.shape}, hidden because they may be token ids"
    number_format = ".3f" if values.dtype.kind == "f" else "d"
    text = " ".join(format(value, number_format) for value in values.ravel()[:_MAX_LISTED_VALUES].tolist())
    if values.size > _MAX_LISTED_VALUES:
        return f"{text} ... (shape {values.shape}, mean {values.mean():.3f})"
    return f"{text} (shape {values.shape})" if values.ndim > 1 or not values.size else text


def _decode_input(query: Query, encoder: TextEncoder) -> str:
    """Return the text with its masked tokens in double brackets. `repr` escapes line breaks and control characters."""
    is_masked = np.isin(np.arange(len(query.tokens)), query.masked)
    ends = [*(np.flatnonzero(np.diff(is_masked)) + 1), len(is_masked)]
    # Each part is decoded after its predecessors, since many tokenizers drop the space at the start of a text.
    prefixes = ["", *(encoder.tokenizer.decode(query.tokens[:end]) for end in ends)]
    parts = [text[len(previous_text) :] for previous_text, text in itertools.pairwise(prefixes)]
    return repr(
        "".join(
            re.sub(r"^( ?)(.*)", r"\1[[\2]]", part, flags=re.DOTALL) if is_masked[end - 1 : end].any() else part
            for part, end in zip(parts, ends, strict=True)
        )
    )
