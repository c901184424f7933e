"""ReCaLL (Xie et al., 2024).

The prefix is never masked or scored, and is truncated before the text is. Audited texts in the prefix are excluded from
this attack's evaluation; MIMIR scores them conditioned on themselves.
"""

from dataclasses import dataclass, replace
from typing import Self

from mimir_dlm_plugin.core.attack import Setup
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.options import option, prepared
from mimir_dlm_plugin.core.query import Steps
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.probes import CoveringAttack, concatenate_documents, divide_by_loss, together


@dataclass(frozen=True)
class ReCaLL(CoveringAttack):
    """The ratio of the loss given a non-member prefix to the unconditional loss."""

    name = "recall"
    num_shots: int = option(1, "non-members in the prefix", low=1, high=1024)
    nonmembers: str = option("", "a file of known non-members (default: the first audited texts)")
    prefix: Array = prepared()

    def prepare(self, setup: Setup) -> Self:
        return replace(self, prefix=concatenate_documents(setup.examples("nonmember", self.num_shots, self.nonmembers)))

    def measure(self, doc: Document) -> Steps[float]:
        unconditional_loss, conditional_loss = yield from together(self.loss(doc), self.loss(doc, prefix=self.prefix))
        return divide_by_loss(conditional_loss, unconditional_loss)
