"""Attaches LoRA adapters, through PEFT, to networks whose modules may have been renamed."""

import copy
import json
import re
from collections.abc import Mapping
from typing import Any

lazy import peft
lazy import torch
lazy from torch import nn
lazy from transformers.pytorch_utils import Conv1D

from mimir_dlm_plugin.adapter import Adapter, Weights
from mimir_dlm_plugin.checkpoint_io.weights import check_weights, format_shape_mismatch
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.texts import compute_digest
from mimir_dlm_plugin.models.expert_lora import attach_expert_loras
from mimir_dlm_plugin.models.fingerprint import hash_tensors

_PEFT_PREFIX = "base_model.model."
_PEFT_TENSOR_NAME = r"\.(lora_\w+|modules_to_save|trainable_tokens_delta)\."
_PEFT_STATE_ATTRIBUTES = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling", "use_dora")
# A state dict that was saved without PEFT keeps the adapter's name.
_DEFAULT_ADAPTER_NAME = re.compile(r"(\.lora_\w+)\.default(?=\.|$)|\.modules_to_save(?:\.default)?(?=\.)")
_REMEDY = "Check that the LoRA is complete and was trained on this base model (set another with --lora_base)."
# The values of `init_lora_weights` that are known to leave the base weights unchanged, unlike PiSSA or OLoRA.
_NON_MODIFYING_INITS = (True, False, "gaussian", "orthogonal")
_LANGUAGE_MODEL_PREFIX = "model.language_model."


def validate_config(config: Mapping[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise AuditError(f"The adapter has peft_type={config.get('peft_type')!r}, not a LoRA. Merge it first.")
    if config.get("alora_invocation_tokens"):
        raise AuditError("The LoRA has alora_invocation_tokens, and activated LoRAs are not supported.")


def preserves_base(config: Mapping[str, Any]) -> bool:
    """Whether attaching a LoRA with this config leaves the base model's layers and weights unchanged."""
    return config.get("init_lora_weights", True) in _NON_MODIFYING_INITS and not config.get("layer_replication")


def normalize_names(weights: Weights) -> Weights:
    """Name each tensor by its module in the base model. Omit the frozen originals of `modules_to_save`."""
    return {
        _DEFAULT_ADAPTER_NAME.sub(r"\1", name.split(_PEFT_PREFIX, 1)[-1]): tensor
        for name, tensor in weights.items()
        if ".original_module." not in name
    }


def attach_trained_lora(network: Any, adapter: Adapter, config: Any, saved_weights: Weights) -> None:
    """Add a LoRA to `network`, in place. `config` and the normalized `saved_weights` use the checkpoint's names."""
    if any(weight.is_meta for weight in network.parameters()):
        raise AuditError("--device_map offloads some layers, which cannot hold a LoRA. Merge it into its base first.")
    config = copy.deepcopy(config)
    stock_weights = _select_language_model(network, adapter.to_stock(dict(saved_weights)))
    if stock_weights.keys() != saved_weights.keys() and (config.rank_pattern or config.alpha_pattern):
        raise AuditError(
            f"The LoRA's rank_pattern or alpha_pattern cannot be mapped to the {adapter.name} adapter's module names. "
            "Merge it into its base first."
        )
    weights = attach_expert_loras(network, stock_weights, config)
    if not weights:
        return
    if weights.keys() != saved_weights.keys():
        _retarget_config(config, weights)
    # The task type only selects a wrapper for generation, which would not suit a renamed network.
    config.task_type = config.base_model_name_or_path = None
    with torch.random.fork_rng():
        peft_model = peft.get_peft_model(network, config)
    weights = {_PEFT_PREFIX + name: tensor for name, tensor in weights.items()}
    expected = peft.get_peft_model_state_dict(peft_model, save_embedding_layers=False)
    mismatched = [
        format_shape_mismatch(name.removeprefix(_PEFT_PREFIX), weights[name].shape, tensor.shape)
        for name, tensor in expected.items()
        if name in weights and weights[name].shape != tensor.shape
    ]
    check_weights(expected.keys() - weights.keys(), [], mismatched, _REMEDY)
    unexpected = peft.set_peft_model_state_dict(peft_model, weights).unexpected_keys
    if config.trainable_token_indices and getattr(network.config, "tie_word_embeddings", False):
        # A tied head repeats the rows of the input embeddings.
        unexpected = [name for name in unexpected if not name.endswith("trainable_tokens_delta")]
    check_weights([], unexpected, remedy=_REMEDY)


def _select_language_model(network: Any, weights: Weights) -> Weights:
    """Map a LoRA of a multimodal class onto the text-only class that its base loads as. Images are not audited."""
    if not any(name.startswith(_LANGUAGE_MODEL_PREFIX) for name in weights) or hasattr(network.model, "language_model"):
        return weights
    return {
        name.replace(_LANGUAGE_MODEL_PREFIX, "model.", 1): tensor
        for name, tensor in weights.items()
        if name.startswith((_LANGUAGE_MODEL_PREFIX, "lm_head."))
    }


def _retarget_config(config: Any, weights: Weights) -> None:
    """Replace the config's module patterns by the names of the modules that have tensors in `weights`."""
    config.target_modules = {name.split(".lora_")[0] for name in weights if ".lora_" in name}
    config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
    if config.modules_to_save:
        is_wrapped = re.compile(r"\.(lora_|base_layer|token_adapter)").search
        config.modules_to_save = sorted({name.rpartition(".")[0] for name in weights if not is_wrapped(name)})
    if isinstance(config.trainable_token_indices, dict):
        module_names = [name.split(".token_adapter")[0] for name in weights if name.endswith("trainable_tokens_delta")]
        index_lists = {tuple(indices) for indices in config.trainable_token_indices.values()}
        if len(index_lists) > 1:
            raise AuditError("The LoRA's trainable_token_indices differ between modules. Merge it into its base first.")
        config.trainable_token_indices = {name: list(indices) for name in module_names for indices in index_lists}


def attach_new_lora(network: Any, adapter: Adapter, rank: int, alpha: int) -> Any:
    """Add a new LoRA to the linear modules of the layers. Return PEFT's wrapper, which saves it."""
    head_modules = {*adapter.head(network).modules(), getattr(network, "get_output_embeddings", lambda: None)()}
    linear_modules = {
        name: module
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module not in head_modules
    }
    is_transposed = any(isinstance(module, Conv1D) for module in linear_modules.values())
    config = peft.LoraConfig(
        r=rank, lora_alpha=alpha, target_modules=list(linear_modules), fan_in_fan_out=is_transposed
    )
    return peft.get_peft_model(network, config)


def is_merged(network: nn.Module) -> bool:
    return any(module.merged for module in network.modules() if hasattr(module, "lora_A"))


def is_adapter_tensor(name: str) -> bool:
    """Whether `name` is of a tensor that PEFT added, which a network without its LoRA does not use."""
    return re.search(_PEFT_TENSOR_NAME, name) is not None


def hash_lora_state(network: Any) -> str:
    return hash_tensors(network, _PEFT_TENSOR_NAME) + hash_lora_settings(network)


def hash_lora_settings(network: Any) -> str:
    """Hash the settings that decide which adapters apply and how strongly."""
    settings = [
        [name, *(vars(module).get(attribute) for attribute in _PEFT_STATE_ATTRIBUTES)]
        for name, module in network.named_modules()
        if "_active_adapter" in vars(module)
    ]
    return compute_digest([json.dumps(settings, sort_keys=True, default=str)])
