"""Selects the library for float32 linear layers on a CPU. MKL, torch's default, uses AVX-512 only on some vendors."""

import contextlib
import functools
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mimir_dlm_plugin.packing.verification import VerifiedKernel

# Below this number of weights, oneDNN's cost for each call exceeds its gain.
_MIN_WEIGHT_COUNT = 2**17
_MIN_SPEED_UP = 1.2


class OneDnnMode(TorchFunctionMode):
    """Redirects the current thread's large `linear` calls, unless they need gradients."""

    kernel = VerifiedKernel("oneDNN")

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.linear and not kwargs and _is_supported(*args) and _is_onednn_faster():
            return self.kernel.run(args[1].shape, lambda: _apply_onednn(*args), lambda: function(*args))
        return function(*args, **kwargs or {})


def select_matmul_backend(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    has_avx512 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return OneDnnMode() if has_avx512 else contextlib.nullcontext()


def _is_supported(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    is_plain = type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and weight.dtype == torch.float32
    return is_plain and weight.numel() >= _MIN_WEIGHT_COUNT and rows.numel() > 0 and not torch.is_grad_enabled()


def _apply_onednn(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


@functools.cache
def _is_onednn_faster() -> bool:
    matrix = torch.ones(768, 768, dtype=torch.float32, device="cpu")
    default_seconds, onednn_seconds = (
        min(timeit.repeat(functools.partial(linear, matrix, matrix), number=1, repeat=5))
        for linear in (functional.linear, _apply_onednn)
    )
    return default_seconds > _MIN_SPEED_UP * onednn_seconds
