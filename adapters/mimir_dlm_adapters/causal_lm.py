"""Left-to-right models that transformers ships, for comparison with diffusion models."""

from collections.abc import Mapping
from typing import Any

from mimir_dlm_adapters.masked_decoder import find_diffusion_architecture, has_mask_token
from mimir_dlm_plugin.adapter import causal_traits
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.traits import Hints, Traits
from mimir_dlm_plugin.stock import AutoAdapter, get_model_objective


class CausalLM(AutoAdapter):
    """Any left-to-right LM of transformers: GPT-2, Pythia, Llama, Qwen and others."""

    name = "causal_lm"

    @classmethod
    def recognises(cls, config: Mapping[str, Any], hints: Hints) -> bool:
        return get_model_objective(config) == "causal" and not has_mask_token(config, hints)

    def traits(self, tokenizer: Any) -> Traits:
        architecture = find_diffusion_architecture(self.config)
        if architecture or self.config.get("is_causal") is False:
            evidence = f"architectures=[{architecture!r}]" if architecture else "is_causal=False"
            raise AuditError(
                f"The config has the left-to-right model_type={self.config['model_type']!r}, but {evidence} indicates "
                "a diffusion model. Pass --mask_token_id, and the --shift_logits and --block_size used in training "
                "(Stable-DiffCoder: --mask_token_id 5 --block_size 4)."
            )
        if self.hints.block_size or self.hints.shift_logits is False:
            raise AuditError("--block_size and --shift_logits describe a masked model. Pass --mask_token_id too.")
        return causal_traits(tokenizer, self.config, self.get_context_length())

    def stock_settings(self) -> dict[str, Any]:
        settings = super().stock_settings()
        if settings.get("activation_function") == "gelu_new":
            # The same function, in one kernel instead of eight.
            settings["activation_function"] = "gelu_pytorch_tanh"
        return settings
