"""Converts a loaded instance of a family's own class to the stock class that its adapter runs."""

import copy
import re
from typing import Any

from torch import nn
lazy import peft
lazy from accelerate import init_empty_weights

from mimir_dlm_plugin.adapter import Adapter
from mimir_dlm_plugin.checkpoint_io.dequantization import dequantize_weights
from mimir_dlm_plugin.checkpoint_io.weights import remove_wrapper_attributes, rename_weights
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.models import lora
from mimir_dlm_plugin.models.inference_copy import create_inference_copy
from mimir_dlm_plugin.stock import StockAdapter
from mimir_dlm_plugin.utils.devices import get_execution_device
from mimir_dlm_plugin.utils.hub import disable_hub_kernels


def unwrap_network(source: Any) -> Any:
    """Remove the wrappers of DistributedDataParallel, DataParallel and torch.compile."""
    while isinstance(source, nn.Module) and set(source._modules) in ({"module"}, {"_orig_mod"}):
        (source,) = source.children()
    return source


def convert_to_stock(network: Any, adapter: Adapter, dtype: Any) -> Any:
    """Return a network that `adapter` runs, with the weights and active LoRAs of `network`, which is not modified."""
    if not isinstance(adapter, StockAdapter) or adapter.stock_type == adapter.config["model_type"]:
        if getattr(network, "base_model", None) is network:
            raise AuditError("The model has no language-model head. Load it with AutoModelForMaskedLM or ...CausalLM.")
        return network
    if any(parameter.is_meta for parameter in network.parameters()):
        raise AuditError("The loaded model has offloaded layers. Pass its name or directory instead.")
    base = create_inference_copy(network, with_lora=False)
    with disable_hub_kernels():
        return _share_modules(network, base, adapter) or _copy_weights(network, base, adapter, dtype)


def _share_modules(network: Any, base: nn.Module, adapter: StockAdapter) -> Any:
    """Put the linear modules and embeddings of `network`, with their LoRAs and quantisation, into an empty stock one.

    This allocates no weights. Return None unless the two classes have the same modules, which a mixture's do not.
    """
    modules = {
        remove_wrapper_attributes(name): network.get_submodule(name)
        for name, module in base.named_modules()
        if list(module.parameters(recurse=False))
    }
    modules = rename_weights(modules, adapter.renames)
    model_class, config = adapter.get_stock_class_and_config()
    with init_empty_weights(include_buffers=False):
        stock_network = model_class(config)
    stock_modules = {name: module for name, module in stock_network.named_modules() if module._parameters}
    is_head_missing = config.tie_word_embeddings and "lm_head" not in modules
    if stock_modules.keys() - ({"lm_head"} if is_head_missing else set()) != modules.keys():
        return None
    for name, module in modules.items():
        if isinstance(stock_modules[name], nn.Linear | nn.Embedding):
            stock_network.set_submodule(name, module)
        elif stock_modules[name]._parameters.keys() == {"weight"} and module._parameters.get("weight") is not None:
            stock_modules[name].weight = module.weight
        else:
            return None
    if is_head_missing:
        stock_network.lm_head.weight = stock_network.get_input_embeddings().weight
    return stock_network


def _copy_weights(network: Any, base: nn.Module, adapter: StockAdapter, dtype: Any) -> Any:
    state = base.state_dict()
    weights = dequantize_weights({remove_wrapper_attributes(name): tensor for name, tensor in state.items()}, dtype)
    stock_network: Any = adapter.create_network(weights, dtype, {"": get_execution_device(network)})
    layers = [module for module in network.modules() if hasattr(module, "lora_A")]
    if not layers or layers[0].disable_adapters:
        return stock_network
    adapter_names = {name for layer in layers for name in layer.active_adapters}
    if lora.is_merged(network) or len(adapter_names) != 1:
        raise AuditError(
            f"A model of class {type(network).__name__} must have one active, unmerged LoRA; its active adapters are "
            f"{sorted(adapter_names)}. Call set_adapter(NAME), unmerge_adapter() or merge_and_unload() first."
        )
    (adapter_name,) = adapter_names
    config = copy.copy(network.peft_config[adapter_name])
    # PiSSA and similar initialisations have already changed the base weights, which must not change again.
    config.init_lora_weights = True
    weights = peft.get_peft_model_state_dict(network, adapter_name=adapter_name, save_embedding_layers=False)
    weights = {remove_wrapper_attributes(name): tensor for name, tensor in weights.items()}
    # Biases of the base model are already in `stock_network`.
    weights = {name: tensor for name, tensor in weights.items() if not re.search(r"base_layer\.bias$", name)}
    lora.attach_trained_lora(stock_network, adapter, config, weights)
    scales = {layer.scaling[adapter_name] for layer in layers if adapter_name in layer.scaling}
    stock_scales = {module.scaling["default"] for module in stock_network.modules() if hasattr(module, "lora_A")}
    if not stock_scales <= scales:
        raise AuditError(f"The LoRA's scaling is {sorted(scales)}, but its config gives {sorted(stock_scales)}.")
    return stock_network
