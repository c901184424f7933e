"""Applies the quantisation of QLoRA's base model to a floating-point network."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
lazy import bitsandbytes
lazy from transformers.pytorch_utils import Conv1D
lazy from transformers.quantizers.quantizers_utils import should_convert_module

from mimir_dlm_plugin.adapter import Adapter
from mimir_dlm_plugin.checkpoint_io.weights import rename_weights
from mimir_dlm_plugin.core.errors import AuditError

# The block size of transformers' BitsAndBytesConfig.
_BLOCK_SIZE = 64


@torch.no_grad()
def round_weights(network: Any, adapter: Adapter, quantization: str, skipped_modules: list[str]) -> None:
    """Replace each quantisable matrix, in place, by its quantised and dequantised value.

    The forward pass then uses ordinary matrix products, which are faster than bitsandbytes' for large batches.
    """
    patterns = [*skipped_modules, *rename_weights(dict.fromkeys(skipped_modules), getattr(adapter, "renames", {}))]
    linear_matrices = (
        _get_matrix(module)
        for name, module in _iterate_linear_modules(network, adapter)
        if should_convert_module(name, patterns)
    )
    for matrix in (*linear_matrices, *_iterate_expert_matrices(network, adapter)):
        if matrix.is_meta:
            raise AuditError("--device_map offloads layers, which --quantization cannot round. Use more GPU memory.")
        matrix.copy_(_round_matrix(matrix.contiguous(), quantization))


@torch.no_grad()
def quantize_modules(network: Any, adapter: Adapter, quantization: str, device: torch.device) -> None:
    """Move `network` to `device` with its linear modules stored in 4 bits. Stacked experts are only rounded."""
    for name, module in list(_iterate_linear_modules(network, adapter)):
        matrix = _get_matrix(module)
        with torch.device("meta"):
            quantized = bitsandbytes.nn.Linear4bit(matrix.shape[1], matrix.shape[0], False, matrix.dtype)
        quantized.weight = bitsandbytes.nn.Params4bit(
            matrix.contiguous(), requires_grad=False, module=quantized, **_get_4bit_arguments(quantization)
        )
        quantized.bias = module.bias
        network.set_submodule(name, quantized.to(device))
    network.to(device)
    for matrix in _iterate_expert_matrices(network, adapter):
        matrix.copy_(_round_matrix(matrix, quantization))
    # PEFT selects its 4-bit LoRA layer by this attribute.
    network.is_loaded_in_4bit = True


def _get_4bit_arguments(quantization: str) -> dict[str, Any]:
    quant_type, _, nesting = quantization.partition("_")
    return {"quant_type": quant_type, "compress_statistics": bool(nesting), "blocksize": _BLOCK_SIZE}


def _round_matrix(matrix: Tensor, quantization: str) -> Tensor:
    functional = bitsandbytes.functional
    if quantization == "int8":
        codes, scales, _ = functional.int8_vectorwise_quant(matrix.half())
        return functional.int8_vectorwise_dequant(codes, scales)
    return functional.dequantize_4bit(*functional.quantize_4bit(matrix, **_get_4bit_arguments(quantization)))


def _get_matrix(module: Any) -> Tensor:
    """Return a view of shape (output width, input width)."""
    return module.weight.data.T if isinstance(module, Conv1D) else module.weight.data


def _iterate_linear_modules(network: Any, adapter: Adapter) -> Iterator[tuple[str, Any]]:
    """Yield what transformers quantises: every linear module except the output embeddings and tied ones."""
    if hasattr(network, "get_output_embeddings"):
        excluded = {network.get_output_embeddings()}
    else:
        excluded = set(adapter.head(network).modules())
    tied_names = getattr(network, "all_tied_weights_keys", {})
    tied_names = {*tied_names, *tied_names.values()}
    for name, module in network.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and module not in excluded and f"{name}.weight" not in tied_names:
            yield name, module


def _iterate_expert_matrices(network: Any, adapter: Adapter) -> Iterator[Tensor]:
    """Yield views of each expert's matrices if the authors' class has them as linear modules.

    transformers' own classes, which general adapters load, stack their experts and leave them unquantised.
    """
    if adapter.general:
        return
    for name, parameter in network.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            for matrix in parameter.data:
                yield from matrix.chunk(2 if name.endswith("gate_up_proj") else 1)
