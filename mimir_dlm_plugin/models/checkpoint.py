"""Locates a checkpoint's files, in a directory or on the hub. Weights are downloaded on first use."""

import contextlib
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
lazy from huggingface_hub import parse_safetensors_file_metadata

from mimir_dlm_plugin.adapter import Weights
from mimir_dlm_plugin.checkpoint_io.weights import (
    WEIGHT_FILENAMES,
    list_shard_names,
    list_weight_files,
    read_tensor_files,
)
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.models.hub_snapshot import download_snapshot
from mimir_dlm_plugin.settings import ModelSettings
from mimir_dlm_plugin.utils.files import read_json
from mimir_dlm_plugin.utils.stored_formats import FINETUNE_FORMAT

TRAINING_RECORD = FINETUNE_FORMAT.filename
LORA_CONFIG = "adapter_config.json"
_LORA_FILENAMES = ("adapter_model.safetensors", "adapter_model.bin")
_METADATA_PATTERNS = ["*.json", "merges.txt", "vocab.txt", "*.model", "*.jinja"]
_TOKENIZER_PATTERNS = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")
_DTYPE_BY_SAFETENSORS_NAME = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None = None
    cache_dir: str | None = None
    includes_code: bool = False

    @classmethod
    def parse(cls, source: str, settings: ModelSettings, revision: str | None = None) -> Self:
        """`source` is a directory, a hub name or `NAME@REVISION`."""
        name, _, pinned_revision = source.partition("@")
        if not pinned_revision or Path(source).expanduser().exists() or source.startswith((".", "/", "~")):
            name = source
        elif revision not in (None, pinned_revision):
            raise AuditError(f"The name has revision {pinned_revision!r}, but --revision is {revision!r}. Pass one.")
        else:
            revision = pinned_revision
        return cls(name, revision, settings.cache_dir, settings.trust_remote_code)

    @property
    def is_local(self) -> bool:
        return Path(self.name).expanduser().is_dir()

    @cached_property
    def directory(self) -> Path:
        """Contains the config and the tokenizer."""
        if self.is_local:
            return Path(self.name).expanduser().resolve()
        patterns = [*_METADATA_PATTERNS, "*.py"] if self.includes_code else _METADATA_PATTERNS
        return download_snapshot(self.name, self.revision, self.cache_dir, patterns)

    @property
    def commit(self) -> str | None:
        """The hub commit that `revision` resolved to. None for a directory."""
        return None if self.is_local else self.directory.name

    @property
    def location(self) -> str:
        """A name that is independent of the working directory."""
        return str(self.directory) if self.is_local else self.name

    @property
    def is_lora(self) -> bool:
        return (self.directory / LORA_CONFIG).exists()

    @property
    def has_tokenizer(self) -> bool:
        return any(any(self.directory.glob(pattern)) for pattern in _TOKENIZER_PATTERNS)

    def read_config(self) -> dict[str, Any]:
        path = self.directory / (LORA_CONFIG if self.is_lora else "config.json")
        if path.exists():
            return dict(read_json(path))
        subdirectory_names = sorted(
            {path.parent.name for name in (LORA_CONFIG, "config.json") for path in self.directory.glob(f"*/{name}")}
            | {path.name for path in self.directory.glob("checkpoint-*")},
            key=lambda name: (len(name), name),
        )
        if subdirectory_names:
            raise AuditError(
                f"The directory has no model of its own, but {len(subdirectory_names)} checkpoints in subdirectories. "
                f"Pass one of them, such as {Path(self.name, subdirectory_names[-1])}."
            )
        raise AuditError("The checkpoint has no config.json. Pass the directory that save_pretrained wrote.")

    @cached_property
    def training_record(self) -> dict[str, Any]:
        """The content of finetune.json, or an empty dict."""
        if not (self.directory / TRAINING_RECORD).exists():
            return {}
        with FINETUNE_FORMAT.read(self.directory) as content:
            return content

    @cached_property
    def weight_files(self) -> list[Path]:
        filenames = _LORA_FILENAMES if self.is_lora else WEIGHT_FILENAMES
        for filename in () if self.is_local else filenames:
            names = list_shard_names(self.directory, filename)
            # By commit, so that the weights belong to the config that was read.
            download_snapshot(self.name, self.commit, self.cache_dir, names)
            if all((self.directory / name).exists() for name in names):
                break
        return list_weight_files(self.directory, filenames)

    @cached_property
    def meta_tensors(self) -> Weights:
        """The names, shapes and dtypes of the weights, as tensors on the meta device."""
        return read_tensor_files(self.weight_files, "meta")

    def get_stored_dtype(self) -> torch.dtype:
        """Return the most frequent dtype of the tensors. To avoid a download, a hub model's config is trusted."""
        dtypes = []
        if not self.is_local:
            config = self.read_config()
            if dtype_name := config.get("dtype") or config.get("torch_dtype"):
                return getattr(torch, str(dtype_name), torch.float32)
            dtypes = self._request_dtypes()
        dtypes = dtypes or [tensor.dtype for name, tensor in self.meta_tensors.items() if name.endswith(".weight")]
        counts = Counter(dtype for dtype in dtypes if dtype in _DTYPE_BY_SAFETENSORS_NAME.values())
        return max(counts, key=counts.__getitem__, default=torch.float32)

    def _request_dtypes(self) -> list[torch.dtype]:
        """Read the header of a safetensors file that is not cached. Return no dtypes if the hub does not serve it."""
        filename = list_shard_names(self.directory, WEIGHT_FILENAMES[0])[0]
        if not (self.directory / filename).exists():
            with contextlib.suppress(Exception):
                tensors = parse_safetensors_file_metadata(self.name, filename, revision=self.commit).tensors
                return [_DTYPE_BY_SAFETENSORS_NAME.get(tensor.dtype, torch.uint8) for tensor in tensors.values()]
        return []

    def validate_weights(self) -> None:
        """Download the weights if necessary, and raise if a file is missing, damaged or empty."""
        _ = self.meta_tensors

    def count_parameters(self) -> int:
        """A byte of a 4-bit matrix holds two parameters."""
        return sum(tensor.numel() * (2 if tensor.dtype == torch.uint8 else 1) for tensor in self.meta_tensors.values())
