"""LLaDA-MoE: Qwen3-MoE's layout, with router weights that are never renormalised."""

from collections.abc import Mapping
from typing import Any, ClassVar

from mimir_dlm_plugin.core.traits import Hints
from mimir_dlm_plugin.stock import StockAdapter


class LLaDAMoE(StockAdapter):
    """LLaDA-MoE-7B-A1B."""

    name = "llada_moe"
    model_types: ClassVar = {"llada": "qwen3_moe", "lladamoe": "qwen3_moe"}
    mask_spellings = ("<|mask|>",)

    @classmethod
    def recognises(cls, config: Mapping[str, Any], hints: Hints) -> bool:
        return super().recognises(config, hints) and "num_experts" in config

    def stock_settings(self) -> dict[str, Any]:
        settings = super().stock_settings()
        self.require(shared_expert_intermediate_size=0, moe_router_enable_expert_bias=False, clip_qkv=False)
        self.require(moe_router_score_function="softmax", norm_topk_prob=False, routed_scaling_factor=1)
        self.require(qk_layernorm=True, partial_rotary_factor=1, moe_layer_freq=[1] * settings["num_hidden_layers"])
        return {
            "rms_norm_eps": 1e-5,
            **settings,
            "moe_intermediate_size": settings["expert_intermediate_size"],
            "norm_topk_prob": False,
        }
