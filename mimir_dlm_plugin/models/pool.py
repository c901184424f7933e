"""What the models of consecutive audits share: tokenizers, hashes and loaded weights.

A checkpoint's files must not change while a pool has it.
"""

import functools
import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mimir_dlm_plugin.adapter import Adapter
from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.models.checkpoint import LORA_CONFIG, TRAINING_RECORD
from mimir_dlm_plugin.models.fingerprint import hash_files
from mimir_dlm_plugin.models.inference_copy import create_inference_copy
from mimir_dlm_plugin.models.model import WeightsHandle
from mimir_dlm_plugin.tokenization.encoder import Encoder
from mimir_dlm_plugin.utils.out_of_memory import release_memory

_TOKENIZER_PATTERNS = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", "additional_chat_templates/*")
# These differ between the checkpoints of a training run, and no tokenizer reads them.
_TRAINING_FILENAMES = ("trainer_state.json", LORA_CONFIG, TRAINING_RECORD)


class OverlayHandle(WeightsHandle):
    """A network that adds modules to a copy of the module tree of `base`, and shares its weights."""

    def __init__(self, base: WeightsHandle, attach: Callable[[Any], Any]) -> None:
        super().__init__(
            lambda: attach(create_inference_copy(base.get_network())),
            base.device,
            lambda: 0 if base.is_loaded else base.estimate_bytes(),
        )
        self._base = base

    def release(self) -> None:
        """Release the base too, since it has nearly all of the memory."""
        super().release()
        self._base.release()


class ModelPool:
    def __init__(self) -> None:
        self._tokenizers: dict[Hashable, Any] = {}
        self._encoders: dict[Hashable, Encoder] = {}
        self._hash_functions: dict[Hashable, Callable[[], str]] = {}
        self._handles: dict[Hashable, WeightsHandle] = {}
        self._requested_handles: set[WeightsHandle] = set()

    def load_tokenizer(self, adapter: Adapter, directory: Path) -> Any:
        """Return one object for all directories that have the same tokenizer files."""
        paths = {path for pattern in _TOKENIZER_PATTERNS for path in directory.glob(pattern) if path.is_file()}
        hashes = frozenset((path.name, hash_files([path])) for path in paths if path.name not in _TRAINING_FILENAMES)
        key = type(adapter), adapter.config.get("model_type"), hashes
        if key not in self._tokenizers:
            self._tokenizers[key] = adapter.load_tokenizer(directory)
        return self._tokenizers[key]

    def get_encoder(self, tokenizer: Any, traits: Traits, row_count: int | None) -> Encoder:
        # The encoder keeps the tokenizer alive, so its id is not reused.
        key = id(tokenizer), traits, min(row_count or len(tokenizer), len(tokenizer))
        if key not in self._encoders:
            self._encoders[key] = Encoder(tokenizer, traits, row_count)
        return self._encoders[key]

    def share_hash(self, key: Hashable, compute_hash: Callable[[], str]) -> Callable[[], str]:
        """Return a function that computes the hash for `key` once, even if several threads call it."""
        lock, cached_function = threading.Lock(), functools.cache(compute_hash)

        def get_hash() -> str:
            with lock:
                return cached_function()

        return self._hash_functions.setdefault(key, get_hash)

    def share_handle(self, key: Hashable, handle: WeightsHandle) -> WeightsHandle:
        """Return the first handle that had `key`, which must cover everything that determines the loaded network."""
        handle = self._handles.setdefault(key, handle)
        self._requested_handles.add(handle)
        return handle

    def clear_requests(self) -> None:
        self._requested_handles.clear()

    def release_unrequested(self) -> None:
        """Release the weights of all models but those that were opened since `clear_requests`."""
        handles = [handle for handle in self._handles.values() if handle.is_loaded]
        if unused_handles := set(handles) - self._requested_handles:
            for handle in unused_handles:
                # An overlay's base has an entry of its own, and may still be requested.
                WeightsHandle.release(handle)
            release_memory()


def get_adapter_key(adapter: Adapter) -> Hashable:
    """The names of a run's models select traits, but do not affect how weights load."""
    return type(adapter), replace(adapter.hints, names=())
