"""SecMI (Duan et al., 2023), as the SAMA paper adapts it from images to masked text."""

from dataclasses import dataclass

import numpy as np

from mimir_dlm_plugin.core.attack import MAX_PASSES, Attack
from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.options import option
from mimir_dlm_plugin.core.query import Steps
from mimir_dlm_plugin.probes import random_mask, read_masks


@dataclass(frozen=True)
class SecMI(Attack):
    """The loss at mask rates from 0.1 to 0.8, weighted by 1/step."""

    name = "secmi"
    steps: int = option(5, "mask rates", low=1, high=MAX_PASSES)

    def needs(self) -> Need:
        return Need.MASKING

    def measure(self, doc: Document) -> Steps[float]:
        rng, length = doc.random("secmi"), len(doc.positions)
        masks = [random_mask(doc, round(rate * length), rng) for rate in np.linspace(0.1, 0.8, self.steps)]
        log_probs = yield from read_masks(doc, masks)
        return float(
            np.average(
                [step_log_probs.mean() for step_log_probs in log_probs], weights=1 / np.arange(1, self.steps + 1)
            )
        )
