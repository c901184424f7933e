"""EZ-MIA (arXiv 2601.12104), on the gaps from partition masks.

The score is P / (P + N), which gives the same ranking as the paper's P / N and is always finite. A text with no errors
ranks first; the released code ranks it last.
"""

from dataclasses import dataclass

import numpy as np
lazy from torch import Tensor

from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.query import Steps
from mimir_dlm_plugin.core.readout import TokenReadout, at_tokens
from mimir_dlm_plugin.probes import CoveringAttack, together


@dataclass(frozen=True)
class Missed(TokenReadout):
    """Whether another token is more probable than the true token."""

    cache_name = "Missed"

    def read(self, log_probs: Tensor, tokens: Tensor) -> Tensor:
        return (log_probs.amax(1) > at_tokens(log_probs, tokens)).float()


@dataclass(frozen=True)
class ErrorZone(CoveringAttack):
    """The positive fraction of the total absolute gap, at the positions that the target mispredicts."""

    name = "ez"

    def needs(self) -> Need:
        return Need.SAME_TOKENS

    def measure(self, doc: Document) -> Steps[float]:
        gaps, is_mispredicted = yield from together(self.gaps(doc), self.per_token(doc, Missed()))
        if not is_mispredicted.any():
            return 1.0
        total_absolute_gap = np.abs(gaps) @ is_mispredicted
        return float(gaps.clip(min=0) @ is_mispredicted / total_absolute_gap) if total_absolute_gap else 0.5
