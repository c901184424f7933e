"""The schema of extraction.json, from which the other files of an extraction are generated."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from mimir_dlm_plugin.core.records import ModelDescription
from mimir_dlm_plugin.results.canaries import CanaryMeasurements
from mimir_dlm_plugin.utils.stored_formats import EXTRACTION_FORMAT

TEXT_COLUMN = "text"


@dataclass
class ExtractionRecord:
    settings: dict[str, Any]
    is_audit: bool
    """Whether `run` wrote it for members alone. The verdict is then about membership too."""
    target: ModelDescription
    reference: ModelDescription
    texts_id: str
    record_counts: dict[str, int]
    """The distinct records of each side."""
    methods: dict[str, dict[str, Any]]
    spans: dict[str, list[Any]] = field(default_factory=dict, repr=False)
    """Columns with one element per span. `text` is present only with `show_texts`, and is never stored here."""
    uniformity_p_values: dict[str, float] = field(default_factory=dict)
    """By span type, the test that the values' characters are as uniform as those of their decoys."""
    canaries: CanaryMeasurements | None = field(default=None, repr=False)
    problems: list[str] = field(default_factory=list)
    """The conditions under which the run could miss a leak. Each fails every gate."""
    notes: list[str] = field(default_factory=list)
    passes_run: int = 0
    date: str | None = None
    """The UTC date of the extraction, as YYYY-MM-DD. None if an earlier release stored it."""
    member_ids: dict[str, list[str | None]] = field(default_factory=dict, repr=False)
    """With --id_column, by a distinct member's first row, the ID of each of its copies."""

    def __repr__(self) -> str:
        span_count = len(self.spans.get("row", ()))
        return f"<{type(self).__name__} of {self.target['name']}: {span_count} spans; {', '.join(self.methods)}>"

    def write(self, directory: Path) -> None:
        spans = {name: column for name, column in self.spans.items() if name != TEXT_COLUMN}
        EXTRACTION_FORMAT.write(directory, vars(self) | {"spans": spans})

    @classmethod
    def read(cls, directory: Path) -> Self:
        with EXTRACTION_FORMAT.read(directory) as content:
            return cls(**content)
