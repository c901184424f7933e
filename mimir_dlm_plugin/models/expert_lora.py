"""LoRAs that were trained on a mixture's experts and routers as separate linear modules.

transformers stacks the experts of a layer into two parameters, to which PEFT can map only some of these LoRAs.
"""

import copy
import math
import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
lazy from peft.utils.other import get_pattern_key

from mimir_dlm_plugin.adapter import Weights
from mimir_dlm_plugin.checkpoint_io.weights import check_weights, format_shape_mismatch
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.models.inference_copy import ModuleOverride

_EXPERT_NAME = re.compile(r"(?P<parent>.+\.experts)\.(?P<key>\d+\.(?:gate|up|down)_proj)")
_ROUTER_NAME = re.compile(r".+\.mlp\.gate")
_MIXTRAL_NAME = re.compile(r"block_sparse_moe(?:(\.experts\.\d+)\.(w[123]))?")
_MIXTRAL_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_REMEDY = "Check that the LoRA was trained on this base model."


class LowRankUpdate(nn.Module):
    def __init__(self, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.down, self.up = nn.Parameter(down, requires_grad=False), nn.Parameter(up, requires_grad=False)

    def forward(self, states: Tensor) -> Tensor:
        return functional.linear(functional.linear(states.to(self.down.dtype), self.down), self.up).to(states.dtype)


class LoraExperts(nn.Module):
    """transformers' stacked experts with unmerged updates, which half precision would otherwise round away."""

    def __init__(self, experts: Any, updates: dict[str, LowRankUpdate]) -> None:
        super().__init__()
        self.experts, self.updates = experts, nn.ModuleDict(updates)

    def forward(self, states: Tensor, expert_indices: Tensor, routing_weights: Tensor) -> Tensor:
        output = torch.zeros_like(states)
        order = expert_indices.flatten().argsort(stable=True)
        counts = expert_indices.flatten().bincount(minlength=len(self.experts.down_proj)).tolist()
        for index, assignment_indices in enumerate(order.split(counts)):
            if not len(assignment_indices):
                continue
            rows = assignment_indices // expert_indices.shape[1]
            inputs = states[rows]
            gate, up = functional.linear(inputs, self.experts.gate_up_proj[index]).chunk(2, dim=-1)
            gate, up = (
                self._add_lora_update(f"{index}_gate_proj", inputs, gate),
                self._add_lora_update(f"{index}_up_proj", inputs, up),
            )
            hidden = self.experts.act_fn(gate) * up
            down = self._add_lora_update(
                f"{index}_down_proj", hidden, functional.linear(hidden, self.experts.down_proj[index])
            )
            output.index_add_(0, rows, (down * routing_weights.flatten()[assignment_indices, None]).to(output.dtype))
        return output

    def _add_lora_update(self, key: str, inputs: Tensor, outputs: Tensor) -> Tensor:
        return outputs + self.updates[key](inputs) if key in self.updates else outputs


def attach_expert_loras(network: Any, weights: Weights, config: Any) -> Weights:
    """Attach the factors in `weights` that belong to single experts and to routers. Return the other tensors."""
    if not any(name.endswith(".block_sparse_moe") for name, _ in network.named_modules()):
        weights = {_MIXTRAL_NAME.sub(_rename_mixtral_module, name): tensor for name, tensor in weights.items()}
    remaining = dict(weights)
    updates_by_parent: dict[str, dict[str, LowRankUpdate]] = defaultdict(dict)
    for module_name in [name.removesuffix(".lora_A.weight") for name in weights if name.endswith(".lora_A.weight")]:
        if match := _EXPERT_NAME.fullmatch(module_name):
            experts = network.get_submodule(match["parent"])
            if isinstance(experts, nn.ModuleList):
                continue
            matrix = experts.down_proj[0] if "down" in match["key"] else experts.gate_up_proj[0].chunk(2)[0]
            if int(match["key"].partition(".")[0]) >= len(experts.down_proj):
                check_weights([], [module_name], remedy=_REMEDY)
            update = _pop_update(remaining, module_name, matrix, config)
            updates_by_parent[match["parent"]][match["key"].replace(".", "_")] = update
        elif _ROUTER_NAME.fullmatch(module_name) and not config.target_parameters:
            router = network.get_submodule(module_name)
            if isinstance(router, nn.Linear):
                continue
            update, merged = _pop_update(remaining, module_name, router.weight, config), copy.deepcopy(router)
            merged.weight.data += (update.up @ update.down).to(router.weight.dtype)
            network.set_submodule(module_name, ModuleOverride(router, merged))
    for parent_name, updates in updates_by_parent.items():
        experts = network.get_submodule(parent_name)
        network.set_submodule(parent_name, ModuleOverride(experts, LoraExperts(experts, updates)))
    return remaining


def _rename_mixtral_module(match: re.Match[str]) -> str:
    return f"mlp{match[1]}.{_MIXTRAL_PROJECTIONS[match[2]]}" if match[1] else "mlp"


def _pop_update(weights: Weights, module_name: str, matrix: Tensor, config: Any) -> LowRankUpdate:
    if config.use_dora or config.lora_bias or config.init_lora_weights not in (True, False, "gaussian"):
        raise AuditError(
            "A LoRA on a mixture's experts or router must have use_dora=False, lora_bias=False and the default "
            "init_lora_weights. Merge it into its base first."
        )
    down, up = (weights.pop(f"{module_name}.lora_{factor}.weight").to(matrix.device, torch.float32) for factor in "AB")
    if (shape := (len(up), down.shape[1])) != matrix.shape:
        check_weights([], [], [format_shape_mismatch(module_name, shape, matrix.shape)], _REMEDY)
    alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, module_name), config.lora_alpha)
    return LowRankUpdate(down, up * (alpha / (math.sqrt(len(down)) if config.use_rslora else len(down))))
