"""LLaDA-8B and LLaDA 1.5: Llama with renamed modules, with full attention."""

from collections.abc import Mapping
from typing import Any, ClassVar

from mimir_dlm_plugin.core.traits import Hints
from mimir_dlm_plugin.stock import StockAdapter

_LAYER_RENAMES = {
    "q_proj": "self_attn.q_proj",
    "k_proj": "self_attn.k_proj",
    "v_proj": "self_attn.v_proj",
    "attn_out": "self_attn.o_proj",
    "attn_norm": "input_layernorm",
    "ff_norm": "post_attention_layernorm",
    "ff_proj": "mlp.gate_proj",
    "up_proj": "mlp.up_proj",
    "ff_out": "mlp.down_proj",
}
_UNSUPPORTED_OPTIONS = (
    "alibi",
    "include_bias",
    "include_qkv_bias",
    "bias_for_layer_norm",
    "attention_layer_norm",
    "input_emb_norm",
    "scale_logits",
    "multi_query_attention",
    "clip_qkv",
)


class LLaDA(StockAdapter):
    """LLaDA-8B and LLaDA 1.5."""

    name = "llada"
    model_types: ClassVar = {"llada": "llama"}
    mask_spellings = ("<|mdm_mask|>",)
    renames: ClassVar = {
        "model.transformer.wte": "model.embed_tokens",
        "model.transformer.ln_f": "model.norm",
        "model.transformer.ff_out": "lm_head",
        **{
            f"model.transformer.blocks.{{}}.{source}": f"model.layers.{{}}.{target}"
            for source, target in _LAYER_RENAMES.items()
        },
    }

    @classmethod
    def recognises(cls, config: Mapping[str, Any], hints: Hints) -> bool:
        # LLaDA-MoE has the same model_type on the hub.
        return config.get("model_type") == "llada" and "d_model" in config

    def stock_settings(self) -> dict[str, Any]:
        self.require(block_type="llama", activation_type="silu", layer_norm_type="rms", block_group_size=1)
        self.require(rope=True, layer_norm_with_affine=True, **dict.fromkeys(_UNSUPPORTED_OPTIONS, False))
        settings = super().stock_settings()
        return {
            "vocab_size": settings.get("embedding_size") or settings["vocab_size"],
            "hidden_size": settings["d_model"],
            "intermediate_size": settings.get("mlp_hidden_size") or settings["mlp_ratio"] * settings["d_model"],
            "num_hidden_layers": settings["n_layers"],
            "num_attention_heads": settings["n_heads"],
            "num_key_value_heads": settings.get("n_kv_heads") or settings["n_heads"],
            "max_position_embeddings": settings["max_sequence_length"],
            "rope_theta": settings["rope_theta"],
            "rms_norm_eps": settings["rms_norm_eps"],
            "tie_word_embeddings": settings["weight_tying"],
        }
