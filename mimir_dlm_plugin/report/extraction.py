"""The tables of an extraction, and its extraction.csv and summary.json."""

from typing import Any

import numpy as np

from mimir_dlm_plugin.core.texts import MEMBER
from mimir_dlm_plugin.report import tables
from mimir_dlm_plugin.report.overview import build_overview
from mimir_dlm_plugin.report.summary_file import GENERATOR, serialize_decisions
from mimir_dlm_plugin.results.canaries import serialize_canaries
from mimir_dlm_plugin.results.extraction_schema import TEXT_COLUMN
from mimir_dlm_plugin.results.extraction_summary import ExtractionSummary
from mimir_dlm_plugin.results.findings import format_estimate

_MAX_LISTED_SPANS = 50


def build_recovery_rows(summary: ExtractionSummary) -> tables.Rows:
    rows = [["Span type", "Distinct spans", "Target recovers", "Reference recovers", "On non-members", "Memorised"]]
    for span_type, recovery in summary.recovery.items():
        nonmembers = f"{recovery.nonmember_target} of {recovery.nonmember_values}" if recovery.nonmember_values else "-"
        counts = map(str, (recovery.values, recovery.target, recovery.reference))
        rows.append([span_type, *counts, nonmembers, format_estimate(recovery.memorised, ".0f")])
    return rows


def build_context_rows(summary: ExtractionSummary) -> tables.Rows:
    """Return the members' means for each type and context. Each cell has the target's, then the reference's."""
    columns = summary.columns
    names = [name.removeprefix("target_") for name in columns if name.startswith("target_")]
    rows = [["Span type", "Visible", "Spans", *(f"Mean {name}" for name in names)]]
    for span_type, context in sorted(set(zip(columns["span_type"], columns["context"], strict=True))):
        mask = summary.is_member & (columns["span_type"] == span_type) & (columns["context"] == context)
        cells = [
            " / ".join(_format_mean(columns[f"{role}_{name}"][mask]) for role in ("target", "reference"))
            for name in names
        ]
        rows += [[span_type, context, str(mask.sum()), *cells]] if mask.any() else []
    return rows


def _format_mean(values: Any) -> str:
    return "-" if np.isnan(values).all() else f"{np.nanmean(values):.2f}"


def build_recovered_span_rows(summary: ExtractionSummary) -> tables.Rows:
    spans = summary.run.spans
    indices = sorted(np.flatnonzero(summary.is_candidate), key=lambda index: not summary.is_memorised[index])
    header_by_name = {"row": "Row", "copies": "Copies", "span_type": "Span type", "context": "Visible"}
    header_by_name |= {TEXT_COLUMN: "Text"} if TEXT_COLUMN in spans else {}
    rows = [
        [*(str(spans[name][index]) for name in header_by_name), "yes" if summary.is_memorised[index] else "no"]
        for index in indices[:_MAX_LISTED_SPANS]
    ]
    return [[*header_by_name.values(), "Memorised"], *rows] if rows else []


def format_extraction_summary(summary: ExtractionSummary) -> str:
    """Return the text that is printed at the end of an extraction."""
    context_table = tables.format_plain_table(build_context_rows(summary))
    return "\n\n".join(
        [
            f"{context_table}\nEach mean is the target's / the reference's, on the members. Exposure is in bits.",
            tables.format_plain_table(build_recovery_rows(summary)),
            tables.format_verdict(summary.verdict),
        ]
    )


def build_span_columns(summary: ExtractionSummary) -> dict[str, list[Any]]:
    spans, record_p_values = summary.run.spans, summary.decoy_test.record_p_values
    columns = {name: values for name, values in spans.items() if name != TEXT_COLUMN} | {
        "record_p_value": [record_p_values.get(record) for record in zip(spans["side"], spans["row"], strict=True)],
        "memorised": summary.is_memorised.astype(int).tolist(),
    }
    return columns | ({TEXT_COLUMN: spans[TEXT_COLUMN]} if TEXT_COLUMN in spans else {})


def format_extraction_csv(summary: ExtractionSummary) -> str:
    columns = build_span_columns(summary)
    return tables.to_csv([list(columns), *zip(*columns.values(), strict=True)])


def serialize_extraction_summary(summary: ExtractionSummary, filenames: list[str]) -> dict[str, Any]:
    decoy_test = summary.decoy_test
    flagged_count, record_count = decoy_test.count_flagged(MEMBER)
    return {
        "generator": GENERATOR,
        **serialize_decisions(summary),
        "extraction": {
            "spans": summary.tested_count,
            "extracted": summary.extracted_count,
            "memorised": summary.memorised._asdict(),
            "common": summary.common_count,
            "span_types": {
                span_type: vars(recovery) | {"memorised": recovery.memorised._asdict()}
                for span_type, recovery in summary.recovery.items()
            },
        },
        "decoy_test": {
            "p_value": decoy_test.p_value,
            "significant": decoy_test.is_significant,
            "records": record_count,
            "flagged": flagged_count,
            "excluded_types": decoy_test.excluded_types,
        },
        "canaries": serialize_canaries(summary.canaries),
        "fingerprints": {"target": summary.run.target["fingerprint"], "texts": summary.run.texts_id},
        "files": filenames,
    }


def build_extraction_section(name: str, summary: ExtractionSummary) -> dict[str, Any]:
    return {
        "name": name,
        "run": summary.run,
        "overview": build_overview(summary),
        "verdict": summary.verdict,
        "gates": summary.gates,
        "recovery": build_recovery_rows(summary),
        "contexts": build_context_rows(summary),
        "recovered_spans": build_recovered_span_rows(summary),
    }
