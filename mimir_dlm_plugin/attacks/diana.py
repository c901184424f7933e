"""An approximation of Diana (arXiv 2612.31696), based on the paper's abstract.

Each token's gap is centred on the gap that the target's own distribution expects, and divided by the regularised
variance of the gap under that distribution. The abstract does not state the regulariser. Here it is a multiple of the
median variance over all audited tokens, so that it scales with the size of the weight update.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy import torch
lazy from torch import Tensor

from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.options import option
from mimir_dlm_plugin.core.query import Steps
from mimir_dlm_plugin.core.readout import at_tokens
from mimir_dlm_plugin.core.token_scores import TokenScore
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.probes import CoveringAttack, divide_by_loss
from mimir_dlm_plugin.readouts import PairReadout

# A gap variance below this value, in squared nats, is float32 rounding error.
_MIN_VARIANCE = 1e-8


@dataclass(frozen=True)
class GapMoments(PairReadout):
    """Four columns: the true token's gap, the gap's mean and variance under the target, and the reference's loss."""

    cache_name = "GapMoments"

    def compare(self, target: Tensor, reference: Tensor, tokens: Tensor) -> Tensor:
        losses = -at_tokens(reference, tokens)
        gaps = reference.neg_().add_(target)
        token_gaps, probabilities = at_tokens(gaps, tokens), target.exp_()
        means = (probabilities * gaps).nansum(1)
        variances = gaps.sub_(means[:, None]).square_().mul_(probabilities).nansum(1)
        return torch.stack([token_gaps, means, variances, losses], dim=1)


@dataclass(frozen=True)
class Diana(CoveringAttack):
    """An approximation of Diana: each gap is calibrated by its mean and variance under the target."""

    name = "diana"
    scale: str = option("variance", "the divisor of each gap", choices=("variance", "std"))
    regularization: float = option(1.0, "added to each variance, as a multiple of the median variance", low=0)
    centre: bool = option(True, "subtract the gap that the target expects")
    ratio: bool = option(True, "divide by the reference's loss, as ref:ratio=true does")

    def needs(self) -> Need:
        return Need.SAME_TOKENS | Need.BOTH_HEADS

    def measure(self, doc: Document) -> Steps[tuple[Array, Array]]:
        return doc.positions, (yield from self.per_token(doc, GapMoments()))

    def aggregate(self, values: Sequence[tuple[Array, Array]]) -> list[TokenScore]:
        median_variance = np.median(np.concatenate([moments[:, 2] for _, moments in values]))
        scores = []
        for positions, moments in values:
            gaps, means, variances, losses = moments.T
            variances = np.maximum(variances + self.regularization * median_variance, _MIN_VARIANCE)
            evidence = (gaps - self.centre * means) / (variances if self.scale == "variance" else np.sqrt(variances))
            scores.append(TokenScore(positions, evidence * (divide_by_loss(1, losses.mean()) if self.ratio else 1)))
        return scores
