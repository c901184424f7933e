"""Window-based comparison (arXiv 2601.02751), on the gaps from partition masks.

Widths greater than the text's length are skipped; a one-token text uses a width of 1.
"""

from dataclasses import dataclass

import numpy as np

from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.query import Steps
from mimir_dlm_plugin.probes import CoveringAttack

WINDOW_WIDTHS = (2, 3, 4, 6, 9, 13, 18, 25, 32, 40)


@dataclass(frozen=True)
class WBC(CoveringAttack):
    """The fraction of sliding windows whose gaps have a positive sum."""

    name = "wbc"

    def needs(self) -> Need:
        return Need.SAME_TOKENS

    def measure(self, doc: Document) -> Steps[float]:
        gaps = yield from self.gaps(doc)
        cumulative_gaps = np.concatenate([[0], gaps.cumsum()])
        widths = [width for width in WINDOW_WIDTHS if width <= len(gaps)] or [1]
        return float(np.mean([np.mean(cumulative_gaps[width:] > cumulative_gaps[:-width]) for width in widths]))
