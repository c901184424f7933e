"""dllm's conversions of Qwen3, Qwen2 and Llama. Their configs do not record the attention pattern."""

import re
from typing import ClassVar

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.stock import StockAdapter

_HUB_NAME = re.compile(r"(?:Qwen3-0\.6B|Qwen2\.5-Coder-0\.5B-Instruct)-diffusion-(mdlm|bd3lm)-v0\.1", re.IGNORECASE)


class Dllm(StockAdapter):
    """dllm's a2d Qwen3, Qwen2 and Llama, with full or block attention."""

    name = "dllm"
    model_types: ClassVar = {"a2d-qwen3": "qwen3", "a2d-qwen2": "qwen2", "a2d-llama": "llama"}
    mask_spellings = ("<|mask|>",)

    def block_size(self) -> int:
        for name in self.hints.names:
            if match := _HUB_NAME.search(name):
                return 32 if match[1].lower() == "bd3lm" else 0
        raise AuditError(
            f"The config has model_type={self.config['model_type']!r}, which does not distinguish full from block "
            "attention. Pass --block_size: 0 for mdlm, or the block size (32 by default) for bd3lm."
        )
