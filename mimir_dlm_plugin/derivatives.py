"""The contract of white-box readouts: statistics over a sample of texts, and derivatives along a direction."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from mimir_dlm_plugin.core.query import Query
from mimir_dlm_plugin.core.readout import Readout

if TYPE_CHECKING:
    from torch import Tensor

# Relative to the mean eigenvalue.
_ROUNDING_MARGIN = 1e-4


class LinearLayer(NamedTuple):
    name: str
    output_width: int
    input_width: int
    is_head: bool
    """Whether its outputs are the logits."""


class Direction(NamedTuple):
    """A direction for one layer's (outputs, inputs) matrix: `left @ right`, or `left` alone if `right` is None."""

    left: Tensor
    right: Tensor | None = None


class SecondMoments(NamedTuple):
    """The diagonal blocks of one layer's uncentred second moments, each (blocks, block width, block width)."""

    inputs: Tensor
    """The mean over rows, with each row weighted by the norm of its output gradient."""
    gradients: Tensor
    """Of the log probabilities with respect to the layer's output, per token read. A head's blocks have width 1."""
    mean_input: Tensor
    """A vector, with the weights of `inputs`."""

    def predict_variance(self, direction: Direction) -> float:
        """Return the mean square of a token's derivative along `direction`, if inputs and gradients are independent."""
        left, right = direction
        weighted = _multiply_by_definite_blocks(self.gradients, left)
        if right is None:
            return float((weighted * _multiply_by_definite_blocks(self.inputs, left.T).T).sum())
        return float((left.T @ weighted * (right @ _multiply_by_definite_blocks(self.inputs, right.T))).sum())


def _multiply_by_definite_blocks(blocks: Tensor, matrix: Tensor) -> Tensor:
    """Rounding can make an eigenvalue of a singular moment negative."""
    return multiply_blocks(blocks, matrix) + _ROUNDING_MARGIN * blocks.diagonal(dim1=1, dim2=2).mean() * matrix


def multiply_blocks(blocks: Tensor, matrix: Tensor) -> Tensor:
    """Multiply `matrix` from the left by the block-diagonal matrix that has these `blocks`."""
    return (blocks @ matrix.unflatten(0, blocks.shape[:2])).flatten(0, 1)


class QuerySample:
    """The queries over which second moments are computed. Their readouts and roles are ignored."""

    def __init__(self, queries: Iterable[Query]) -> None:
        self.queries = tuple(queries)
        hasher = hashlib.sha256()
        for query in self.queries:
            arrays = (query.tokens, query.masked, query.read, query.prefix, query.turn_boundaries)
            hasher.update(repr((query.is_framed, [len(array) for array in arrays])).encode())
            hasher.update(b"".join(array.astype("<i4").tobytes() for array in arrays))
        self.digest = hasher.hexdigest()

    def __repr__(self) -> str:
        return f"QuerySample({self.digest})"


@dataclass(frozen=True)
class DerivativeReadout(Readout, ABC):
    """For each read position, the derivative of the target's log probability along a direction in weight space.

    The engine scales the direction so that the derivatives' mean square is about 1. Requires `Need.WEIGHT_UPDATE`.
    """

    pass_cost = 2
    step: ClassVar[float] = 0.15
    """The central difference's typical change of a log probability, in nats: far above bfloat16's rounding error."""
    max_block_width: ClassVar[int] = 1024
    sample: QuerySample

    @abstractmethod
    def select_layers(self, layers: Sequence[LinearLayer]) -> Sequence[LinearLayer]:
        """Choose among the layers in which target and reference differ, which are in the order of execution."""

    @abstractmethod
    def compute_direction(
        self, layer: LinearLayer, update: Tensor, matrix: Tensor, moments: SecondMoments
    ) -> Direction:
        """`matrix` and `moments` are the reference's, and `update` is the target's matrix minus `matrix`.

        All tensors are float32 and on the layer's device.
        """
