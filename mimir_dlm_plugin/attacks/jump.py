"""An approximation of JUMP (Jun and No, arXiv 2607.16207), of which only the abstract was available.

The abstract specifies the method: jointly mask the positions where the reference is least confident, and average a
clipped gap. The selection rule, `mask_frac` and `clip` are this project's choices. The paper selects in one pass; a
masked model only copies its unmasked tokens, so confidence is measured here under partition masks.
"""

from dataclasses import dataclass

import numpy as np

from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.options import option
from mimir_dlm_plugin.core.query import REFERENCE, Steps
from mimir_dlm_plugin.probes import CoveringAttack, mask_gaps


@dataclass(frozen=True)
class Jump(CoveringAttack):
    """The mean clipped gap on one mask over the reference's least probable tokens (approximation)."""

    name = "jump"
    mask_frac: float = option(0.2, "the fraction of tokens masked", low=0, high=1)
    clip: float = option(1.0, "the bound on a token's gap, in nats", low=1e-6)

    def needs(self) -> Need:
        return Need.MASKING | Need.SAME_TOKENS

    def measure(self, doc: Document) -> Steps[float]:
        reference_log_probs = yield from self.per_token(doc, role=REFERENCE)
        mask_size = max(1, round(self.mask_frac * len(reference_log_probs)))
        selected_indices = np.argsort(reference_log_probs, kind="stable")[:mask_size]
        (gaps,) = yield from mask_gaps(doc, [doc.positions[np.sort(selected_indices)]])
        return float(gaps.clip(-self.clip, self.clip).mean())
