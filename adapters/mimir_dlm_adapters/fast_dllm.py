"""Fast-dLLM v2: Qwen2, shifted and denoised block by block. A start token would shift the block boundaries."""

from typing import ClassVar

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.stock import StockAdapter


class FastDllm(StockAdapter):
    """Fast-dLLM v2."""

    name = "fast_dllm"
    model_types: ClassVar = {"Fast_dLLM_Qwen": "qwen2"}
    mask_spellings = ("|<MASK>|",)
    shifted = True

    def block_size(self) -> int:
        if not self.config.get("bd_size"):
            raise AuditError("The config has no bd_size. Pass the block size used in training as --block_size.")
        return int(self.config["bd_size"])
