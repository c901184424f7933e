"""Token-level InfoRMIA (Tao and Shokri, 2025), on partition masks, with one reference and the mean over tokens."""

from dataclasses import dataclass

lazy from torch import Tensor

from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.query import Steps
from mimir_dlm_plugin.core.readout import at_tokens
from mimir_dlm_plugin.probes import CoveringAttack
from mimir_dlm_plugin.readouts import PairReadout


@dataclass(frozen=True)
class InformationGain(PairReadout):
    """The true token's gap, plus KL(reference, target) over the vocabulary."""

    cache_name = "InformationGain"

    def compare(self, target: Tensor, reference: Tensor, tokens: Tensor) -> Tensor:
        gaps = target.sub_(reference)
        return at_tokens(gaps, tokens) - reference.exp_().mul_(gaps).nansum(1)


@dataclass(frozen=True)
class InfoRMIA(CoveringAttack):
    """The true token's gap minus the expected gap under the reference's distribution."""

    name = "informia"

    def needs(self) -> Need:
        return Need.SAME_TOKENS | Need.BOTH_HEADS

    def measure(self, doc: Document) -> Steps[float]:
        gains = yield from self.per_token(doc, InformationGain())
        return float(gains.mean())
