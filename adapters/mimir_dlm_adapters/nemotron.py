"""Nemotron-Labs-Diffusion: Ministral 3 with renamed modules, trained in one of three paradigms."""

from dataclasses import replace
from typing import Any, ClassVar

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.stock import StockAdapter

_BIDIRECTIONAL, _BLOCK_DIFFUSION = "bidirectional", "block_diff"
_PARADIGMS = (_BIDIRECTIONAL, _BLOCK_DIFFUSION, "autoregressive")
_DEFAULT_BLOCK_SIZE = 32


class NemotronDiffusion(StockAdapter):
    """Nemotron-Labs-Diffusion, with full attention, in blocks, and left to right."""

    name = "nemotron_diffusion"
    model_types: ClassVar = {"nemotron_labs_diffusion": "ministral3"}
    renames: ClassVar = {"encoder": "model", "diffusion_head": "lm_head"}

    @property
    def paradigm(self) -> str:
        return str(self.config.get("dlm_paradigm", _BIDIRECTIONAL))

    def stock_settings(self) -> dict[str, Any]:
        if self.paradigm not in _PARADIGMS:
            raise AuditError(
                f"The config has dlm_paradigm={self.paradigm!r}, but the {self.name} adapter supports only "
                f"{', '.join(_PARADIGMS)}."
            )
        self.require(sliding_window=None)
        # The stock class's default padding id would stop the gradient of that embedding row.
        return {"pad_token_id": None} | super().stock_settings()

    def block_size(self) -> int:
        return self._get_configured_block_size() if self.paradigm == _BLOCK_DIFFUSION else 0

    def traits(self, tokenizer: Any) -> Traits:
        traits, hints = super().traits(tokenizer), self.hints
        if hints.shift_logits and hints.block_size:
            raise AuditError(
                f"--shift_logits selects the autoregressive paradigm and --block_size {hints.block_size} selects "
                "block diffusion. Pass only one of them."
            )
        if hints.shift_logits:
            return replace(traits, has_causal_mode=True).to_causal()
        # A LoRA has its base's dlm_paradigm, whatever its trainer selected, so the other paradigms are audited too.
        return replace(
            traits,
            is_clean_copy_causal=True,
            has_causal_mode=True,
            alternative_block_size=0 if traits.block_size else self._get_configured_block_size(),
        )

    def _get_configured_block_size(self) -> int:
        return int(self.config.get("block_size") or _DEFAULT_BLOCK_SIZE)
