"""The goldfish loss (Hans et al., 2024): a model cannot reproduce a token that its loss always omits."""

import numpy as np
from xxhash import xxh3_64_intdigest

from mimir_dlm_plugin.core.types import Array

# Short, so that a secret has the same tokens omitted in every record that contains it.
_CONTEXT_WIDTH = 4


def select_trained_tokens(tokens: Array, positions: Array, period: int | None) -> Array:
    """Return False for one position in `period`, chosen by a hash of the tokens that end at that position."""
    if period is None:
        return np.ones(len(positions), dtype=bool)
    contexts = (tokens[max(0, position + 1 - _CONTEXT_WIDTH) : position + 1] for position in positions.tolist())
    return np.array([xxh3_64_intdigest(context.astype("<i4").tobytes()) % period != 0 for context in contexts])
