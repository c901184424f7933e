"""The reference attack (Carlini et al., 2021), as MIMIR defines it; `ratio` gives SAMA's Ratio baseline.

Each model uses its tokenizer. Models with a compatible vocabulary also use the same masks.
"""

from dataclasses import dataclass

from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.options import option
from mimir_dlm_plugin.core.query import REFERENCE, Steps
from mimir_dlm_plugin.core.token_scores import TokenScore
from mimir_dlm_plugin.probes import CoveringAttack, divide_by_loss, together


@dataclass(frozen=True)
class Ref(CoveringAttack):
    """The reference model's loss minus the target's."""

    name = "ref"
    keyed_by_reference = True
    ratio: bool = option(False, "divide the losses instead")

    def needs(self) -> Need:
        return Need.REFERENCE

    def measure(self, doc: Document) -> Steps[float]:
        reference_document = doc.under(REFERENCE)
        if reference_document is doc and not self.ratio:
            return TokenScore(doc.positions, (yield from self.gaps(doc)))
        target_loss, reference_loss = yield from together(self.loss(doc), self.loss(reference_document, REFERENCE))
        return divide_by_loss(reference_loss, target_loss) if self.ratio else reference_loss - target_loss
