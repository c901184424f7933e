"""Min-K%++ (Zhang et al., 2025), with the standardisation that SAMA's version of this baseline omits."""

from dataclasses import dataclass

lazy from torch import Tensor

from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.options import option
from mimir_dlm_plugin.core.query import Steps
from mimir_dlm_plugin.core.readout import TokenReadout, at_tokens
from mimir_dlm_plugin.probes import CoveringAttack, select_lowest_fraction


@dataclass(frozen=True)
class Standardised(TokenReadout):
    """The true token's log probability, in standard deviations of log p under p itself."""

    cache_name = "Standardised"

    def read(self, log_probs: Tensor, tokens: Tensor) -> Tensor:
        weighted_log_probs = log_probs.exp().mul_(log_probs)
        mean = weighted_log_probs.nansum(1)
        variance = weighted_log_probs.mul_(log_probs).nansum(1) - mean.square()
        return (at_tokens(log_probs, tokens) - mean) / variance.clamp_min(1e-12).sqrt()


@dataclass(frozen=True)
class MinKPlusPlus(CoveringAttack):
    """Min-K% on log probabilities standardised over the vocabulary."""

    name = "min_k++"
    k: float = option(0.2, "the fraction of tokens selected", low=0, high=1)

    def measure(self, doc: Document) -> Steps[float]:
        z_scores = yield from self.per_token(doc, Standardised())
        return float(select_lowest_fraction(z_scores, self.k).mean())
