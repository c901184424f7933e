"""Exact recovery of a span by greedy decoding."""

from dataclasses import dataclass

from mimir_dlm_plugin.core.extraction import ExtractionMethod, Span
from mimir_dlm_plugin.core.query import Steps
from mimir_dlm_plugin.readouts import GreedyDecoding


@dataclass(frozen=True)
class Greedy(ExtractionMethod):
    """Exact recovery by greedy decoding, in order of confidence for a diffusion model."""

    name = "greedy"

    def measure(self, span: Span, role: str) -> Steps[dict[str, float]]:
        positions = span.span_positions
        ((correct_count,),) = yield [span.create_query(role, GreedyDecoding(), positions, positions)]
        return {"recovered": float(correct_count == len(positions))}
