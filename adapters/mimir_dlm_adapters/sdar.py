"""SDAR and TraDo: Qwen3 or Qwen3-MoE, denoised block by block."""

import re
from typing import ClassVar

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.stock import StockAdapter

_HUB_NAME = re.compile(r"JetLM(?:/|--)SDAR-[\d.]+B(?:-A\d+B)?-Chat(?:-b(\d+))?(?:/|$)")
_DEFAULT_HUB_BLOCK_SIZE = 4


class SDAR(StockAdapter):
    """SDAR's dense models and mixtures of experts."""

    name = "sdar"
    model_types: ClassVar = {"sdar": "qwen3", "sdar_moe": "qwen3_moe"}
    mask_spellings = ("<|MASK|>",)

    def block_size(self) -> int:
        if self.config.get("block_size"):
            return int(self.config["block_size"])
        for name in self.hints.names:
            if match := _HUB_NAME.search(name):
                return int(match[1] or _DEFAULT_HUB_BLOCK_SIZE)
        raise AuditError(
            f"The config has model_type={self.config['model_type']!r} and no block_size. "
            "Pass the block size used in training as --block_size."
        )
