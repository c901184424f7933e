"""A private copy of a module tree that shares the original's weights, so that an audit never modifies a model."""

import copy
from typing import Any

import torch
from torch import nn
lazy from accelerate.hooks import add_hook_to_module
lazy from accelerate.utils import has_offloaded_params

from mimir_dlm_plugin.core.errors import AuditError
lazy from mimir_dlm_plugin.models.fused_lora import FusedLoraLinear


class ModuleOverride(nn.Module):
    """Holds a module with and without a LoRA. An inference copy contains one of the two."""

    def __init__(self, original: nn.Module, adapted: nn.Module) -> None:
        super().__init__()
        self.original, self.adapted = original, adapted


def create_inference_copy(network: nn.Module, *, with_lora: bool = True) -> Any:
    """Return a copy in evaluation mode. Its parameters alias the original's storage and have their own gradients."""
    copies: dict[int, Any] = {}

    def copy_parameter(parameter: Any) -> Any:
        # A quantised parameter has state of its own, and never has a gradient.
        if type(parameter) is not nn.Parameter:
            return parameter
        return copies.setdefault(id(parameter), nn.Parameter(_create_alias(parameter), requires_grad=False))

    def copy_module(module: Any) -> Any:
        if module is None:
            return None
        module = _resolve_peft_wrapper(module, with_lora)
        # Accelerate loads offloaded weights into the original module for the duration of each call.
        if has_offloaded_params(module):
            return module
        if id(module) not in copies:
            copied = copies[id(module)] = copy.copy(module)
            if "lora_A" in module._modules:
                _fuse_lora(copied)
            state = vars(copied)
            state |= {name: value.copy() for name, value in state.items() if isinstance(value, dict | set)}
            state["_parameters"] = {name: copy_parameter(value) for name, value in state["_parameters"].items()}
            state["_modules"] = {name: copy_module(value) for name, value in state["_modules"].items()}
            state["_buffers"] = {name: _create_alias(value) for name, value in state["_buffers"].items()}
            state["training"] = False
            # In evaluation mode, bitsandbytes would otherwise repack the shared 4-bit weight in place.
            if "support_avx512bf16_for_cpu" in state:
                state["support_avx512bf16_for_cpu"] = False
            # Gradient checkpointing adds this hook, which would extend the graph of a backward pass to all layers.
            for key, forward_hook in module._forward_hooks.items():
                if getattr(forward_hook, "__name__", "").startswith("make_inputs_require_grad"):
                    del state["_forward_hooks"][key]
            # These are bound to the original: Accelerate's device hook or autocast, and torch.compile's wrapper.
            for name in ("forward", "_old_forward", "_original_forward", "_compiled_call_impl"):
                state.pop(name, None)
            if hook := state.pop("_hf_hook", None):
                add_hook_to_module(copied, copy.copy(hook))
        return copies[id(module)]

    return copy_module(network)


@torch.inference_mode(False)
def _create_alias(tensor: Any) -> Any:
    """Return a tensor with the same storage. Autograd can save it even if `tensor` was created in inference mode."""
    if tensor is None:
        return None
    if not tensor.is_inference():
        return tensor.detach()
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _fuse_lora(module: Any) -> None:
    if FusedLoraLinear.supports(module):
        module.__class__ = FusedLoraLinear


def _resolve_peft_wrapper(module: Any, with_lora: bool) -> Any:
    """Return the module that a PEFT wrapper would delegate to, or `module` itself if it computes a LoRA."""
    if isinstance(module, ModuleOverride):
        return module.adapted if with_lora else module.original
    children = module._modules
    if "original_module" in children:
        is_enabled = with_lora and not module.disable_adapters
        if "modules_to_save" not in children:
            return module if is_enabled else module.original_module
        names = [name for name in module.active_adapters if is_enabled and name in module.modules_to_save]
        return module.modules_to_save[names[0]] if names else module.original_module
    if "base_layer" not in children:
        return module
    if module.merged and module.disable_adapters:
        raise AuditError("The LoRA is merged and also disabled. Call unmerge_adapter() before the audit.")
    if with_lora and not (module.merged or module.disable_adapters):
        return module
    return _resolve_peft_wrapper(module.base_layer, with_lora)
