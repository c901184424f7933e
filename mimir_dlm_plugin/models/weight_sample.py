"""A small, fixed sample of a network's matrices, by which two models are compared without holding both."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
lazy from accelerate.utils import align_module_device
lazy from transformers.integrations.bitsandbytes import dequantize_bnb_weight

from mimir_dlm_plugin.core.query import Query
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.readouts import Network, NetworkReadout

# Quantisers share a scale over at least 32 adjacent values of a row.
_ROW_COUNT, _COLUMN_COUNT = 16, 32
_MAX_INVERSION_FRACTION = 1e-5
_MIN_CORRELATION = 0.1
_RECORDED_MATRIX_COUNT, _RECORDED_VALUE_COUNT = 16, 16

type WeightSample = Mapping[int, Array]
"""Flattened values, by a 24-bit hash of the matrix's name and layout."""


@dataclass(frozen=True)
class SampleWeights(NetworkReadout):
    """One row for each matrix: its key, then its values."""

    cache_name = "SampleWeights"

    def run(self, network: Network, query: Query) -> Array:
        sample = sample_weights(network.module)
        return np.array([[key, *values] for key, values in sample.items()], dtype=np.float32)


@torch.no_grad()
def sample_weights(network: nn.Module) -> WeightSample:
    sample = {}
    for name, matrix in _iterate_matrices(network, ""):
        rows = matrix.reshape(-1, matrix.shape[-1])
        if len(rows) >= _ROW_COUNT and rows.shape[1] >= _COLUMN_COUNT:
            # A power of two, so that a few added tokens do not change which rows are sampled.
            stride = 1 << ((len(rows) // _ROW_COUNT).bit_length() - 1)
            key = zlib.crc32(f"{name} {stride} {rows.shape[1]}".encode()) >> 8
            sample[key] = rows[: stride * _ROW_COUNT : stride, :_COLUMN_COUNT].float().cpu().numpy().flatten()
    return sample


def _iterate_matrices(module: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """Yield each matrix under the name that it has without PEFT's wrappers."""
    if hasattr(module, "original_module"):
        yield from _iterate_matrices(module.original_module, prefix)
    elif hasattr(module, "lora_A"):
        names = [name for name in module.active_adapters if name in module.lora_A or name in module.lora_embedding_A]
        deltas = [module.get_delta_weight(name) for name in names if name not in module.merged_adapters]
        for name, matrix in _iterate_matrices(module.base_layer, prefix):
            yield name, sum((delta.float() for delta in deltas if delta.shape == matrix.shape), matrix.float())
    else:
        with align_module_device(module):
            yield from (
                (prefix + name, dequantize_bnb_weight(weight, getattr(module, "state", None)))
                for name, weight in module.named_parameters(recurse=False)
                if weight.dim() > 1
            )
        for name, child in module.named_children():
            yield from _iterate_matrices(child, f"{prefix}{name}.")


def _stack_common(first: WeightSample, second: WeightSample) -> tuple[Array, Array]:
    """Return the matrices that both have, each cut to the shorter sample."""
    keys = [key for key in first if key in second]
    length = min((len(sample[key]) for sample in (first, second) for key in keys), default=1)
    left, right = (np.array([sample[key][:length] for key in keys]).reshape(-1, length) for sample in (first, second))
    return left, right


def are_related(first: WeightSample, second: WeightSample) -> bool:
    """Whether the weights correlate, as those of a fine-tune and its base do."""
    left, right = (values - values.mean(axis=1, keepdims=True) for values in _stack_common(first, second))
    norms = np.linalg.norm(left, axis=1) * np.linalg.norm(right, axis=1)
    return bool(norms.any() and np.mean((left * right).sum(axis=1)[norms > 0] / norms[norms > 0]) > _MIN_CORRELATION)


def differ_by_rounding(first: WeightSample, second: WeightSample) -> bool:
    """Any rounding or quantisation keeps the order of adjacent weights, and training does not."""
    left, right = (values.reshape(-1, _ROW_COUNT, _COLUMN_COUNT) for values in _stack_common(first, second))
    inversion_counts = np.array(
        [np.sum((a[..., None] > a[:, None]) & (b[..., None] < b[:, None])) for a, b in zip(left, right, strict=True)]
    )
    # Merging a LoRA rounds twice, which inverts a pair very rarely.
    max_total = _MAX_INVERSION_FRACTION * left.size * (_COLUMN_COUNT - 1) / 2
    return bool(len(left) and inversion_counts.max() <= 1 and inversion_counts.sum() <= max_total)


def are_equal_in_half_precision(first: WeightSample, second: WeightSample) -> bool:
    left, right = _stack_common(first, second)
    return bool(len(left)) and np.allclose(left, right, rtol=2**-7, atol=1e-7)


def serialize_sample(sample: WeightSample) -> dict[str, list[float]]:
    """Return a few hundred of the values, for finetune.json."""
    keys = list(sample)[:: max(1, len(sample) // _RECORDED_MATRIX_COUNT)]
    return {str(key): [float(f"{value:.5g}") for value in sample[key][:_RECORDED_VALUE_COUNT]] for key in keys}


def deserialize_sample(content: Mapping[str, list[float]]) -> WeightSample:
    return {int(key): np.array(values) for key, values in content.items()}
