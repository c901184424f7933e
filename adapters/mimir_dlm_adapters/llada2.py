"""LLaDA2: GLM-4-MoE with a fused QKV projection, denoised in blocks. LLaDA2.2 also selects experts per block."""

from dataclasses import replace
from typing import Any, ClassVar

lazy import torch

from mimir_dlm_plugin.adapter import Weights
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.stock import StockAdapter

_LAYER_RENAMES = {
    "attention.query_key_value": "self_attn.query_key_value",
    "attention.dense": "self_attn.o_proj",
    "attention.query_layernorm": "self_attn.q_norm",
    "attention.key_layernorm": "self_attn.k_norm",
    "mlp.gate.expert_bias": "mlp.gate.e_score_correction_bias",
}
_FUSED_PROJECTION, _SPLIT_PROJECTIONS = "query_key_value", ("q_proj", "k_proj", "v_proj")
_DEFAULT_BLOCK_SIZE = 32


class LLaDA2(StockAdapter):
    """LLaDA2.0, 2.1 and 2.2, mini and flash."""

    name = "llada2"
    model_types: ClassVar = dict.fromkeys(("llada2_moe", "llada21_moe", "llada2_moe_veomni"), "glm4_moe")
    mask_spellings = ("<|mask|>",)
    renames: ClassVar = {
        "model.word_embeddings": "model.embed_tokens",
        **{f"model.layers.{{}}.{source}": f"model.layers.{{}}.{target}" for source, target in _LAYER_RENAMES.items()},
    }

    @property
    def has_block_routing(self) -> bool:
        return self.config.get("expert_capacity") is not None

    def block_size(self) -> int:
        return int(self.config["block_size"]) if self.has_block_routing else _DEFAULT_BLOCK_SIZE

    def traits(self, tokenizer: Any) -> Traits:
        traits = super().traits(tokenizer)
        if not self.has_block_routing:
            return traits
        if traits.block_size % self.block_size():
            raise AuditError(
                f"The config has expert_capacity={self.config['expert_capacity']}, so experts are selected for blocks "
                f"of block_size={self.block_size()} tokens. --block_size must be a multiple of that, "
                f"not {traits.block_size}."
            )
        # The router is defined only for complete blocks, and padding takes part in the selection of experts.
        candidate_ids = (self.config.get("pad_token_id"), tokenizer.pad_token_id, tokenizer.eos_token_id)
        padding_id = next((token_id for token_id in candidate_ids if token_id is not None), None)
        if padding_id is None:
            raise AuditError("Block routing needs a padding token. Set pad_token_id in config.json.")
        return replace(traits, block_padding_id=padding_id)

    def stock_settings(self) -> dict[str, Any]:
        self.require(use_bias=False, use_qkv_bias=False, norm_head=False, use_sliding_window=False)
        self.require(score_function="sigmoid", norm_topk_prob=True)
        settings = super().stock_settings()
        settings.pop("sliding_window", None)
        return {
            "use_qk_norm": True,
            "head_dim": settings["hidden_size"] // settings["num_attention_heads"],
            **settings,
            "n_routed_experts": settings["num_experts"],
            "n_shared_experts": settings["num_shared_experts"],
            # The authors' router does not normalise the weight of a single expert.
            "norm_topk_prob": settings["num_experts_per_tok"] > 1,
            "attention_bias": False,
            **(self._get_block_routing_settings() if self.has_block_routing else {}),
        }

    def _get_block_routing_settings(self) -> dict[str, int]:
        capacity, minimum, maximum = (
            self.config[key] for key in ("expert_capacity", "num_experts_per_tok", "num_experts")
        )
        if not minimum <= capacity <= maximum:
            raise AuditError(
                f"The config has expert_capacity={capacity}, which must be between num_experts_per_tok={minimum} "
                f"and num_experts={maximum}."
            )
        # Block routing replaces the expert groups.
        return {"routing_block_size": self.block_size(), "n_group": 1, "topk_group": 1}

    def to_stock(self, weights: Weights) -> Weights:
        settings, stock_weights = self.stock_settings(), super().to_stock(weights)
        head_counts = (settings["num_attention_heads"], *[settings["num_key_value_heads"]] * 2)
        row_counts = [head_count * settings["head_dim"] for head_count in head_counts]
        for name in [name for name in stock_weights if _FUSED_PROJECTION in name]:
            fused = stock_weights.pop(name)
            # The three projections share a LoRA's A matrix. Its B matrix is split by rows, like the weight.
            parts = [fused] * 3 if "lora_A" in name else fused.split(row_counts)
            for projection, part in zip(_SPLIT_PROJECTIONS, parts, strict=True):
                stock_weights[name.replace(_FUSED_PROJECTION, projection)] = part.clone()
        _fuse_stacked_experts(stock_weights)
        return stock_weights

    def from_stock(self, weights: Weights) -> Weights:
        query_projection = _SPLIT_PROJECTIONS[0]
        for name in [name for name in weights if query_projection in name]:
            parts = [weights.pop(name.replace(query_projection, projection)) for projection in _SPLIT_PROJECTIONS]
            weights[name.replace(query_projection, _FUSED_PROJECTION)] = torch.cat(parts)
        return super().from_stock(weights)


def _fuse_stacked_experts(weights: Weights) -> None:
    """dFactory stores each projection of all experts as one (experts, outputs, inputs) tensor."""
    for gate_name in [name for name in weights if name.endswith(".mlp.experts.gate_proj")]:
        prefix = gate_name.removesuffix("gate_proj")
        if f"{prefix}up_proj" in weights:
            weights[f"{prefix}gate_up_proj"] = torch.cat(
                [weights.pop(gate_name), weights.pop(f"{prefix}up_proj")], dim=1
            )
