"""A network that is being trained, as one `Model` for each step. Its frozen weights are hashed once and not copied."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.models import lora
from mimir_dlm_plugin.models.conversion import convert_to_stock, unwrap_network
from mimir_dlm_plugin.models.fingerprint import hash_named_tensors
from mimir_dlm_plugin.models.inference_copy import create_inference_copy
from mimir_dlm_plugin.models.loader import ModelLoader
from mimir_dlm_plugin.models.model import Model, WeightsHandle
from mimir_dlm_plugin.utils.files import replace_atomically

_SAMPLED_VALUE_COUNT = 64
_HASH_KEY = "weights_hash"


class LiveModel:
    def __init__(self, source: nn.Module, loader: ModelLoader) -> None:
        network = unwrap_network(source)
        self._network: Any = network.get_base_model() if hasattr(network, "get_base_model") else network
        for name, parameter in self._network.named_parameters():
            if parameter.is_meta or (parameter.requires_grad and type(parameter) is not nn.Parameter):
                raise AuditError(
                    f"The parameter {name} ({type(parameter).__name__} on {parameter.device}) is sharded or offloaded, "
                    "so the model cannot be audited in memory. Run `mimir-dlm sweep` on the saved checkpoints."
                )
        # The model is opened only once, since saving a checkpoint edits the config, which is part of the fingerprint.
        model = loader.open(source)
        self._device, self._dtype = model.weights_handle.device, _find_body_dtype(self._network) or model.dtype
        self._adapter = model.adapter
        handle = self._create_handle(lambda: self._network)
        self._template = replace(model, dtype=self._dtype, weights_handle=handle, hash_weights=str, base=None)
        self._index_weights()
        self._snapshot_hash = ""
        self._unsaved_snapshot_path: Path | None = None
        self.base: Model | None = None
        """The model without its LoRA, or else the snapshot, if one is used. It shares the frozen weights."""
        if model.base is not None and all(map(lora.is_adapter_tensor, self._trainable_names)):
            self.base = replace(
                self._template, hash_weights=self._hash_frozen, is_lora_disabled=True, is_reference=True
            )

    def create_target(self, *, requires_base: bool) -> Model:
        """Return the model with the current weights. It is valid until the next optimizer step."""
        if changed_name := self._find_changed_frozen_weight():
            if requires_base:
                raise AuditError(
                    f"{changed_name} was not trainable at the start of training, but is trainable or modified now, so "
                    "the model in memory no longer contains the reference. Pass the initial model as ref_model."
                )
            self.base = None
            self._index_weights()

        def hash_weights() -> str:
            return self._hash_frozen() + self._hash_trainable() + lora.hash_lora_settings(self._network)

        self.release()
        return replace(self._template, hash_weights=hash_weights, base=self.base)

    def release(self) -> None:
        """Drop the inference copies and the loaded snapshot."""
        for model in filter(None, (self._template, self.base)):
            model.weights_handle.release()

    def shares_trainable_weights(self, source: Any) -> bool:
        """Whether training changes `source`, as it changes the object that was passed to `get_peft_model`."""
        pointers = {weight.data_ptr() for weight in self._get_trainable_weights().values()}
        return isinstance(source, nn.Module) and any(weight.data_ptr() in pointers for weight in source.parameters())

    def use_snapshot(self, path: Path, *, is_saved: bool) -> None:
        """Set `base` to the model with the weights in `path`. Unless `is_saved`, call `save_snapshot` next."""
        self._snapshot_hash = _read_snapshot_hash(path) if is_saved else self._hash_trainable()
        self._unsaved_snapshot_path = None if is_saved else path
        weights_hash = self._hash_frozen() + self._snapshot_hash + lora.hash_lora_settings(self._network)
        handle = self._create_handle(lambda: self._load_snapshot(path))
        self.base = replace(self._template, weights_handle=handle, hash_weights=lambda: weights_hash, is_reference=True)

    def save_snapshot(self) -> None:
        """Write the trainable weights, if `use_snapshot` was called and they are not saved yet."""
        if (path := self._unsaved_snapshot_path) is None:
            return
        weights = {name: weight.contiguous() for name, weight in self._get_trainable_weights().items()}
        with replace_atomically(path) as temporary_path:
            try:
                save_file(weights, temporary_path, {_HASH_KEY: self._snapshot_hash})
            except SafetensorError as error:
                raise OSError(str(error)) from error
        self._unsaved_snapshot_path = None

    def _load_snapshot(self, path: Path) -> nn.Module:
        if _read_snapshot_hash(path) != self._snapshot_hash:
            raise AuditError(f"{path} was replaced by the initial weights of another training run.")
        saved_weights, weights = load_file(path), self._get_trainable_weights()
        if _get_shapes(saved_weights) != _get_shapes(weights):
            raise AuditError(f"{path} has other tensors than those that are trainable now. Pass ref_model.")
        name_by_pointer = {weight.data_ptr(): name for name, weight in weights.items()}
        network = create_inference_copy(self._network)
        for parameter in network.parameters():
            if name := name_by_pointer.get(parameter.data_ptr()):
                parameter.data = saved_weights[name].to(parameter)
        return network

    def _create_handle(self, get_network: Callable[[], nn.Module]) -> WeightsHandle:
        return _CastingHandle(
            lambda: convert_to_stock(get_network(), self._adapter, self._dtype), self._device, self._dtype
        )

    def _index_weights(self) -> None:
        parameters = dict(self._network.named_parameters())
        self._trainable_names = [name for name, parameter in parameters.items() if parameter.requires_grad]
        self._frozen_samples = {
            name: _sample_values(parameter) for name, parameter in parameters.items() if not parameter.requires_grad
        }
        self._hash_frozen = functools.cache(self._hash_frozen_tensors)

    def _get_trainable_weights(self) -> dict[str, Tensor]:
        return {name: self._network.get_parameter(name).detach() for name in self._trainable_names}

    def _hash_trainable(self) -> str:
        return hash_named_tensors(self._get_trainable_weights().items())

    def _hash_frozen_tensors(self) -> str:
        """The state dict adds the buffers and the quantisation's scales. A tied weight is hashed once."""
        trainable_ids = {id(self._network.get_parameter(name)) for name in self._trainable_names}
        entry_by_id = {
            id(tensor): (name, tensor)
            for name, tensor in self._network.state_dict(keep_vars=True).items()
            if isinstance(tensor, Tensor) and id(tensor) not in trainable_ids
        }
        return hash_named_tensors(entry_by_id.values())

    def _find_changed_frozen_weight(self) -> str | None:
        """Detect gradual unfreezing, or a LoRA that is merged during training, without hashing the weights again."""
        for name, parameter in self._network.named_parameters():
            if name in self._trainable_names:
                continue
            sample = self._frozen_samples.get(name)
            if sample is None or parameter.requires_grad or not torch.equal(_sample_values(parameter), sample):
                return name
        return None


class _CastingHandle(WeightsHandle):
    """Under autocast, a trainer may keep the norms, embeddings or head in another dtype than the body's."""

    def __init__(self, load: Callable[[], Any], device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(load, device, lambda: 0)
        self._dtype = dtype

    def get_inference_copy(self, *, with_lora: bool) -> Any:
        if with_lora not in self._inference_copies:
            for name, module in super().get_inference_copy(with_lora=with_lora).named_modules():
                is_cast = isinstance(module, nn.Linear | Conv1D | nn.Embedding) or "Norm" in type(module).__name__
                for parameter in module.parameters(recurse=False) if is_cast and ".lora_" not in name else ():
                    # Only a plain parameter belongs to the copy. A quantised one is the trainer's own object.
                    if type(parameter) is nn.Parameter and parameter.is_floating_point():
                        parameter.data = parameter.data.to(self._dtype)
        return super().get_inference_copy(with_lora=with_lora)


def _find_body_dtype(network: nn.Module) -> torch.dtype | None:
    """Return the dtype of most of the parameters' elements, apart from quantised ones and those of a LoRA."""
    element_counts = Counter[torch.dtype]()
    for name, parameter in network.named_parameters():
        if type(parameter) is nn.Parameter and parameter.is_floating_point() and not lora.is_adapter_tensor(name):
            element_counts[parameter.dtype] += parameter.numel()
    return max(element_counts, key=element_counts.__getitem__, default=None)


def _sample_values(parameter: Tensor) -> Tensor:
    """Return no values of a quantised weight, whose layout bitsandbytes changes between training and evaluation."""
    if type(parameter) is not nn.Parameter:
        return torch.empty(0, device="cpu")
    values = parameter.detach().reshape(-1)
    return values[:: len(values) // _SAMPLED_VALUE_COUNT + 1].to("cpu", torch.float32, copy=True)


def _get_shapes(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}


def _read_snapshot_hash(path: Path) -> str:
    try:
        with safe_open(path, "pt") as file:
            return (file.metadata() or {})[_HASH_KEY]
    except (OSError, SafetensorError, KeyError) as error:
        raise AuditError(
            f"The weights from the start of training cannot be read from {path} ({error}). Every process, and a "
            "resumed run, needs that file: pass the same `out` on a shared file system, or pass ref_model."
        ) from error
