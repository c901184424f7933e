"""Converts the tensors of a bitsandbytes checkpoint to the floating-point values that they represent."""

import importlib.util
from collections.abc import Mapping
from typing import Any

lazy import bitsandbytes
lazy import torch

from mimir_dlm_plugin.adapter import Weights
from mimir_dlm_plugin.core.errors import AuditError

_STATE_INFIX, _INT8_SCALE_SUFFIX = ".quant_state.bitsandbytes__", ".SCB"
_STATE_SUFFIXES = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")


def is_bitsandbytes_installed() -> bool:
    return importlib.util.find_spec("bitsandbytes") is not None


def require_bitsandbytes() -> None:
    if not is_bitsandbytes_installed():
        raise AuditError("Quantised weights need bitsandbytes. Run `pip install 'mimir-dlm-plugin[qlora]'`.")


def get_stored_quantization(config: Mapping[str, Any]) -> str | None:
    """Return the value of --quantization that `config` describes. Raise for a method other than bitsandbytes."""
    settings = config.get("quantization_config")
    if not settings:
        return None
    method = "bitsandbytes" if settings.get("load_in_4bit") or settings.get("load_in_8bit") else None
    method = settings.get("quant_method", method)
    if method != "bitsandbytes":
        raise AuditError(
            f"The checkpoint is quantised with quant_method={method!r}; only 'bitsandbytes' is supported. Load it "
            "with transformers, dequantise it, and audit the result of save_pretrained."
        )
    require_bitsandbytes()
    if settings.get("load_in_8bit"):
        return "int8"
    return settings.get("bnb_4bit_quant_type", "fp4") + ("_double" if settings.get("bnb_4bit_use_double_quant") else "")


def dequantize_weights(weights: Weights, dtype: torch.dtype | None) -> Weights:
    """Return `weights` with each quantised matrix expanded to `dtype` and its quantisation state removed."""
    is_quantized = any(_STATE_INFIX in name or name.endswith(_INT8_SCALE_SUFFIX) for name in weights)
    return _expand_matrices(weights, dtype) if is_quantized else dict(weights)


def _expand_matrices(weights: Weights, dtype: torch.dtype | None) -> Weights:
    result = dict(weights)
    for state_name in [name for name in weights if _STATE_INFIX in name]:
        name = state_name.partition(_STATE_INFIX)[0]
        names = [state_name, *(name + suffix for suffix in _STATE_SUFFIXES if name + suffix in weights)]
        packed = weights[name]
        state = bitsandbytes.functional.QuantState.from_dict({key: result.pop(key) for key in names}, packed.device)
        result[name] = bitsandbytes.functional.dequantize_4bit(packed, state).to(dtype=dtype)
    for scale_name in [name for name in weights if name.endswith(_INT8_SCALE_SUFFIX)]:
        module_name = scale_name.removesuffix(_INT8_SCALE_SUFFIX)
        result.pop(f"{module_name}.weight_format", None)
        result[f"{module_name}.weight"] = bitsandbytes.functional.int8_vectorwise_dequant(
            weights[f"{module_name}.weight"], result.pop(scale_name)
        ).to(dtype=dtype)
    return result
