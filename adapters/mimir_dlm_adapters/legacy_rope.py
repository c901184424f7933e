"""The entry "default" of the RoPE initialiser table, which transformers 5 removed and older model code looks up."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


@contextlib.contextmanager
def register_default_rope() -> Iterator[None]:
    """Provide the entry while a network is constructed. An entry that the caller registered is kept."""
    registered = ROPE_INIT_FUNCTIONS.setdefault("default", _compute_inverse_frequencies)
    try:
        yield
    finally:
        if registered is _compute_inverse_frequencies:
            ROPE_INIT_FUNCTIONS.pop("default", None)


def _compute_inverse_frequencies(config: Any, device: Any = None, seq_len: Any = None) -> tuple[Tensor, float]:
    """Return theta ** (-2i / d) for each pair i of the d rotated channels, and the scale of cos and sin."""
    parameters = vars(config) | (getattr(config, "rope_parameters", None) or {})
    head_width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rotated_width = int(head_width * (parameters.get("partial_rotary_factor") or 1))
    exponents = torch.arange(0, rotated_width, 2, dtype=torch.float32, device=device) / rotated_width
    return 1 / parameters["rope_theta"] ** exponents, 1.0
