"""Hashes of weights, which identify a model in result files and in the query cache."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import xxhash
from torch import Tensor, nn
lazy from accelerate.utils import align_module_device


def hash_files(files: Iterable[Path]) -> str:
    """Hash the full content of each file: an overwritten checkpoint can keep its size and mtime."""
    hasher = xxhash.xxh3_128()
    for path in files:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                hasher.update(block)
    return hasher.hexdigest()


def hash_tensors(network: nn.Module, name_pattern: str = "") -> str:
    """Hash the tensors of `network.state_dict()` whose names match `name_pattern`."""
    return hash_named_tensors(_iterate_tensors(network, name_pattern))


def _iterate_tensors(network: nn.Module, name_pattern: str) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in network.state_dict().items():
        if not re.search(name_pattern, name):
            continue
        if tensor.is_meta:
            module_path, _, attribute = name.rpartition(".")
            with align_module_device(module := network.get_submodule(module_path), "cpu"):
                tensor = getattr(module, attribute)
        yield name, tensor


def hash_named_tensors(named_tensors: Iterable[tuple[str, Tensor]]) -> str:
    hasher = xxhash.xxh3_128()
    for name, tensor in named_tensors:
        hasher.update(name.encode())
        # In chunks, since paging in memory for a whole tensor takes longer than the copy from a GPU.
        for chunk in tensor.detach().contiguous().reshape(-1).view(torch.uint8).split(1 << 24):
            hasher.update(chunk.cpu().numpy())
    return hasher.hexdigest()
