"""DC-PDD (Zhang et al., 2024).

Token counts come from a user-supplied corpus and include every occurrence, as in the paper. MIMIR downloads C4 and
counts a token once per document.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mimir_dlm_plugin.core.attack import Setup
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.options import option, prepared
from mimir_dlm_plugin.core.query import Steps
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.probes import CoveringAttack, read_masks


@dataclass(frozen=True)
class DcPdd(CoveringAttack):
    """Token probabilities weighted by the tokens' surprisal in a corpus."""

    name = "dc_pdd"
    frequencies: str = option("", "a file of general text to count tokens in (required)")
    cap: float = option(0.01, "the maximum contribution of one token", low=0)
    surprisal: Array = prepared()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.frequencies:
            raise AuditError(
                "dc_pdd:frequencies is required and must be a corpus file. Pass --attack dc_pdd:frequencies=FILE."
            )

    def prepare(self, setup: Setup) -> Self:
        token_counts = np.ones(len(setup.pool[0].encoder.tokenizer))
        for doc in setup.read(self.frequencies):
            np.add.at(token_counts, doc.tokens, 1)
        return replace(self, surprisal=np.log(token_counts.sum() / token_counts))

    def measure(self, doc: Document) -> Steps[float]:
        positions = doc.scorable_positions if doc.causal else doc.positions
        if doc.causal:
            # Reading position 0 makes the engine prepend the start token, as in the paper.
            (log_probs,) = yield from read_masks(doc, [positions])
        else:
            log_probs = yield from self.per_token(doc)
        tokens, first_indices = np.unique(doc.tokens[positions], return_index=True)
        return float(np.minimum(np.exp(log_probs[first_indices]) * self.surprisal[tokens], self.cap).mean())
