"""Parses --fail_above: a limit on one metric, so that an audit can stop a release."""

import re
from dataclasses import dataclass

from mimir_dlm_plugin.core.errors import AuditError

_NUMBER = r"(\d*\.?\d+(?:e-?\d+)?%?)"
_GATE = re.compile(rf"(?:(auc|auc_low|auc_high|epsilon|share|flagged|extracted|tpr@{_NUMBER})\s*[=:]\s*)?{_NUMBER}")


def _parse_number(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


@dataclass(frozen=True)
class Gate:
    metric: str
    limit: float
    fpr: float | None = None

    @classmethod
    def parse(cls, text: str) -> Gate:
        match = _GATE.fullmatch(text.strip().lower())
        if match is None:
            raise AuditError(
                f"--fail_above {text!r} is not METRIC=LIMIT. The metrics are auc, auc_low, auc_high and tpr@FPR; "
                "epsilon for `run`; share and flagged for `score`; and extracted for `extract`. For example: auc=0.6 "
                "or tpr@1%=0.05."
            )
        gate = cls(match[1] or "auc", _parse_number(match[3]), _parse_number(match[2]) if match[2] else None)
        if gate.metric not in ("epsilon", "flagged", "extracted") and max(gate.limit, gate.fpr or 0) >= 1:
            raise AuditError(f"--fail_above {text} could never fail: rates are below 1. Write 0.6 or 60%.")
        return gate


def parse_gates(text: str | None) -> list[Gate]:
    return [] if text is None else [Gate.parse(part) for part in text.split(",")]


def validate_gate_options(text: str | None, *, dry_run: bool) -> None:
    if parse_gates(text) and dry_run:
        raise AuditError("--dry_run computes no result, so it cannot pass --fail_above. Omit one of them.")
