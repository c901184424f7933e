"""Con-ReCall (Wang et al., 2025). The texts of both prefixes are excluded from this attack's evaluation.

The paper tunes `gamma` on the test labels. Here it is fixed and defaults to 1, as in SAMA's baseline.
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
class ConReCaLL(CoveringAttack):
    """The loss given a non-member prefix, compared with the loss given a member prefix."""

    name = "con_recall"
    num_shots: int = option(1, "texts in each prefix", low=1, high=1024)
    gamma: float = option(1.0, "the weight of the member prefix", low=0, high=100)
    members: str = option("", "a file of known members (default: the first audited texts)")
    nonmembers: str = option("", "a file of known non-members (default: the first audited texts)")
    prefixes: tuple[Array, Array] = prepared()

    def prepare(self, setup: Setup) -> Self:
        nonmember_prefix = concatenate_documents(setup.examples("nonmember", self.num_shots, self.nonmembers))
        member_prefix = concatenate_documents(setup.examples("member", self.num_shots, self.members))
        return replace(self, prefixes=(nonmember_prefix, member_prefix))

    def measure(self, doc: Document) -> Steps[float]:
        unconditional_loss, nonmember_prefix_loss, member_prefix_loss = yield from together(
            self.loss(doc), *(self.loss(doc, prefix=prefix) for prefix in self.prefixes)
        )
        return divide_by_loss(nonmember_prefix_loss - self.gamma * member_prefix_loss, unconditional_loss)
