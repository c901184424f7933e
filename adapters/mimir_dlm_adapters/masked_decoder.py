"""A masked diffusion model whose checkpoint has the model_type of a stock decoder."""

import re
from collections.abc import Mapping
from typing import Any

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.traits import Hints
from mimir_dlm_plugin.stock import AutoAdapter, get_model_objective

_BLOCK_SIZE_KEYS = ("block_size", "bd_size")
# DiffLlama is a left-to-right model with differential attention.
_DIFFUSION_ARCHITECTURE = re.compile(r"(?i:diff(?!llama))|DL?LM")


class DeclaredMasked(AutoAdapter):
    """A stock decoder with a mask token, from its config or --mask_token_id, run with full or block attention."""

    name = "declared"

    @classmethod
    def recognises(cls, config: Mapping[str, Any], hints: Hints) -> bool:
        return get_model_objective(config) == "causal" and has_mask_token(config, hints)

    def block_size(self) -> int:
        for key in _BLOCK_SIZE_KEYS:
            if self.config.get(key):
                return int(self.config[key])
        if architecture := find_diffusion_architecture(self.config):
            evidence, alternative = f"architectures=[{architecture!r}]", ""
        elif self.config.get("mask_token_id") is not None and self.config.get("is_causal") is not False:
            evidence = f"mask_token_id={self.config['mask_token_id']}"
            alternative = " For a left-to-right model, remove mask_token_id from config.json."
        else:
            return 0
        raise AuditError(
            f"The config has {evidence}, which indicates a masked diffusion model, but no block_size. Pass "
            "--block_size: the block size used in training (32 in dFactory's recipes, 4 for Stable-DiffCoder), "
            f"or 0 for full attention.{alternative}"
        )

    def stock_settings(self) -> dict[str, Any]:
        # A packed batch defines its attention pattern. Any other class reads `is_causal` from the config.
        return super().stock_settings() | ({} if self.packs else {"is_causal": False})


def has_mask_token(config: Mapping[str, Any], hints: Hints) -> bool:
    return hints.mask_token_id is not None or config.get("mask_token_id") is not None


def find_diffusion_architecture(config: Mapping[str, Any]) -> str | None:
    """Return the entry of `architectures` that names a diffusion model, such as Qwen3ForBDLM."""
    for architecture in config.get("architectures") or ():
        if _DIFFUSION_ARCHITECTURE.search(architecture):
            return str(architecture)
    return None
