"""The transformers classes that run on packed batches, and the paths of their submodules."""

from typing import NamedTuple


class ArchitectureSpec(NamedTuple):
    """Paths are relative to `network.base_model`, except `head_transform`, which is relative to the network."""

    layer_class: str
    """A class in `stock.layers`."""
    layers: str
    embeddings: str
    final_norm: str | None = None
    position_embeddings: str | None = None
    """A table of absolute positions, if `embeddings` does not include one."""
    head_transform: tuple[str, ...] = ()
    """The modules between the last hidden state and the output embeddings. "gelu" stands for the activation."""


_DECODER = ArchitectureSpec("DecoderLayer", "layers", "embed_tokens", "norm")
_BERT = ArchitectureSpec("BertLayer", "encoder.layer", "embeddings", head_transform=("cls.predictions.transform",))
_ROBERTA = _BERT._replace(head_transform=("lm_head.dense", "gelu", "lm_head.layer_norm"))

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "qwen3_moe"), _DECODER),
    "ministral3": _DECODER._replace(layer_class="Ministral3Layer"),
    "glm4_moe": _DECODER._replace(layer_class="Glm4MoeLayer"),
    "bert": _BERT,
    **dict.fromkeys(("roberta", "xlm-roberta"), _ROBERTA),
    "modernbert": ArchitectureSpec("ModernBertLayer", "layers", "embeddings", "final_norm", head_transform=("head",)),
    "gpt2": ArchitectureSpec("GPT2Layer", "h", "wte", "ln_f", position_embeddings="wpe"),
    "gpt_neox": ArchitectureSpec("GPTNeoXLayer", "layers", "embed_in", "final_layer_norm"),
}
