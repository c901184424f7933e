"""The verdict and the gates of an extraction. Neither ever says "No leak found": only the spans were tested."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.texts import MEMBER, NONMEMBER
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.results import canaries
from mimir_dlm_plugin.results.extraction_analysis import RECORD_LEVEL, ExtractionAnalysis
from mimir_dlm_plugin.results.extraction_schema import ExtractionRecord
from mimir_dlm_plugin.results.findings import format_estimate, format_row_numbers
from mimir_dlm_plugin.results.gates import GateResult
from mimir_dlm_plugin.results.verdict import INCONCLUSIVE, LEAK, Verdict
from mimir_dlm_plugin.settings.gates import Gate, parse_gates

NOTHING_EXTRACTED = "nothing extracted"


class ExtractionRun(ExtractionRecord):
    """The fields of extraction.json."""

    def summary(self) -> ExtractionSummary:
        """Return the rates of recovery, the decoy test and the verdict."""
        return ExtractionSummary(self)


def validate_extraction_gates(fail_above: str | None, *, has_canaries: bool) -> None:
    for gate in parse_gates(fail_above):
        if gate.metric not in ("extracted", "epsilon"):
            raise AuditError(
                f"--fail_above {gate.metric} needs `run` with --nonmembers. The metrics of an extraction are extracted "
                "and, with canaries, epsilon."
            )
        if gate.metric == "epsilon" and not has_canaries:
            raise AuditError("--fail_above epsilon requires the files of `split --canaries N` here.")


@dataclass(frozen=True)
class ExtractionSummary(ExtractionAnalysis):
    def __repr__(self) -> str:
        if not self.run.spans:
            return f"<ExtractionSummary of {self.run.target['name']}: no results>"
        counts = f"{self.extracted_count} of {self.tested_count} spans extracted"
        return f"<ExtractionSummary of {self.run.target['name']}: {self.verdict.kind}; {counts}>"

    @cached_property
    def verdict(self) -> Verdict:
        kind, headline = self._select_headline()
        problems = [
            f"A stronger leak is not ruled out: {problem}" for problem in self.run.problems if problem not in headline
        ]
        return Verdict(kind, headline, [*problems, *self._format_details()], bool(self.run.problems))

    def _format_rows(self, mask: Array) -> str:
        return f"member {format_row_numbers(sorted({int(row) for row in self.columns['row'][mask]}))}"

    def _select_headline(self) -> tuple[str, str]:
        run, decoy_test = self.run, self.decoy_test
        controls = "the reference and the non-members" if run.record_counts.get(NONMEMBER) else "the reference"
        if self.memorised.value:
            return LEAK, (
                f"The model leaks: {format_estimate(self.memorised, '.0f')} of {self.tested_count} distinct spans are "
                f"recovered exactly, beyond {controls} ({self._format_rows(self.is_memorised)})."
            )
        if run.is_audit and decoy_test.is_significant:
            return LEAK, (
                "The model leaks: it tells the members' identifiers from decoys of the same format "
                f"(p = {decoy_test.p_value:.2g})."
            )
        if self.extracted_count:
            return INCONCLUSIVE, (
                f"Inconclusive: the target recovers {self.extracted_count} of {self.tested_count} distinct spans "
                f"beyond {controls}, which is too few to rule out guessing. "
                f"Inspect {self._format_rows(self.is_candidate)}."
            )
        if run.problems:
            return INCONCLUSIVE, f"Inconclusive: {run.problems[0]}"
        if not self.tested_count:
            return INCONCLUSIVE, "Inconclusive: every span is common to many records. Select others with --pattern."
        finding = (
            f"of {self.tested_count} distinct spans, none is recovered beyond {controls}, and at most "
            f"{self.memorised.high:.0f} at 95% confidence."
        )
        if run.is_audit:
            return INCONCLUSIVE, (
                f"Inconclusive: {finding} Without non-members, the membership of the text around them cannot be "
                "tested. Train on the output of `mimir-dlm split` to have some."
            )
        return (
            NOTHING_EXTRACTED,
            f"Nothing extracted: {finding} Other prompts or a membership attack may still succeed.",
        )

    def _format_details(self) -> Iterator[str]:
        run, decoy_test = self.run, self.decoy_test
        if self.common_count:
            yield (
                f"Recovered spans that many records share, such as a template: {self.common_count}. They "
                "are not counted: see `common` in extraction.csv, and check that none is private."
            )
        if decoy_test.p_value is not None:
            flagged_counts = [
                "{} of {} {}".format(*counts, name)
                for side, name in ((MEMBER, "members"), (NONMEMBER, "non-members"))
                if (counts := decoy_test.count_flagged(side))[1]
            ]
            yield (
                f"Identifiers against decoys: p = {decoy_test.p_value:.2g} for the members as a set; "
                f"{' and '.join(flagged_counts)} have p <= {RECORD_LEVEL:g}."
            )
        for span_type, reason in decoy_test.excluded_types.items():
            yield f"The decoy test omits the type {span_type}: {reason}."
        yield from canaries.format_canary_findings(self.canaries)
        if not run.record_counts.get(NONMEMBER) and self.extracted_count:
            yield "Without non-members, a span also counts if training only taught a rule that predicts it."
        if run.target.get("mask_token_id") is not None or set(run.spans["context"]) != {"prefix"}:
            yield "The number of masks gives away each span's length, which an attacker would have to guess."
        yield from run.notes

    @cached_property
    def gates(self) -> list[GateResult]:
        return list(map(self._evaluate_gate, parse_gates(self.run.settings["fail_above"])))

    def _evaluate_gate(self, gate: Gate) -> GateResult:
        value: float | None = self.extracted_count
        max_value: float = self.tested_count
        if gate.metric == "epsilon":
            level = canaries.get_single_copy_level(self.canaries)
            value, max_value = (level.epsilon, level.max_epsilon) if level else (None, 0)
        limitation = next(iter(self.run.problems), None)
        if max_value <= gate.limit:
            limitation = limitation or f"this run could show at most {max_value:.4g}."
        return GateResult.create(gate, value, limitation)
