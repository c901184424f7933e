"""Hides a query's masked tokens with the model's noise: its mask token, or random tokens."""

import numpy as np

from mimir_dlm_plugin.core.document import derive_seed
from mimir_dlm_plugin.core.query import Query
from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.core.types import Array


def apply_noise(query: Query, traits: Traits) -> Array:
    """Return a copy of `query.tokens` in which the positions `query.masked` are replaced.

    Random replacements depend only on the text's length and the set of masked positions. They therefore reveal nothing
    about the hidden tokens, and are equal for both models, in any batch and in any process.
    """
    tokens = query.tokens.copy()
    if not traits.random_token_count:
        tokens[query.masked] = traits.mask_id
        return tokens
    positions = np.unique(query.masked)
    rng = np.random.default_rng(derive_seed(len(tokens), positions.astype("<i4").tobytes()))
    tokens[positions] = rng.integers(traits.random_token_count, size=len(positions))
    return tokens
