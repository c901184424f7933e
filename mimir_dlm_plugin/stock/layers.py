"""The layers of transformers' classes, split at the attention call, over their own submodules.

`project` and `finish` treat each row independently, so they can be applied to any subset of a batch's rows. The
exception is a layer with `routing_block_size`. All tensors have a leading batch dimension of 1.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

type Heads = tuple[Tensor, Tensor, Tensor]
"""Query, key and value, each (1, tokens, heads, head width)."""


class Rotation(NamedTuple):
    """Rotary position embeddings, each (1, tokens, rotated width), and their (1, tokens) positions."""

    cos: Tensor
    sin: Tensor
    positions: Tensor


class PackedLayer(nn.Module, ABC):
    routing_block_size = 0
    """If positive, `finish` needs all rows of the batch, and takes their positions as a further argument."""

    def __init__(self, layer: Any, scale: float, window: int | None = None, rotation_key: str = "") -> None:
        super().__init__()
        self.layer, self.scale, self.window, self.rotation_key = layer, scale, window, rotation_key

    def forward(self, run_layer: Callable[..., Tensor], *inputs: Any) -> Tensor:
        """Return `run_layer(self, *inputs)`. FSDP gathers the layer's weights for the duration of this call."""
        return run_layer(self, *inputs)

    @abstractmethod
    def project(self, states: Tensor, rotation: Any) -> Heads:
        """Compute the input of attention."""

    @abstractmethod
    def finish(self, states: Tensor, attended: Tensor) -> Tensor:
        """Compute the layer's output from its input and the (1, tokens, width) output of attention."""


class DecoderLayer(PackedLayer):
    """Llama and its descendants, with optional norms on the query and key heads."""

    def __init__(self, layer: Any, config: Any) -> None:
        attention = layer.self_attn
        window = getattr(
            config if config.model_type in ("mistral", "ministral3") else attention, "sliding_window", None
        )
        super().__init__(layer, attention.scaling, window)
        self.input_norm = fuse_rms_norm(layer.input_layernorm)
        self.mlp_norm = fuse_rms_norm(layer.post_attention_layernorm)
        self.query_norm = fuse_rms_norm(getattr(attention, "q_norm", nn.Identity()))
        self.key_norm = fuse_rms_norm(getattr(attention, "k_norm", nn.Identity()))

    def project(self, states: Tensor, rotation: Rotation) -> Heads:
        attention, states = self.layer.self_attn, self.input_norm(states)
        query, key, value = (
            projection(states).unflatten(-1, (-1, attention.head_dim))
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        return rotate(self.query_norm(query), rotation), rotate(self.key_norm(key), rotation), value

    def finish(self, states: Tensor, attended: Tensor) -> Tensor:
        states = states + self.layer.self_attn.o_proj(attended)
        return states + self.layer.mlp(self.mlp_norm(states))


class Ministral3Layer(DecoderLayer):
    """Scales each query by 1 + beta * log(1 + position // original context length)."""

    def __init__(self, layer: Any, config: Any) -> None:
        super().__init__(layer, config)
        self.beta = config.rope_parameters["llama_4_scaling_beta"]
        self.original_context = config.rope_parameters["original_max_position_embeddings"]

    def project(self, states: Tensor, rotation: Rotation) -> Heads:
        query, key, value = super().project(states, rotation)
        scales = 1 + self.beta * torch.log1p(rotation.positions // self.original_context)
        return query * scales[:, :, None, None].type_as(query), key, value


class Glm4MoeLayer(DecoderLayer):
    """With `routing_block_size` in the config, the tokens of a block share at most `expert_capacity` experts."""

    def __init__(self, layer: Any, config: Any) -> None:
        super().__init__(layer, config)
        self.config = config
        self.routing_block_size = getattr(config, "routing_block_size", 0) if hasattr(layer.mlp, "experts") else 0

    def finish(self, states: Tensor, attended: Tensor, positions: Tensor | None = None) -> Tensor:
        if positions is None:
            return super().finish(states, attended)
        mlp, states = self.layer.mlp, states + self.layer.self_attn.o_proj(attended)
        mlp_input = self.mlp_norm(states)[0]
        routed = mlp.experts(mlp_input, *self._select_experts(mlp_input, positions[0]))
        return states + routed + mlp.shared_experts(mlp_input)

    def _select_experts(self, states: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the indices and the weights of each token's experts."""
        config, router = self.config, self.layer.mlp.gate
        scores = router(states)[0].sigmoid()
        # PEFT may have wrapped the router.
        bias = (router.get_base_layer() if hasattr(router, "get_base_layer") else router).e_score_correction_bias
        biased_scores = scores.detach() + bias.to(scores.device)
        # Every sequence and every clean copy starts at position 0, so no block spans two of them.
        block_indices = ((positions % self.routing_block_size == 0).cumsum(0) - 1)[:, None].expand_as(scores)
        block_scores = torch.zeros_like(biased_scores).scatter_reduce(
            0, block_indices, biased_scores, "amax", include_self=False
        )
        candidates = block_scores.topk(config.expert_capacity).indices[block_indices[:, 0]]
        indices = candidates.gather(1, biased_scores.gather(1, candidates).topk(config.num_experts_per_tok).indices)
        weights = scores.gather(1, indices)
        if config.norm_topk_prob:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return indices, weights * config.routed_scaling_factor


class BertLayer(PackedLayer):
    def __init__(self, layer: Any, config: Any) -> None:
        super().__init__(layer, layer.attention.self.scaling)

    def project(self, states: Tensor, rotation: None) -> Heads:
        attention = self.layer.attention.self
        query, key, value = (
            projection(states).unflatten(-1, (-1, attention.attention_head_size))
            for projection in (attention.query, attention.key, attention.value)
        )
        return query, key, value

    def finish(self, states: Tensor, attended: Tensor) -> Tensor:
        states = self.layer.attention.output(attended, states)
        return self.layer.output(self.layer.intermediate(states), states)


class ModernBertLayer(PackedLayer):
    def __init__(self, layer: Any, config: Any) -> None:
        super().__init__(layer, layer.attn.head_dim**-0.5, layer.attn.sliding_window, layer.attention_type)

    def project(self, states: Tensor, rotation: Rotation) -> Heads:
        attention = self.layer.attn
        fused = attention.Wqkv(self.layer.attn_norm(states))
        query, key, value = fused.unflatten(-1, (3, -1, attention.head_dim)).unbind(-3)
        return rotate(query.float(), rotation).type_as(value), rotate(key.float(), rotation).type_as(value), value

    def finish(self, states: Tensor, attended: Tensor) -> Tensor:
        states = states + self.layer.attn.Wo(attended)
        return states + self.layer.mlp(self.layer.mlp_norm(states))


class GPT2Layer(PackedLayer):
    def __init__(self, layer: Any, config: Any) -> None:
        super().__init__(layer, layer.attn.scaling)

    def project(self, states: Tensor, rotation: None) -> Heads:
        attention = self.layer.attn
        fused = attention.c_attn(self.layer.ln_1(states))
        return fused.unflatten(-1, (3, -1, attention.head_dim)).unbind(-3)

    def finish(self, states: Tensor, attended: Tensor) -> Tensor:
        states = states + self.layer.attn.c_proj(attended)
        return states + self.layer.mlp(self.layer.ln_2(states))


class GPTNeoXLayer(PackedLayer):
    def __init__(self, layer: Any, config: Any) -> None:
        super().__init__(layer, layer.attention.scaling)

    def project(self, states: Tensor, rotation: Rotation) -> Heads:
        attention = self.layer.attention
        fused = attention.query_key_value(self.layer.input_layernorm(states))
        query, key, value = fused.unflatten(-1, (-1, 3, attention.head_size)).unbind(-2)
        return rotate(query, rotation), rotate(key, rotation), value

    def finish(self, states: Tensor, attended: Tensor) -> Tensor:
        residual = states + self.layer.attention.dense(attended)
        mlp_input = states if self.layer.use_parallel_residual else residual
        return residual + self.layer.mlp(self.layer.post_attention_layernorm(mlp_input))


def fuse_rms_norm(norm: Any) -> nn.Module:
    """Return torch's one-kernel RMSNorm on the same weight. Any other module, or an offloaded one, is unchanged."""
    is_stock = type(norm).__module__.startswith("transformers.models.") and hasattr(norm, "variance_epsilon")
    if not is_stock or norm.weight.is_meta:
        return norm
    fused = nn.RMSNorm(norm.weight.shape, norm.variance_epsilon, device="meta")
    fused.weight = norm.weight
    return fused


def rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    """Apply the rotation to the first `rotation.cos.shape[-1]` channels of each head."""
    cos, sin = rotation.cos[:, :, None], rotation.sin[:, :, None]
    width = cos.shape[-1]
    first, second = slice(width // 2), slice(width // 2, width)
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        swapped = torch.cat([-heads[..., second], heads[..., first]], dim=-1)
        return torch.cat([heads[..., :width] * cos + swapped * sin, heads[..., width:]], dim=-1)
    # In place, which takes three kernels instead of six.
    rotated = heads * functional.pad(cos, (0, heads.shape[-1] - width), value=1)
    rotated[..., first].addcmul_(heads[..., second], sin[..., first], value=-1)
    rotated[..., second].addcmul_(heads[..., first], sin[..., second])
    return rotated
