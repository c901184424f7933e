"""An approximation of Q-Skew (Zhai et al., arXiv 2609.00873), of which only summaries were available.

They specify the cyclic masks, the formula, the two quantiles and the bandwidth. The Gaussian weights are this project's
choice, as is `rounds=5`, which is closest to the paper's 16 steps.
"""

from dataclasses import dataclass

import numpy as np

from mimir_dlm_plugin.core.attack import Attack
from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.options import option
from mimir_dlm_plugin.core.query import Steps
from mimir_dlm_plugin.probes import mask_gaps, sample_partition_masks


@dataclass(frozen=True)
class QSkew(Attack):
    """The quantile-weighted skewness of the token gaps (approximation)."""

    name = "qskew"
    rounds: int = option(5, "partitions of the text", low=1, high=64)
    masks: int = option(3, "masks in a partition; the paper's rate is 0.35", low=1, high=64)
    quantile: float = option(0.15, "the weights peak at this quantile and at 1 - quantile", low=0, high=0.5)
    bandwidth: float = option(0.1, "the width of each peak", low=0.02)

    def needs(self) -> Need:
        return Need.MASKING | Need.SAME_TOKENS

    def measure(self, doc: Document) -> Steps[float]:
        masks = [mask for repeat in range(self.rounds) for mask in sample_partition_masks(doc, self.masks, repeat)]
        gaps = np.sort(np.concatenate((yield from mask_gaps(doc, masks))))
        ranks = (np.arange(len(gaps)) + 0.5) / len(gaps)
        peaks = np.array([[self.quantile], [1 - self.quantile]])
        weights = np.exp(-0.5 * ((ranks - peaks) / self.bandwidth) ** 2).sum(axis=0)
        return float(np.average(gaps - np.median(gaps), weights=weights) / max(gaps.std(), 1e-3))
