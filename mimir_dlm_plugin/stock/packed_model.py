"""The forward pass of a transformers model on packed batches. It calls the model's submodules and modifies none."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mimir_dlm_plugin.packing import Batch, OutputHead
from mimir_dlm_plugin.packing.verification import VerifiedKernel
from mimir_dlm_plugin.stock import layers
from mimir_dlm_plugin.stock.architectures import ArchitectureSpec
from mimir_dlm_plugin.stock.layers import PackedLayer, Rotation
from mimir_dlm_plugin.utils.devices import get_execution_device

# Above this fraction of distinct rows, gathering them costs more than it saves.
_MAX_DISTINCT_ROW_FRACTION = 0.9


class PackedModel(nn.Module):
    """Maps a `Batch` to the last hidden states of its `rows`. It keeps no state between calls."""

    kernel = VerifiedKernel("The compiled layer")

    def __init__(self, network: Any, spec: ArchitectureSpec, first_position: int) -> None:
        super().__init__()
        body, layer_class = network.base_model, getattr(layers, spec.layer_class)
        self.embeddings = body.get_submodule(spec.embeddings)
        self.position_embeddings = spec.position_embeddings and body.get_submodule(spec.position_embeddings)
        self.rotary_embeddings: Any = getattr(body, "rotary_emb", None)
        stock_layers = body.get_submodule(spec.layers)
        self.layers: Any = nn.ModuleList(layer_class(layer, body.config) for layer in stock_layers)
        self.final_norm = (
            layers.fuse_rms_norm(body.get_submodule(spec.final_norm)) if spec.final_norm else nn.Identity()
        )
        self.gradient_checkpointing = False
        self._first_position, self._embeds_positions = first_position, layer_class is layers.BertLayer
        self._devices = list(map(get_execution_device, stock_layers))
        self._norm_device = get_execution_device(self.final_norm) if spec.final_norm else self._devices[-1]
        # Routing gives tensors whose shapes depend on the data.
        self._has_experts = any(name.endswith(".experts") for name, _ in stock_layers.named_modules())
        self._verification_token = object()

    def forward(self, batch: Batch) -> Tensor:
        positions = batch.position_ids + self._first_position
        states = self._embed(batch.input_ids, positions)
        rotations = self._compute_rotations(states, positions)
        batch.show_hidden(states)
        for index, (layer, device) in enumerate(zip(self.layers, self._devices, strict=True)):
            output_rows = batch.rows.to(device) if index == len(self.layers) - 1 and not batch.watched else None
            run_layer = functools.partial(self._run_layer, deduplicate=index == 0 and not torch.is_grad_enabled())
            if self.gradient_checkpointing and torch.is_grad_enabled():
                run_layer = functools.partial(checkpoint, run_layer, use_reentrant=False, preserve_rng_state=False)
            states = layer(
                run_layer, states.to(device), rotations.get((layer.rotation_key, device)), batch, output_rows
            )
            batch.show_hidden(states)
        states = states[0, batch.rows.to(states.device)] if batch.watched else states[0]
        return self.final_norm(states.to(self._norm_device))

    def _embed(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        if self._embeds_positions:
            return self.embeddings(input_ids=input_ids, position_ids=positions)
        states = self.embeddings(input_ids)
        return states + self.position_embeddings(positions).to(states.device) if self.position_embeddings else states

    def _compute_rotations(self, states: Tensor, positions: Tensor) -> dict[tuple[str, torch.device], Rotation]:
        rotations: dict[tuple[str, torch.device], Rotation] = {}
        for key in {layer.rotation_key for layer in self.layers} if self.rotary_embeddings else ():
            cos, sin = self.rotary_embeddings(states, positions, *filter(None, [key]))
            for device in set(self._devices):
                rotations[key, device] = Rotation(cos.to(device), sin.to(device), positions.to(device))
        return rotations

    def _run_layer(
        self,
        layer: PackedLayer,
        states: Tensor,
        rotation: Rotation | None,
        batch: Batch,
        output_rows: Tensor | None,
        *,
        deduplicate: bool = False,
    ) -> Tensor:
        projected = self._project_distinct_rows(layer, states, rotation, batch) if deduplicate else None
        projected = projected or self._run_half(layer, "project", batch.is_compiled, states, rotation)
        query, key, value = (heads.transpose(1, 2) for heads in projected)
        attended = batch.attend(query, key, value, layer.scale, layer.window).flatten(2)
        if layer.routing_block_size:
            states = self._run_half(layer, "finish", False, states, attended, batch.position_ids.to(states.device))
            return states if output_rows is None else states[:, output_rows]
        if output_rows is None:
            return self._run_half(layer, "finish", batch.is_compiled and not self._has_experts, states, attended)
        states, attended = states[:, output_rows], attended[:, output_rows]
        return layer.finish(states, attended) if states.shape[1] else states

    def _run_half(self, layer: PackedLayer, name: str, is_compiled: bool, *inputs: Any) -> Any:
        method = getattr(type(layer), name)
        if not is_compiled:
            return method(layer, *inputs)
        case = (self._verification_token, name, inputs[0].device, inputs[0].shape[1].bit_length())
        return self.kernel.run(case, lambda: _compile_method(method)(layer, *inputs), lambda: method(layer, *inputs))

    def _project_distinct_rows(
        self, layer: PackedLayer, states: Tensor, rotation: Rotation | None, batch: Batch
    ) -> tuple[Tensor, ...] | None:
        """The first layer's input depends only on token and position, so the masks of one text share most rows.

        It is not used with gradients, which a GPU would sum over a shared row in a nondeterministic order.
        """
        distinct, inverse = (indices.to(states.device) for indices in batch.find_distinct_rows())
        if len(distinct) > _MAX_DISTINCT_ROW_FRACTION * len(inverse):
            return None
        rotation = rotation and Rotation(*(tensor[:, distinct] for tensor in rotation))
        return tuple(heads.index_select(1, inverse) for heads in layer.project(states[:, distinct], rotation))


@functools.cache
def _compile_method(method: Callable[..., Any]) -> Callable[..., Any]:
    """All layers and token counts share the compiled code, and so do models of one architecture."""
    return torch.compile(method, dynamic=True, fullgraph=True)


def create_output_head(network: Any, spec: ArchitectureSpec) -> OutputHead:
    modules = [nn.GELU() if path == "gelu" else network.get_submodule(path) for path in spec.head_transform]
    return OutputHead(nn.Sequential(*modules), network.get_output_embeddings())
