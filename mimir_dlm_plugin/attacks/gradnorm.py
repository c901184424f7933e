"""The gradient-norm attack (Wang et al., 2024), as MIMIR defines it, with the sign corrected.

Members have smaller gradients. On a masked model the norm is averaged over the partition masks.
"""

from dataclasses import dataclass

import numpy as np
lazy import torch

from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.query import Query, Steps
from mimir_dlm_plugin.core.readout import at_tokens
from mimir_dlm_plugin.probes import CoveringAttack, read_masks, sample_partition_masks
from mimir_dlm_plugin.readouts import Network, NetworkReadout


@dataclass(frozen=True)
class GradientNorm(NetworkReadout):
    """Each parameter tensor's largest absolute gradient of the mean loss, averaged over the tensors."""

    cache_name = "GradientNorm"
    pass_cost = 3

    def run(self, network: Network, query: Query) -> float:
        weights = [weight for weight in network.module.parameters() if weight.is_floating_point()]
        if any(weight.is_meta for weight in weights):
            raise AuditError(
                f"gradnorm requires every layer of {network.name} on a GPU, but --device_map offloads some layers."
            )
        previous_states = [(weight.requires_grad, weight.grad) for weight in weights]
        try:
            for weight in weights:
                weight.requires_grad_().grad = None
            with torch.enable_grad():
                for log_probs, tokens in network.log_probs(query):
                    (-at_tokens(log_probs, tokens).sum() / len(query.read)).backward()
            gradient_extrema = [
                torch.stack(weight.grad.aminmax()).cpu() for weight in weights if weight.grad is not None
            ]
            return float(torch.stack(gradient_extrema).float().abs().amax(1).mean())
        finally:
            for weight, (requires_grad, gradient) in zip(weights, previous_states, strict=True):
                weight.requires_grad_(requires_grad).grad = gradient


@dataclass(frozen=True)
class GradNorm(CoveringAttack):
    """The norm of the loss gradient. Each forward pass also requires a backward pass."""

    name = "gradnorm"

    def needs(self) -> Need:
        return Need.WEIGHTS

    def measure(self, doc: Document) -> Steps[float]:
        masks = [mask for repeat in range(self.repeats) for mask in sample_partition_masks(doc, self.masks, repeat)]
        norms = yield from read_masks(doc, masks, GradientNorm())
        return -float(np.mean(norms))
