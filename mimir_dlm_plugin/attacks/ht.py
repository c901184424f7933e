"""HT-MIA (arXiv 2601.20885), on partition masks. It has at most 31 distinct scores, so many texts tie."""

from dataclasses import dataclass

import numpy as np

from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.options import option
from mimir_dlm_plugin.core.query import REFERENCE, Steps
from mimir_dlm_plugin.probes import CoveringAttack, together


@dataclass(frozen=True)
class HardTokens(CoveringAttack):
    """The fraction of the target's least probable tokens that have a positive gap."""

    name = "ht"
    k: float = option(0.2, "the fraction of tokens selected", low=0, high=1)
    min_tokens: int = option(20, "the minimum number of tokens selected", low=1)
    max_tokens: int = option(30, "the maximum number of tokens selected", low=1)

    def needs(self) -> Need:
        return Need.SAME_TOKENS

    def measure(self, doc: Document) -> Steps[float]:
        target_log_probs, reference_log_probs = yield from together(
            self.per_token(doc), self.per_token(doc, role=REFERENCE)
        )
        token_count = min(max(int(self.k * len(target_log_probs)), self.min_tokens), self.max_tokens)
        selected_indices = np.argsort(target_log_probs, kind="stable")[:token_count]
        return float(np.mean((target_log_probs > reference_log_probs)[selected_indices]))
