"""Limits on the size of one batch and of one evaluation of the head."""

from dataclasses import dataclass
from typing import Self

import torch


@dataclass
class BatchLimits:
    """`max_tokens` and `max_head_rows` are halved after an out-of-memory error."""

    max_tokens: int
    max_head_rows: int
    max_readout_rows: int
    """On a CPU, few enough rows of logits to stay in the cache while every readout reads them."""
    max_sequences: int | None = None

    @classmethod
    def for_device(cls, device: torch.device, max_sequences: int | None = None) -> Self:
        return cls(2048, 512, 16, max_sequences) if device.type == "cpu" else cls(16384, 1024, 1024, max_sequences)
