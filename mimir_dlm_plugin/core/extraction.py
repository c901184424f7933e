"""The extraction interface. Like an attack, a method never calls a model: it yields queries."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.options import check_options
from mimir_dlm_plugin.core.query import Query, Steps, create_empty_indices
from mimir_dlm_plugin.core.readout import Readout
from mimir_dlm_plugin.core.types import Array

PREFIX, SUFFIX, BOTH = CONTEXTS = ("prefix", "suffix", "both")
"""Which side of a span is visible."""
WINDOW = "window"
"""The type of a span of plain text. A span of any other type is a secret."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Span(Document):
    """A part of a text to recover. `tokens` fit one forward pass, and have the span's true tokens.

    The side that is not visible and every other occurrence of the span's text are already replaced by noise or, for
    a left-to-right model, removed.
    """

    span_type: str
    context: str
    span_positions: Array
    """The consecutive positions of the span in `tokens`."""
    sample_decoys: Callable[[int], Array]
    """Returns up to that many other values of the same format and token count, as (decoys, tokens) ids."""

    def create_query(self, role: str, readout: Readout, masked: Array, read: Array) -> Query:
        """A left-to-right model ignores `masked`, since it cannot see a token that it predicts."""
        return Query(self.tokens, create_empty_indices() if self.causal else masked, read, readout, role)


@dataclass(frozen=True)
class ExtractionMethod(ABC):
    """Subclass as a frozen dataclass whose fields are the options. `list` prints the docstring's first line."""

    name: ClassVar[str]

    def __post_init__(self) -> None:
        check_options(self, f"{self.name}:")

    @abstractmethod
    def measure(self, span: Span, role: str) -> Steps[dict[str, float]]:
        """Return the same keys for every span. They become the columns `target_KEY` and `reference_KEY`.

        The key `recovered` (0 or 1) is shared: a span is recovered if any method recovers it.
        """
