"""Loss (Yeom et al., 2018).

On a masked model this is the mean loss over masks that partition the text. SAMA's released baseline sums a noisy
estimate of the ELBO and does not divide by the length, which makes it weaker.
"""

from dataclasses import dataclass

from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.query import Steps
from mimir_dlm_plugin.probes import CoveringAttack


@dataclass(frozen=True)
class Loss(CoveringAttack):
    """The mean loss per token."""

    name = "loss"

    def measure(self, doc: Document) -> Steps[float]:
        return -(yield from self.loss(doc))
