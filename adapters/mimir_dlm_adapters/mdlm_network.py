"""MDLM's transformer on packed batches. The module names are those of its checkpoints."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from mimir_dlm_plugin.packing import Batch

_TIME_FEATURE_COUNT = 256
_ROTARY_BASE = 10_000


def _rotate_heads(heads: Tensor, angles: Tensor) -> Tensor:
    first, second = heads.float().chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


class _Block(nn.Module):
    def __init__(self, width: int, head_count: int, condition_width: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.norm1 = nn.LayerNorm(width, bias=False)
        self.attn_qkv = nn.Linear(width, 3 * width, bias=False)
        self.attn_out = nn.Linear(width, width, bias=False)
        self.norm2 = nn.LayerNorm(width, bias=False)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))
        self.adaLN_modulation = nn.Linear(condition_width, 6 * width)

    def forward(self, states: Tensor, condition: Tensor, angles: Tensor, batch: Batch, rows: Any) -> Tensor:
        """Return the layer's output for `rows` only."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.adaLN_modulation(condition).chunk(6)
        fused = self.attn_qkv(self.norm1(states) * (1 + scale) + shift)
        query, key, value = fused.view(1, len(states), 3, self.head_count, -1).permute(2, 0, 3, 1, 4)
        attended = batch.attend(_rotate_heads(query, angles), _rotate_heads(key, angles), value)[0].flatten(1)
        states = states[rows] + gate * self.attn_out(attended[rows])
        return states + mlp_gate * self.mlp(self.norm2(states) * (1 + mlp_scale) + mlp_shift)


class _OutputLayer(nn.Module):
    def __init__(self, width: int, vocabulary_size: int, condition_width: int) -> None:
        super().__init__()
        self.norm_final = nn.LayerNorm(width, bias=False)
        self.adaLN_modulation = nn.Linear(condition_width, 2 * width)
        self.linear = nn.Linear(width, vocabulary_size)

    def apply_modulated_norm(self, states: Tensor, condition: Tensor) -> Tensor:
        shift, scale = self.adaLN_modulation(condition).chunk(2)
        return self.norm_final(states) * (1 + scale) + shift


class _Backbone(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        width, head_count, condition_width = config["hidden_dim"], config["n_heads"], config["cond_dim"]
        self.head_width = width // head_count
        self.vocab_embed = nn.ParameterDict({"embedding": torch.empty(config["vocab_size"], width)})
        time_mlp = nn.Sequential(
            nn.Linear(_TIME_FEATURE_COUNT, condition_width), nn.SiLU(), nn.Linear(condition_width, condition_width)
        )
        self.sigma_map = nn.ModuleDict({"mlp": time_mlp})
        self.blocks = nn.ModuleList(_Block(width, head_count, condition_width) for _ in range(config["n_blocks"]))
        self.output_layer = _OutputLayer(width, config["vocab_size"], condition_width)

    def forward(self, batch: Batch) -> Tensor:
        states = self.vocab_embed["embedding"][batch.input_ids[0]]
        # The time is always 0: cosines of 1, then sines of 0.
        time_features = states.new_tensor([1, 0]).repeat_interleave(_TIME_FEATURE_COUNT // 2)
        condition = silu(self.sigma_map["mlp"](time_features))
        exponents = torch.arange(0, self.head_width, 2, device=states.device) / self.head_width
        angles = batch.position_ids[0, :, None] * _ROTARY_BASE**-exponents
        batch.show_hidden(states[None])
        for block in self.blocks:
            selects_rows = block is self.blocks[-1] and not batch.watched
            states = block(states, condition, angles, batch, batch.rows if selects_rows else slice(None))
            batch.show_hidden(states[None])
        return self.output_layer.apply_modulated_norm(states[batch.rows] if batch.watched else states, condition)


class Network(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.backbone = _Backbone(config)
