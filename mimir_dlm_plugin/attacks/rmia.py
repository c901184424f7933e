"""RMIA (Zarifzadeh et al., 2024, arXiv 2312.03262), with the audited texts of both sets as the population.

A text's probability is the geometric mean of its tokens' probabilities. The paper tunes `a` for each data set. That
probability is far below 1, so a lower `a` makes the denominator nearly constant and the attack nearly equal to `loss`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mimir_dlm_plugin.core.options import option
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.reference_probes import ReferenceLogProbs, ReferenceSetAttack


@dataclass(frozen=True)
class RMIA(ReferenceSetAttack):
    """The fraction of the audited texts whose likelihood ratio to the references is below this text's."""

    name = "rmia"
    a: float = option(1.0, "offline, an IN model's probability is a * (an OUT model's) + 1 - a", low=0, high=1)
    gamma: float = option(1.0, "the factor by which a text's ratio must exceed another's", low=1)

    def aggregate(self, values: Sequence[ReferenceLogProbs]) -> Array:
        ratios = np.array([self._compute_ratio(value) for value in values])
        return np.searchsorted(np.sort(ratios), ratios / self.gamma) / len(ratios)

    def _compute_ratio(self, value: ReferenceLogProbs) -> float:
        out_probability = np.exp(value.out_models.mean(1)).mean()
        if self.online:
            in_probability = np.exp(value.in_models.mean(1)).mean()
        else:
            in_probability = self.a * out_probability + (1 - self.a)
        return np.exp(value.target.mean()) / ((in_probability + out_probability) / 2)
