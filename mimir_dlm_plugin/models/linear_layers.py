"""Finds a network's linear layers and reads their weights, whether plain, quantised or wrapped by PEFT."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
lazy from accelerate.utils import align_module_device
lazy from transformers.integrations.bitsandbytes import dequantize_bnb_weight
lazy from transformers.pytorch_utils import Conv1D


def iterate_linear_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield each linear layer with its LoRA, if any, under the name that it has without PEFT's wrappers."""
    for name, child in module.named_children():
        if isinstance(_get_base_layer(child), nn.Linear | Conv1D):
            yield prefix + name, child
        else:
            yield from iterate_linear_layers(child, prefix if name == "base_layer" else f"{prefix}{name}.")


def get_layer_shape(layer: Any) -> tuple[int, int]:
    """Return the output width and the input width."""
    base = _get_base_layer(layer)
    return (base.nf, base.nx) if isinstance(base, Conv1D) else (base.out_features, base.in_features)


@torch.no_grad()
def read_matrix(layer: Any, row_count: int | None = None) -> Tensor:
    """Return the first `row_count` rows of the layer's (outputs, inputs) matrix with its LoRAs added, in float32."""
    base = _get_base_layer(layer)
    with align_module_device(base):
        matrix = dequantize_bnb_weight(base.weight, getattr(base, "state", None)).detach()
    matrix = (matrix.T if isinstance(base, Conv1D) else matrix)[:row_count].float()
    for name in layer.active_adapters if hasattr(layer, "lora_A") else ():
        if name in layer.lora_A and name not in layer.merged_adapters:
            up, down = layer.lora_B[name].weight[:row_count], layer.lora_A[name].weight
            matrix = matrix + layer.scaling[name] * up.float() @ down.float()
    return matrix


def _get_base_layer(module: Any) -> Any:
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module
