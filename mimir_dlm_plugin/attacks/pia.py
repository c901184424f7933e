"""PIA (Kong et al., 2024), as the SAMA paper adapts it from images to masked text."""

from dataclasses import dataclass

from mimir_dlm_plugin.core.attack import Attack
from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.options import option
from mimir_dlm_plugin.core.query import Query, Steps
from mimir_dlm_plugin.probes import random_mask


@dataclass(frozen=True)
class PIA(Attack):
    """The negated increase in loss at random positions when they are masked."""

    name = "pia"
    mask_frac: float = option(0.3, "the fraction of tokens masked", low=0, high=1)

    def needs(self) -> Need:
        return Need.MASKING

    def measure(self, doc: Document) -> Steps[float]:
        mask = random_mask(doc, round(self.mask_frac * len(doc.positions)), doc.random("pia"))
        masked_log_probs, unmasked_log_probs = yield [
            Query(doc.tokens, masked=mask, read=mask),
            Query(doc.tokens, read=mask),
        ]
        return float((masked_log_probs - unmasked_log_probs).mean())
