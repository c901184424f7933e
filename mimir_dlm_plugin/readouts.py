"""Readouts: reductions that run on the model's device, so that only small arrays are copied to the host.

A readout is a frozen dataclass. The cache key of a plugin's readout consists of its class, its fields and its
source code. Neither this module nor an attack imports torch eagerly, so that `mimir-dlm list` starts quickly.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from mimir_dlm_plugin.core.readout import LogProb, Readout, TokenReadout, at_tokens

# Not lazy: a protocol evaluates its annotations, which would import torch.
if TYPE_CHECKING:
    from torch import Tensor, nn

    from mimir_dlm_plugin.core.document import TextEncoder
    from mimir_dlm_plugin.core.query import Query

__all__ = [
    "AttentionReadout",
    "Entropy",
    "GreedyDecoding",
    "HiddenReadout",
    "LayerReadout",
    "LogProb",
    "Network",
    "NetworkReadout",
    "PairReadout",
    "Readout",
    "TokenReadout",
    "TopTokens",
    "at_tokens",
]


class PairReadout(Readout, ABC):
    """Computes one result per read position from both models' distributions. Requires `Need.BOTH_HEADS`."""

    @abstractmethod
    def compare(self, target: Tensor, reference: Tensor, tokens: Tensor) -> Tensor:
        """Reduce the two models' log probabilities, each (rows, vocabulary). Both may be overwritten."""

    def with_heads(self, target: Sequence[Tensor], reference: Sequence[Tensor]) -> PairReadout:
        """Return the readout to use for this pair of models.

        Each argument is a model's (vocabulary, width) output matrix, followed by any LoRA matrices of that layer.
        """
        return self


class LayerReadout(Readout, ABC):
    """Computes one result per forward pass by reducing over layers. The results of a text's windows are averaged."""

    @abstractmethod
    def step(self, state: Any, layer: Tensor, text: slice) -> Any:
        """Accumulate one layer into `state`, which is initially None. `text` is the slice of the query's tokens."""

    def finish(self, state: Any) -> Tensor:
        return state


class HiddenReadout(LayerReadout):
    """Receives the embeddings, then each layer's output: (length, width). Requires `Need.HIDDEN_STATES`."""


class AttentionReadout(LayerReadout):
    """Receives each layer's attention: (heads, queries, keys). Requires `Need.ATTENTION`."""


class Network(Protocol):
    """The interface of a loaded model that `NetworkReadout.run` receives."""

    name: str
    module: nn.Module
    encoder: TextEncoder

    def log_probs(self, query: Query) -> Iterator[tuple[Tensor, Tensor]]:
        """For each window, yield the log probabilities at the read positions and the true tokens."""


class NetworkReadout(Readout, ABC):
    """Calls the model directly, for example to compute gradients. Its passes are neither batched nor shared."""

    @abstractmethod
    def run(self, network: Network, query: Query) -> Any:
        """Return a number or an array."""


@dataclass(frozen=True)
class GreedyDecoding(Readout):
    """Decodes the `read` positions, and returns [the number of correct tokens before the first wrong one].

    A diffusion model fills one position per pass: the most confident one of the first unfinished block. The other
    `masked` positions stay masked. The positions must be in one window of the model's context.
    """

    cache_name = "GreedyDecoding"


@dataclass(frozen=True)
class Entropy(TokenReadout):
    """The entropy of the prediction, in nats."""

    cache_name = "Entropy"

    def read(self, log_probs: Tensor, tokens: Tensor) -> Tensor:
        return -log_probs.exp().mul_(log_probs).nansum(1)


@dataclass(frozen=True)
class TopTokens(TokenReadout):
    """The `count` most probable token ids, in descending order of probability."""

    cache_name = "TopTokens"
    count: int = 1

    def read(self, log_probs: Tensor, tokens: Tensor) -> Tensor:
        return log_probs.topk(min(self.count, log_probs.shape[1])).indices
