"""A view of a model whose weights are moved along a direction. The model's own weights are not modified."""

import dataclasses
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor, nn
from torch.nn import functional

from mimir_dlm_plugin.derivatives import Direction
from mimir_dlm_plugin.models.inference_copy import create_inference_copy
from mimir_dlm_plugin.models.linear_layers import iterate_linear_layers
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.utils.devices import get_execution_device


@dataclass(eq=False, kw_only=True)
class ShiftedModel(Model):
    """Each matrix that `directions` names has `distance` times its direction added."""

    original: Model
    directions: Mapping[str, Direction]
    distance: float
    _networks: weakref.WeakKeyDictionary[Any, Any] = field(default_factory=weakref.WeakKeyDictionary)
    """The key is the unshifted network, so the shifted one is released with it."""

    @classmethod
    def from_model(cls, model: Model, directions: Mapping[str, Direction], distance: float) -> Self:
        fields = {field.name: getattr(model, field.name) for field in dataclasses.fields(model)}
        return cls(**fields, original=model, directions=directions, distance=distance)

    @property
    def unshifted(self) -> Model:
        return self.original

    @property
    def network(self) -> Any:
        original = self.original.network
        if original not in self._networks:
            network = create_inference_copy(original)
            layers = dict(iterate_linear_layers(network))
            shifted = {layers[name]: self._shift(layers[name], value) for name, value in self.directions.items()}
            for module in list(network.modules()):
                module._modules |= {name: shifted[child] for name, child in module.named_children() if child in shifted}
            self._networks[original] = network
        return self._networks[original]

    def _shift(self, layer: Any, direction: Direction) -> nn.Module:
        device = get_execution_device(layer)
        left = direction.left.to(device) * self.distance
        if direction.right is not None:
            return _ShiftedLayer(layer, direction.right.to(device, self.dtype), left.to(self.dtype))
        if type(layer) is not nn.Linear or hasattr(layer, "_hf_hook"):
            return _ShiftedLayer(layer, left.to(self.dtype))
        # A second matrix product would double the layer's cost.
        layer.weight = nn.Parameter(left.add_(layer.weight).to(layer.weight.dtype), requires_grad=False)
        return layer


class _ShiftedLayer(nn.Module):
    """Adds the product of `factors`, applied in order, to the output of `layer`."""

    def __init__(self, layer: nn.Module, *factors: Tensor) -> None:
        super().__init__()
        self.layer, self.factors = layer, factors

    @property
    def weight(self) -> Any:
        """Some models read their layers' dtype and device."""
        return self.layer.weight

    def forward(self, states: Tensor) -> Tensor:
        output, shift = self.layer(states), states.to(self.factors[0])
        for factor in self.factors:
            shift = functional.linear(shift, factor)
        return output + shift.to(output)
