"""A LoRA layer for inference, without PEFT's float32 copies of the layer's input and output."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional


class FusedLoraLinear(lora.Linear):
    """Accumulates the low-rank product into the base layer's output. With gradients it is PEFT's layer."""

    @staticmethod
    def supports(module: Any) -> bool:
        if type(module) is not lora.Linear or type(module.base_layer) is not nn.Linear or module.lora_variant:
            return False
        # A trained factor's small values underflow in float16.
        return module.base_layer.weight.dtype != torch.float16 and all(
            factor.bias is None for factor in module.lora_B.values()
        )

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return super().forward(x)
        rows = x.reshape(-1, x.shape[-1])
        output = self.base_layer(rows)
        for name in self.active_adapters:
            if name in self.lora_A:
                projected = functional.linear(rows.to(output), self.lora_A[name].weight.to(output.dtype))
                output.addmm_(projected, (self.scaling[name] * self.lora_B[name].weight).to(output.dtype).T)
        return output.view(*x.shape[:-1], output.shape[-1])
