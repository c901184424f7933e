"""Creates a `Model` from a name, a directory or a loaded network, without reading weights."""

import functools
import json
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
lazy import peft

from mimir_dlm_plugin.checkpoint_io.dequantization import get_stored_quantization, require_bitsandbytes
from mimir_dlm_plugin.checkpoint_io.weights import read_tensor_files
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.models import lora
from mimir_dlm_plugin.models.checkpoint import Checkpoint
from mimir_dlm_plugin.models.conversion import convert_to_stock, unwrap_network
from mimir_dlm_plugin.models.embedding_resize import (
    add_target_tokens,
    infer_vocabulary_size,
    lacks_added_tokens,
    resize_vocabulary,
)
from mimir_dlm_plugin.models.family_resolution import FamilyResolver
from mimir_dlm_plugin.models.fingerprint import hash_files, hash_tensors
from mimir_dlm_plugin.models.model import Model, WeightsHandle, prefix_model_errors
from mimir_dlm_plugin.models.pool import ModelPool, OverlayHandle, get_adapter_key
from mimir_dlm_plugin.models.quantization import quantize_modules, round_weights
from mimir_dlm_plugin.settings import ModelSettings
from mimir_dlm_plugin.utils.hub import disable_hub_kernels


@dataclass(frozen=True)
class ModelLoader:
    settings: ModelSettings
    device: torch.device
    related_model_names: tuple[str, ...] = ()
    """The names of the run's other models."""
    target: Model | None = None
    """Set when opening a reference, which inherits the target's dtype, quantisation and family settings."""
    is_for_training: bool = False
    """Whether --quantization applies to a full checkpoint, and stores it in 4 bits."""
    pool: ModelPool | None = None
    """If set, equal checkpoints share their tokenizer, hash and weights with those that were opened before."""

    @property
    def _resolver(self) -> FamilyResolver:
        return FamilyResolver(self.settings, self.related_model_names, self.target, self.pool)

    def _share_hash(self, key: Hashable, compute_hash: Callable[[], str]) -> Callable[[], str]:
        return self.pool.share_hash(key, compute_hash) if self.pool else functools.cache(compute_hash)

    def _share_handle(self, key: Hashable, handle: WeightsHandle) -> WeightsHandle:
        return self.pool.share_handle(key, handle) if self.pool else handle

    def _share_resized(self, original: Model, resized: Model) -> Model:
        if self.pool:
            key = original.weights_handle, resized.resized_row_count
            resized.weights_handle = self.pool.share_handle(key, resized.weights_handle)
            encoder = resized.encoder
            resized.encoder = self.pool.get_encoder(encoder.tokenizer, encoder.traits, encoder.size)
        return resized

    def open(self, source: Any, revision: str | None = None) -> Model:
        if isinstance(source, Model):
            return source
        name = get_model_name(source)
        with prefix_model_errors(name):
            if not isinstance(source, str | Path):
                model = self._wrap_loaded_model(source, name)
            elif (checkpoint := Checkpoint.parse(name, self.settings, revision)).is_lora:
                model = self._open_lora(checkpoint)
            else:
                model = self._open_full_checkpoint(checkpoint, checkpoint)
                if self.target is not None and lacks_added_tokens(model, self.target):
                    model = self._share_resized(model, add_target_tokens(model, self.target))
            if model.traits.mask_id is not None and model.traits.mask_id >= model.vocabulary_size:
                raise AuditError(
                    f"The mask id {model.traits.mask_id} is outside its {model.vocabulary_size} tokens. Check "
                    "--mask_token_id."
                )
        if model.base is not None:
            model.base.is_reference = True
        model.is_reference = self.target is not None
        return model

    def _open_full_checkpoint(self, checkpoint: Checkpoint, requested: Checkpoint) -> Model:
        """`requested` is the checkpoint that the user named: `checkpoint` itself, or a LoRA on it."""
        config = checkpoint.read_config()
        adapter, encoder = self._resolver.resolve(
            config, (checkpoint.name, requested.name), [requested, checkpoint], requested.training_record
        )
        dtype, stored_quantization = self._select_dtype(checkpoint), get_stored_quantization(config)
        quantization = None if stored_quantization else self._select_quantization(requested, config)
        target_quantization_config = self.target and self.target.adapter.config.get("quantization_config")
        skipped_modules = (target_quantization_config or {}).get("llm_int8_skip_modules") or []

        def load_network() -> Any:
            checkpoint.validate_weights()
            is_stored_in_4bit = quantization is not None and self.is_for_training
            with disable_hub_kernels():
                network = adapter.load(
                    checkpoint.directory, dtype, {"": "cpu"} if is_stored_in_4bit else self._device_map
                )
            if quantization and is_stored_in_4bit:
                quantize_modules(network, adapter, quantization, self.device)
            elif quantization:
                round_weights(network, adapter, quantization, skipped_modules)
            return network.eval()

        def hash_checkpoint() -> str:
            checkpoint.validate_weights()
            code_files = sorted(checkpoint.directory.glob("*.py")) if adapter.runs_its_code else []
            return hash_files(checkpoint.weight_files + code_files)

        get_hash = self._share_hash((checkpoint.directory, adapter.runs_its_code), hash_checkpoint)
        load_options = get_adapter_key(adapter), dtype, str(self._device_map), quantization, *skipped_modules
        handle = WeightsHandle(load_network, self.device, lambda: checkpoint.count_parameters() * dtype.itemsize)
        return Model(
            name=checkpoint.name,
            adapter=adapter,
            encoder=encoder,
            dtype=dtype,
            weights_handle=self._share_handle((checkpoint.directory, *load_options), handle),
            hash_weights=lambda: " ".join([get_hash(), *([quantization, *skipped_modules] if quantization else [])]),
            location=checkpoint.location,
            revision=checkpoint.revision,
            commit=checkpoint.commit,
            quantization=stored_quantization or quantization,
            training_record=checkpoint.training_record,
        )

    def _open_lora(self, checkpoint: Checkpoint) -> Model:
        config = checkpoint.read_config()
        lora.validate_config(config)
        meta_tensors = lora.normalize_names(checkpoint.meta_tensors)
        base = self._open_lora_base(checkpoint, config)
        size = infer_vocabulary_size(base.adapter.to_stock(dict(meta_tensors)), config, base.vocabulary_size)
        if size != base.vocabulary_size:
            base = self._share_resized(base, resize_vocabulary(base, base.encoder.tokenizer, size))

        def attach_lora(network: Any) -> Any:
            weights = lora.normalize_names(read_tensor_files(checkpoint.weight_files))
            peft_config = peft.PeftConfig.from_pretrained(str(checkpoint.directory))
            lora.attach_trained_lora(network, base.adapter, peft_config, weights)
            return network.eval()

        get_hash = self._share_hash(checkpoint.directory, lambda: hash_files(checkpoint.weight_files))

        def hash_weights() -> str:
            settings = {key: value for key, value in config.items() if key != "base_model_name_or_path"}
            return base.hash_weights() + get_hash() + json.dumps(settings, sort_keys=True)

        copied_suffixes = tuple(f".{name}" for name in config.get("modules_to_save") or ())
        # Any other saved tensor overwrites one of the base, which disabling the LoRA does not restore.
        is_base_intact = lora.preserves_base(config) and all(
            ".lora_" in name or f".{name}".rpartition(".")[0].endswith(copied_suffixes) for name in meta_tensors
        )
        base_handle = base.weights_handle
        handle = WeightsHandle(lambda: attach_lora(base_handle.load()), self.device, base_handle.estimate_bytes)
        if self.pool and is_base_intact:
            handle = OverlayHandle(base_handle, attach_lora)
        handle = self._share_handle((checkpoint.directory, base_handle), handle)
        return replace(
            base,
            name=checkpoint.name,
            weights_handle=handle,
            hash_weights=hash_weights,
            location=checkpoint.location,
            revision=checkpoint.revision,
            commit=checkpoint.commit,
            training_record=checkpoint.training_record,
            base=replace(base, weights_handle=handle, is_lora_disabled=True) if is_base_intact else base,
        )

    def _open_lora_base(self, checkpoint: Checkpoint, config: dict[str, Any]) -> Model:
        recorded_name = config.get("base_model_name_or_path")
        name = (None if self.target else self.settings.lora_base) or recorded_name
        if not name:
            raise AuditError("The LoRA has no base_model_name_or_path. Pass its base model as --lora_base.")
        try:
            # The config's revision belongs to the repository that the config names.
            base = Checkpoint.parse(name, self.settings, config.get("revision") if name == recorded_name else None)
            return self._open_full_checkpoint(base, checkpoint)
        except AuditError as error:
            raise AuditError(f"Cannot use its base model {name} (set another with --lora_base): {error}") from error

    def _wrap_loaded_model(self, source: Any, name: str) -> Model:
        network = unwrap_network(source)
        if not isinstance(source, torch.nn.Module) or not hasattr(network, "config"):
            raise AuditError(f"Expected a name, a directory or a transformers model, not {type(source).__name__}.")
        peft_configs = list(getattr(network, "peft_config", {}).values())
        for peft_config in peft_configs:
            lora.validate_config(vars(peft_config))
        user_network: Any = network.get_base_model() if hasattr(network, "get_base_model") else network
        config = {**user_network.config.to_dict(), "architectures": [type(user_network).__name__]}
        tokenizer_sources = [Checkpoint(user_network.name_or_path)] if user_network.name_or_path else []
        adapter, encoder = self._resolver.resolve(config, (name,), tokenizer_sources, {})
        dtype = next(weight.dtype for weight in user_network.parameters() if weight.is_floating_point())
        handle = WeightsHandle.from_network(convert_to_stock(user_network, adapter, dtype))
        hash_base = functools.cache(lambda: hash_tensors(handle.get_inference_copy(with_lora=False)))
        quantization = get_stored_quantization(config)
        if peft_configs and self.target is None and self.settings.quantization not in ("auto", quantization or "none"):
            raise AuditError(
                f"quantization={self.settings.quantization!r} cannot change the base of a loaded LoRA, which is "
                f"{quantization or 'not quantised'}. Pass the LoRA's directory instead."
            )
        base = Model(name, adapter, encoder, dtype, handle, hash_base, quantization=quantization, is_lora_disabled=True)
        if not peft_configs:
            return base
        is_base_intact = not lora.is_merged(user_network) and all(
            config.bias == "none" and lora.preserves_base(vars(config)) for config in peft_configs
        )
        return replace(
            base,
            hash_weights=lambda: hash_base() + lora.hash_lora_state(user_network),
            base=base if is_base_intact else None,
            is_lora_disabled=False,
        )

    def _select_dtype(self, checkpoint: Checkpoint) -> torch.dtype:
        if self.settings.dtype != "auto":
            return getattr(torch, self.settings.dtype)
        if self.target is not None:
            return self.target.dtype
        # Most CPUs are far slower in half precision. On a GPU, a checkpoint is not rounded further.
        return torch.float32 if self.device.type == "cpu" else checkpoint.get_stored_dtype()

    def _select_quantization(self, requested: Checkpoint, config: dict[str, Any]) -> str | None:
        """Return how to round a floating-point base. A full fine-tune already contains the rounding of its base."""
        if self.target is None and not requested.is_lora and not self.is_for_training:
            return None
        is_other_family = self.target is not None and not self.target.has_model_type_of(config)
        quantization: str | None = "none" if is_other_family else self.settings.quantization
        if requested.is_lora and (quantization == "auto" or self.target is not None):
            quantization = requested.training_record.get("quantization", quantization)
        if quantization == "auto" and self.target is not None:
            quantization = self.target.quantization
        if quantization in (None, "auto", "none"):
            return None
        require_bitsandbytes()
        return quantization

    @property
    def _device_map(self) -> Any:
        device_map = self.settings.device_map
        if device_map is None or (self.target is not None and self.settings.ref_device is not None):
            return {"": self.device}
        return json.loads(device_map) if device_map.startswith("{") else device_map


def get_model_name(source: Any) -> str:
    if isinstance(source, str | Path):
        return str(source)
    return getattr(source, "name_or_path", getattr(source, "name", "")) or type(source).__name__
