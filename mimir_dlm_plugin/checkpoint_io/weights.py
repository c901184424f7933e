"""Reads, renames and validates the tensors of a checkpoint."""

import pickle
import re
from collections.abc import Collection, Iterable, Mapping
from itertools import takewhile
from pathlib import Path

lazy import torch
lazy from safetensors import SafetensorError
lazy from transformers.modeling_utils import load_state_dict

from mimir_dlm_plugin.adapter import Weights
from mimir_dlm_plugin.checkpoint_io.dequantization import dequantize_weights
from mimir_dlm_plugin.core.errors import AuditError, summarize_exception
from mimir_dlm_plugin.utils.files import read_json

WEIGHT_FILENAMES = ("model.safetensors", "pytorch_model.bin")
"""In transformers' order of preference. Each is either one file or an index of shards."""
# Heads for other tasks (p_head scores SolDiff's unmasking order), and tables that the network builds for itself.
_UNUSED_WEIGHTS = re.compile(
    r"\bp_head\.|pooler\.|seq_relationship\.|position_ids$|inv_freq$|\.(attn|attention)\.(masked_)?bias$"
)
# DistributedDataParallel, torch.compile, Lightning, FSDP, activation checkpointing and Opacus.
_WRAPPER_ATTRIBUTES = re.compile(
    r"(?<![^.])(module|_orig_mod|_forward_module|_fsdp_wrapped_module|_checkpoint_wrapped_module|_module)\."
)


def list_shard_names(directory: Path, filename: str) -> list[str]:
    """Return the files that the index of `filename` lists, or `filename` alone if it exists or has no index."""
    index_path = directory / f"{filename}.index.json"
    if (directory / filename).exists() or not index_path.exists():
        return [filename]
    names = sorted(set(read_json(index_path).get("weight_map", {}).values()))
    if not names or any(Path(name).name != name for name in names):
        raise AuditError(f"The weight_map of {index_path.name} must list files in the same directory.")
    return names


def list_weight_files(directory: Path, filenames: Iterable[str] = WEIGHT_FILENAMES) -> list[Path]:
    """Return the files of the first format that is complete in `directory`."""
    candidates = [[directory / name for name in list_shard_names(directory, filename)] for filename in filenames]
    for paths in candidates:
        if all(path.exists() for path in paths):
            return paths
    partial = next((paths for paths in candidates if len(paths) > 1), None)
    if partial is None:
        raise AuditError(f"The checkpoint has no {' or '.join(filenames)}. Pass a directory from save_pretrained.")
    missing = [path.name for path in partial if not path.exists()]
    raise AuditError(
        f"The checkpoint lacks {len(missing)} of its {len(partial)} shards ({missing[0]}). Copy or download it again."
    )


def read_tensor_files(paths: Collection[Path], device: str = "cpu") -> Weights:
    """Return the tensors without wrappers' attributes in their names. `device="meta"` reads no values."""
    weights = {
        remove_wrapper_attributes(name): tensor for path in paths for name, tensor in _read_file(path, device).items()
    }
    if not weights or any(name.endswith(".weight") and not tensor.numel() for name, tensor in weights.items()):
        raise AuditError(
            f"The tensors in {next(iter(paths)).name} are empty, as after a save under DeepSpeed ZeRO-3 or FSDP that "
            "did not gather them. Save again with stage3_gather_16bit_weights_on_model_save or a full state dict, or "
            "convert the checkpoint with zero_to_fp32.py."
        )
    return weights


def _read_file(path: Path, device: str) -> Weights:
    try:
        content = load_state_dict(path, device, weights_only=True)
    except pickle.UnpicklingError as error:
        cause = re.search(r"GLOBAL [\w.]+|Unsupported operand \d+", str(error))
        raise AuditError(
            f"{path.name} is not a pickle of tensors alone ({cause[0] if cause else 'UnpicklingError'}), so loading "
            "it could run code. If you trust it, load it yourself and call save_pretrained."
        ) from None
    except (SafetensorError, RuntimeError, EOFError, OSError) as error:
        raise AuditError(
            f"{path.name} is damaged ({summarize_exception(error)}). Copy or download it again; after git clone, run "
            "`git lfs pull`."
        ) from error
    if not isinstance(content, dict) or not all(isinstance(value, torch.Tensor) for value in content.values()):
        raise AuditError(f"{path.name} is not a state dict of tensors. Export the model with save_pretrained.")
    return content


def read_weights(directory: Path, dequantized_dtype: torch.dtype | None = None) -> Weights:
    return dequantize_weights(read_tensor_files(list_weight_files(directory)), dequantized_dtype)


def remove_wrapper_attributes(name: str) -> str:
    return _WRAPPER_ATTRIBUTES.sub("", name)


def remove_common_prefix(weights: Weights, root_names: Collection[str]) -> Weights:
    """Remove the prefix that a wrapper module put before every name, up to the last of the model's `root_names`."""
    paths = [name.split(".") for name in weights]
    components_by_depth = zip(*(path[:-1] for path in paths), strict=False)
    common_depth = len(list(takewhile(lambda components: len(set(components)) == 1, components_by_depth)))
    depths = [depth for depth in range(common_depth + 1) if any(path[depth] in root_names for path in paths)]
    depth = max(depths, default=0)
    return {".".join(path[depth:]): tensor for path, tensor in zip(paths, weights.values(), strict=True)}


def check_weights(
    missing: Iterable[str],
    unexpected: Iterable[str],
    mismatched: Iterable[str] = (),
    remedy: str = "Check that the directory holds one complete checkpoint, saved with its language-model head.",
) -> None:
    """Raise unless every tensor was loaded. Randomly initialised weights would hide a leak."""
    unused = [name for name in unexpected if not _UNUSED_WEIGHTS.search(name)]
    names_by_problem = {
        "missing": sorted(missing),
        "unexpected": sorted(unused),
        "shape-mismatched": sorted(mismatched),
    }
    problems = [
        f"{len(names)} {problem} ({', '.join(names[:3])})" for problem, names in names_by_problem.items() if names
    ]
    if problems:
        raise AuditError(f"The weights do not match the config: {'; '.join(problems)}. {remedy}")


def format_shape_mismatch(name: str, stored_shape: Iterable[int], expected_shape: Iterable[int]) -> str:
    return f"{name} has shape {list(stored_shape)}, expected {list(expected_shape)}"


def rename_weights[T](weights: Mapping[str, T], renames: Mapping[str, str]) -> dict[str, T]:
    rules = [
        (re.compile("^" + r"(\d+)".join(map(re.escape, old.split("{}"))) + r"(?=\.|$)"), new.replace("{}", r"\1"))
        for old, new in renames.items()
    ]
    return {
        next((rule.sub(new, name) for rule, new in rules if rule.match(name)), name): tensor
        for name, tensor in weights.items()
    }
