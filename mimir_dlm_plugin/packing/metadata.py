"""The offsets and shapes of the sequences in a packed batch, for the attention back ends."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

type LayerCallback = Callable[[Tensor], None]


@dataclass
class LayerCallbacks:
    """Functions that receive one sequence's hidden states or attention weights at each layer."""

    hidden: list[LayerCallback] = field(default_factory=list)
    attention: list[LayerCallback] = field(default_factory=list)


@dataclass
class SequenceGroup:
    """Adjacent sequences of one shape."""

    start: int
    token_count: int
    """The tokens that each sequence has in the batch, which excludes a shared prefix."""
    length: int
    """`InputSequence.length`."""
    prefix: slice | None
    """The batch's rows of the shared tokens: a causal model's prefix, or a block model's clean copy."""
    first_index: int
    """The index in `InputSequence.tokens` of each sequence's first token in this group."""
    callbacks: LayerCallbacks | None
    sequence_count: int = 1

    def list_spans(self) -> list[slice]:
        """Return each sequence's rows in the batch."""
        starts = range(self.start, self.start + self.sequence_count * self.token_count, self.token_count)
        return [slice(start, start + self.token_count) for start in starts]
