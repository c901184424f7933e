"""Lowercase (Carlini et al., 2021), as the difference of mean losses that the SAMA paper uses."""

from dataclasses import dataclass

from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.query import Steps
from mimir_dlm_plugin.probes import CoveringAttack, together


@dataclass(frozen=True)
class Lowercase(CoveringAttack):
    """The increase in loss when the text is converted to lower case."""

    name = "lowercase"

    def measure(self, doc: Document) -> Steps[float]:
        lowercase_document = doc.rewrite([response.lower() for response in doc.responses])
        original_loss, lowercase_loss = yield from together(self.loss(doc), self.loss(lowercase_document))
        return lowercase_loss - original_loss
