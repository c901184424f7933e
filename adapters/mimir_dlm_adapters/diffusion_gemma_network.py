"""DiffusionGemma's forward pass on packed batches. It calls the transformers model's submodules and modifies none."""

from typing import Any

from torch import Tensor

from mimir_dlm_plugin.packing import Batch
from mimir_dlm_plugin.packing.canvas import CanvasBatch
from mimir_dlm_plugin.stock.layers import Rotation, rotate
from mimir_dlm_plugin.utils.devices import get_execution_device


def run_encoder(network: Any, batch: Batch) -> Tensor:
    """Return the causal encoder's last hidden states at `batch.rows`."""
    encoder = _Stack(network.model.encoder.language_model, batch)
    for index in range(encoder.layer_count):
        attended = batch.attend(*encoder.project(index), *encoder.get_scale_and_window(index))
        encoder.finish(index, attended)
    return encoder.normalize_output()


def run_decoder(network: Any, batch: CanvasBatch) -> Tensor:
    """Return the decoder's last hidden states at `batch.rows`.

    The two stacks advance together, so only one layer's keys and values exist at a time.
    """
    decoder, prefixes = _Stack(network.model.decoder, batch), batch.prefixes
    # A zero signal is the absence of self-conditioning, but the module still normalises the embeddings.
    states = decoder.states.to(get_execution_device(network.model.decoder.self_conditioning))
    decoder.states = network.model.decoder.self_conditioning(states, states.new_zeros(1, 1, states.shape[-1]))
    encoder = None if prefixes is None else _Stack(network.model.encoder.language_model, prefixes)
    for index in range(decoder.layer_count):
        scale, window = decoder.get_scale_and_window(index)
        prefix_key_value: tuple[Tensor, ...] = ()
        if encoder is not None and prefixes is not None:
            heads = encoder.project(index)
            prefix_key_value = heads[1:]
            if index < decoder.layer_count - 1:
                encoder.finish(index, prefixes.attend(*heads, scale, window))
        decoder.finish(index, batch.attend(*decoder.project(index), prefix_key_value, scale, window))
    return decoder.normalize_output()


class _Stack:
    """The hidden states of one batch in the encoder or the decoder. Each has its own modules, and so its own LoRA."""

    def __init__(self, module: Any, batch: Batch | CanvasBatch) -> None:
        self._module, self._rows, self.layer_count = module, batch.rows, len(module.layers)
        self.states: Tensor = module.embed_tokens(batch.input_ids.to(get_execution_device(module.embed_tokens)))
        positions = batch.position_ids.to(self.states.device)
        self._rotations = {
            layer_type: (*module.rotary_emb(self.states, positions, layer_type), positions)
            for layer_type in module.unique_layer_types
        }

    def get_scale_and_window(self, index: int) -> tuple[float, int | None]:
        attention = self._module.layers[index].self_attn
        return attention.scaling, attention.sliding_window

    def project(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the layer's query, key and value, each (1, heads, tokens, width)."""
        layer = self._module.layers[index]
        attention, device = layer.self_attn, get_execution_device(layer)
        self.states = self.states.to(device)
        rotation = Rotation(*(tensor.to(device) for tensor in self._rotations[attention.layer_type]))
        states, shape = layer.input_layernorm(self.states), (-1, attention.head_dim)
        query, key = attention.q_proj(states).unflatten(-1, shape), attention.k_proj(states).unflatten(-1, shape)
        # A full-attention layer has one projection for both keys and values.
        value = key if attention.v_proj is None else attention.v_proj(states).unflatten(-1, shape)
        query, key = rotate(attention.q_norm(query), rotation), rotate(attention.k_norm(key), rotation)
        return query.transpose(1, 2), key.transpose(1, 2), attention.v_norm(value).transpose(1, 2)

    def finish(self, index: int, attended: Tensor) -> None:
        """Compute the layer's output from that of its attention. The last layer computes only the required rows."""
        layer, states, attended = self._module.layers[index], self.states[0], attended[0].flatten(1)
        if index == self.layer_count - 1:
            rows = self._rows.to(states.device)
            states, attended = states[rows], attended[rows]
        if len(states):
            states = states + layer.post_attention_layernorm(layer.self_attn.o_proj(attended))
            dense = layer.post_feedforward_layernorm_1(layer.mlp(layer.pre_feedforward_layernorm(states)))
            _, expert_weights, expert_indices = layer.router(states)
            sparse = layer.experts(layer.pre_feedforward_layernorm_2(states), expert_indices, expert_weights)
            states = states + layer.post_feedforward_layernorm(dense + layer.post_feedforward_layernorm_2(sparse))
        self.states = (states * layer.layer_scalar.to(states))[None]

    def normalize_output(self) -> Tensor:
        return self._module.norm(self.states[0].to(get_execution_device(self._module.norm)))
