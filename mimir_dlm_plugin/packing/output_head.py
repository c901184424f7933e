"""The language-model head in a form that the engine can evaluate in tiles and in float32."""

import torch
from torch import Tensor, nn


class OutputHead(nn.Module):
    """`projection(transform(hidden_states))`, limited to the first `vocabulary_size` logits if that is given.

    With `soft_cap`, each logit x becomes `soft_cap * tanh(x / soft_cap)`, in float32.
    """

    def __init__(
        self,
        transform: nn.Module,
        projection: nn.Module,
        vocabulary_size: int | None = None,
        *,
        soft_cap: float | None = None,
    ) -> None:
        super().__init__()
        self.transform, self.projection, self.vocabulary_size = transform, projection, vocabulary_size
        self.soft_cap = soft_cap

    def forward(self, hidden_states: Tensor) -> Tensor:
        states, weight = self.transform(hidden_states), getattr(self.projection, "weight", None)
        # A head can be kept in float32 on a half-precision body.
        if weight is not None and weight.is_floating_point():
            states = states.to(weight.dtype)
        return self.apply_soft_cap(self.projection(states)[..., : self.vocabulary_size])

    def apply_soft_cap(self, logits: Tensor) -> Tensor:
        """Without gradients, this may overwrite `logits`."""
        if not self.soft_cap:
            return logits
        if torch.is_grad_enabled():
            return (logits.float() / self.soft_cap).tanh() * self.soft_cap
        return logits.float().div_(self.soft_cap).tanh_().mul_(self.soft_cap)
