"""A model in a run. Its config and tokenizer are validated before its weights load."""

import contextlib
import functools
import json
import textwrap
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
import xxhash

from mimir_dlm_plugin.adapter import Adapter
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.records import ModelDescription
from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.models.inference_copy import create_inference_copy
from mimir_dlm_plugin.tokenization.encoder import Encoder
from mimir_dlm_plugin.utils.devices import get_execution_device
from mimir_dlm_plugin.utils.out_of_memory import is_out_of_memory_error

# These keys record where and how a checkpoint was saved, and do not affect its outputs.
_METADATA_CONFIG_KEYS = ("_name_or_path", "transformers_version")
_SHAPE_CONFIG_KEYS = {
    *("hidden_size", "hidden_dim", "dim", "d_model", "n_embd"),
    *("num_hidden_layers", "n_layers", "n_layer", "n_blocks"),
    *("intermediate_size", "mlp_hidden_size"),
}
_MAX_CAUSE_LENGTH = 1000
_MIN_BACKGROUND_HASH_BYTES = 10**9


def get_vocabulary_size(config: Mapping[str, Any]) -> int | None:
    """Return the number of embedding rows that `config` states."""
    return config.get("vocab_size") or (config.get("text_config") or {}).get("vocab_size")


@contextlib.contextmanager
def prefix_model_errors(name: str) -> Iterator[None]:
    """Prefix the message of an `AuditError` with the model's name."""
    prefix = f"Cannot use the model {name}: "
    try:
        yield
    except AuditError as error:
        raise AuditError(prefix + str(error).removeprefix(prefix)) from error


class WeightsHandle:
    """Loads one network on `device` at first use. A LoRA model and its base model share one handle."""

    def __init__(self, load: Callable[[], Any], device: torch.device, estimate_bytes: Callable[[], int]) -> None:
        self.load, self.device, self.estimate_bytes = load, device, estimate_bytes
        self._network: Any = None
        self._inference_copies: dict[bool, Any] = {}

    @classmethod
    def from_network(cls, network: torch.nn.Module) -> Self:
        handle = cls(lambda: network, get_execution_device(network), lambda: 0)
        handle.get_network()
        return handle

    @property
    def is_loaded(self) -> bool:
        return self._network is not None

    def get_network(self) -> Any:
        if self._network is None:
            try:
                self._network = self.load()
            except Exception as error:
                if isinstance(error, AuditError) or is_out_of_memory_error(error):
                    raise
                cause = textwrap.shorten(str(error), _MAX_CAUSE_LENGTH)
                raise AuditError(f"The weights did not load ({type(error).__name__}: {cause}).") from error
        return self._network

    def get_inference_copy(self, *, with_lora: bool) -> Any:
        if with_lora not in self._inference_copies:
            self._inference_copies[with_lora] = create_inference_copy(self.get_network(), with_lora=with_lora)
        return self._inference_copies[with_lora]

    def release(self) -> None:
        self._network, self._inference_copies = None, {}


@dataclass(eq=False)
class Model:
    name: str
    adapter: Adapter
    encoder: Encoder
    dtype: torch.dtype
    weights_handle: WeightsHandle
    hash_weights: Callable[[], str]
    location: str | None = None
    """The directory or hub name. None for a model that was passed as an object."""
    revision: str | None = None
    commit: str | None = None
    """The hub commit that `revision` resolved to."""
    quantization: str | None = None
    """How the weights, or a LoRA's base weights, are quantised."""
    resized_row_count: int | None = None
    training_record: dict[str, Any] = field(default_factory=dict)
    """The content of finetune.json."""
    base: Model | None = None
    """A LoRA's base model."""
    is_lora_disabled: bool = False
    is_reference: bool = False
    hashing_thread: threading.Thread | None = None

    @property
    def traits(self) -> Traits:
        return self.encoder.traits

    @property
    def unshifted(self) -> Model:
        """The model itself, unless it is a view whose weights are moved."""
        return self

    @cached_property
    def causal_view(self) -> Model:
        """The same weights, run left to right. It is the model itself unless its traits have a causal mode."""
        encoder = self.encoder.causal_view
        return self if encoder is self.encoder else replace(self, encoder=encoder)

    @cached_property
    def alternative_attention_view(self) -> Model:
        """The same weights, run with `traits.alternative_block_size`. It is the model itself if that is None."""
        encoder = self.encoder.alternative_attention_view
        return self if encoder is self.encoder else replace(self, encoder=encoder)

    @property
    def vocabulary_size(self) -> int:
        """The number of embedding rows."""
        return self.resized_row_count or get_vocabulary_size(self.adapter.config) or len(self.encoder.tokenizer)

    @property
    def pinned_location(self) -> str | None:
        """A name that opens the same weights again, even if the hub repository changes."""
        return f"{self.location}@{self.commit}" if self.commit else self.location

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def start_hashing(self) -> None:
        """Hash a large checkpoint in a thread, so that loading it and the first batches need not wait."""
        with prefix_model_errors(self.name):
            if self.hashing_thread or self.weights_handle.estimate_bytes() < _MIN_BACKGROUND_HASH_BYTES:
                return
        self.hash_weights = functools.cache(self.hash_weights)

        def hash_weights() -> None:
            # `fingerprint` repeats a call that failed, and raises its error.
            with contextlib.suppress(Exception):
                self.hash_weights()

        self.hashing_thread = threading.Thread(target=hash_weights, daemon=True)
        self.hashing_thread.start()

    @property
    def is_hashing(self) -> bool:
        return self.hashing_thread is not None and self.hashing_thread.is_alive()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything that determines the model's outputs."""
        if self.hashing_thread:
            self.hashing_thread.join()
        with prefix_model_errors(self.name):
            weights = self.hash_weights()
        config = {key: value for key, value in self.adapter.config.items() if key not in _METADATA_CONFIG_KEYS}
        parts = [weights, config, self.traits.to_fingerprint_fields(), self.encoder.fingerprint, str(self.dtype)]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())

    @property
    def network(self) -> Any:
        """A private copy in evaluation mode that shares the weights. The first access loads them."""
        with prefix_model_errors(self.name):
            return self.weights_handle.get_inference_copy(with_lora=not self.is_lora_disabled)

    @property
    def trainable_network(self) -> Any:
        with prefix_model_errors(self.name):
            return self.weights_handle.get_network()

    def has_model_type_of(self, config: Mapping[str, Any]) -> bool:
        """Whether `config` is of this model's family. Only then does a reference inherit the target's settings."""
        return self.adapter.config.get("model_type") == config.get("model_type")

    def has_architecture_of(self, other: Model) -> bool:
        """Whether the two models' weights can be subtracted, and their outputs compared token by token."""
        config, other_config = (model.adapter.config for model in (self, other))
        config, other_config = config.get("text_config") or config, other_config.get("text_config") or other_config
        return (
            self.adapter.name == other.adapter.name
            and self.encoder.has_compatible_vocabulary(other.encoder)
            and all(
                config[key] == other_config[key] for key in _SHAPE_CONFIG_KEYS & config.keys() & other_config.keys()
            )
            and getattr(self.adapter, "stock_type", None) == getattr(other.adapter, "stock_type", None)
        )

    def describe(self) -> ModelDescription:
        """The fingerprint is None while `is_hashing`."""
        description: ModelDescription = {
            "name": self.name,
            "location": self.location,
            "revision": self.revision,
            "commit": self.commit,
            "lora_base": self.base.pinned_location if self.base else None,
            "quantization": self.quantization,
            "family": self.adapter.name,
            "fingerprint": None if self.is_hashing else self.fingerprint,
            "dtype": self.dtype_name,
            "mask_token_id": self.traits.mask_id,
            "shift_logits": self.traits.shifted,
            "block_size": self.traits.block_size,
            "context": self.traits.context,
        }
        if privacy := self.training_record.get("privacy"):
            description["privacy"] = {"epsilon": privacy["epsilon"], "delta": privacy["delta"]}
        return description
