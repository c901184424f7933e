"""Min-K% (Shi et al., 2024). At least one token is selected; on a short text MIMIR selects none and returns NaN."""

from dataclasses import dataclass

from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.options import option
from mimir_dlm_plugin.core.query import Steps
from mimir_dlm_plugin.probes import CoveringAttack, select_lowest_fraction


@dataclass(frozen=True)
class MinK(CoveringAttack):
    """The mean log probability of the least likely tokens."""

    name = "min_k"
    k: float = option(0.2, "the fraction of tokens selected", low=0, high=1)

    def measure(self, doc: Document) -> Steps[float]:
        log_probs = yield from self.per_token(doc)
        return float(select_lowest_fraction(log_probs, self.k).mean())
