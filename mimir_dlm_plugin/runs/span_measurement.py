"""Runs the extraction methods on both models, as one job of the engine that has a document for each span."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mimir_dlm_plugin import registry
from mimir_dlm_plugin.core.attack import LearnedAttack
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.extraction import ExtractionMethod, Span
from mimir_dlm_plugin.core.options import prepared
from mimir_dlm_plugin.core.query import REFERENCE, TARGET, Steps
from mimir_dlm_plugin.engine.measurement import Measurement
from mimir_dlm_plugin.engine.scheduler import Job
from mimir_dlm_plugin.extraction.exposure import Exposure, compute_rank
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.probes import together
from mimir_dlm_plugin.registry.importing import import_class, parse_class_path
from mimir_dlm_plugin.runs.specs import create_plugin, parse_options

_DEFAULT_METHODS = ("greedy", "sampling", "exposure")
_ROLES = (TARGET, REFERENCE)
_INTEGER_COLUMNS = ("target_recovered", "reference_recovered", "decoy_count", "decoy_rank")
# A precise output of a public reference would identify a secret among its candidates, as a hash does.
_STORED_DECIMALS = 2


def parse_methods(sources: Iterable[str | ExtractionMethod]) -> dict[str, ExtractionMethod]:
    """Return the default methods and those of `sources`, by name. A default is replaced by a method of its name."""
    methods = {}
    for source in (*_DEFAULT_METHODS, *sources):
        method = _parse_method(source) if isinstance(source, str) else source
        methods[method.name] = method
    return methods


def _parse_method(text: str) -> ExtractionMethod:
    plugin_registry = registry.load_registry()
    if class_path := parse_class_path(text, plugin_registry.extraction_methods):
        name, option_text, method_class = str(class_path), class_path.option_text, import_class(class_path)
        if not issubclass(method_class, ExtractionMethod):
            raise AuditError(f"{class_path} must subclass mimir_dlm_plugin.ExtractionMethod.")
    else:
        name, _, option_text = (part.strip() for part in text.partition(":"))
        method_class = plugin_registry.get_extraction_method(name)
    return create_plugin(method_class, parse_options(option_text, f"--method {text}"), f"method {name}")


@dataclass(frozen=True)
class _SpanFeatures(LearnedAttack):
    """The engine collects named values from a `LearnedAttack`. No classifier is trained on them."""

    name = "extraction"
    methods: Mapping[str, ExtractionMethod] = prepared()

    def measure(self, doc: Document) -> Steps[dict[str, float]]:
        assert isinstance(doc, Span)
        pairs = [(method, role) for method in self.methods.values() for role in _ROLES]
        *results, values = yield from together(
            *(method.measure(doc, role) for method, role in pairs), self._compare_with_decoys(doc)
        )
        for (method, role), result in zip(pairs, results, strict=True):
            for key, value in result.items():
                column = f"{role}_{key}"
                if column in values and key != "recovered":
                    raise AuditError(f"The method {method.name} returns the key {key!r}, as another method does.")
                values[column] = max(value, values.get(column, value))
        return values

    def _compare_with_decoys(self, span: Span) -> Steps[dict[str, float]]:
        """Rank the true value by the target's gain over the reference. The queries are those of `exposure`."""
        exposure = self.methods[Exposure.name]
        assert isinstance(exposure, Exposure)
        target, reference = yield from together(*(exposure.score_candidates(span, role) for role in _ROLES))
        if len(gains := target - reference) < 2:
            return {"decoy_count": 0, "decoy_rank": math.nan, "decoy_z_score": math.nan}
        z_score = (gains[0] - gains.mean()) / (gains.std() + 1e-9)
        return {"decoy_count": len(gains) - 1, "decoy_rank": compute_rank(gains), "decoy_z_score": z_score}


def create_span_job(spans: Sequence[Span], methods: Mapping[str, ExtractionMethod], models: Mapping[str, Model]) -> Job:
    return Job(_SpanFeatures.name, _SpanFeatures(methods=methods), models, dict(enumerate(spans)))


def tabulate_measurement(measurement: Measurement) -> dict[str, list[Any]]:
    """Return a column for each value of the methods, rounded, with None for NaN."""
    table = np.array([measurement.values[index] for index in sorted(measurement.values)], dtype=float)
    return {
        name: [
            None if math.isnan(value) else int(value) if name in _INTEGER_COLUMNS else round(value, _STORED_DECIMALS)
            for value in column
        ]
        for name, column in zip(measurement.feature_names, table.T.tolist(), strict=True)
    }
