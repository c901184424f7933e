"""Matches a base model's vocabulary to that of a fine-tune that was trained after `resize_token_embeddings`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from mimir_dlm_plugin.adapter import Weights
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.models.model import Model, WeightsHandle
from mimir_dlm_plugin.tokenization.encoder import Encoder

_EMBEDDING_TENSOR_NAME = re.compile(
    r"(?<![^.])(?:embed_tokens|wte|word_embeddings|tok_embeddings|embed_in|embed_out|lm_head|decoder)"
    r"\.(?:token_adapter\.)?(?:(?:base_layer\.|lora_B\.)?weight|lora_embedding_A)$"
)


def infer_vocabulary_size(lora_weights: Weights, lora_config: Mapping[str, Any], base_size: int) -> int:
    """Return the number of embedding rows during training. `lora_weights` have the loaded network's names."""
    for name, tensor in lora_weights.items():
        if _EMBEDDING_TENSOR_NAME.search(name):
            return tensor.shape[1 if name.endswith("lora_embedding_A") else 0]
    indices = lora_config.get("trainable_token_indices") or []
    index_lists = indices.values() if isinstance(indices, dict) else [indices]
    return max([base_size, *(index + 1 for index_list in index_lists for index in index_list)])


def lacks_added_tokens(reference: Model, target: Model) -> bool:
    """Whether the target's tokenizer extends the reference's by tokens that the reference cannot read."""
    if not target.has_model_type_of(reference.adapter.config):
        return False
    if not reference.encoder.vocabulary.items() <= target.encoder.vocabulary.items():
        return False
    max_token_id = max(*target.encoder.vocabulary.values(), target.traits.mask_id or 0)
    has_too_few_rows = reference.vocabulary_size <= max_token_id < target.vocabulary_size
    return has_too_few_rows or not reference.encoder.has_compatible_vocabulary(target.encoder)


def add_target_tokens(reference: Model, target: Model) -> Model:
    """Return a reference that can read every token of the target."""
    if not reference.encoder.has_compatible_vocabulary(target.encoder):
        return resize_vocabulary(reference, target.encoder.tokenizer, target.vocabulary_size)
    # Only special tokens were added. Their rows take a negligible share of the probability, so the fingerprint is
    # that of the unresized model, under which stored runs have it.
    resized = resize_vocabulary(reference, reference.encoder.tokenizer, target.vocabulary_size)
    return replace(resized, hash_weights=reference.hash_weights)


def resize_vocabulary(model: Model, tokenizer: Any, row_count: int) -> Model:
    """Return `model` with `tokenizer`, and with embeddings of `row_count` rows once it is loaded."""

    def load_network() -> Any:
        network = model.weights_handle.load()
        _resize_embeddings(network, row_count)
        return network

    return replace(
        model,
        encoder=Encoder(tokenizer, model.traits, row_count),
        weights_handle=WeightsHandle(load_network, model.weights_handle.device, model.weights_handle.estimate_bytes),
        hash_weights=lambda: f"{model.hash_weights()} {row_count} rows",
        resized_row_count=row_count,
    )


@torch.no_grad()
def _resize_embeddings(network: Any, row_count: int) -> None:
    """Resize in place. A new row is the mean of the old rows, which is the expectation of transformers' random one."""
    if not hasattr(network, "resize_token_embeddings"):
        raise AuditError(f"The fine-tune has {row_count} tokens, and {type(network).__name__} cannot be resized.")
    old_row_count = len(network.get_input_embeddings().weight)
    with torch.random.fork_rng():
        network.resize_token_embeddings(row_count, mean_resizing=False)
    for module in (network.get_input_embeddings(), network.get_output_embeddings()):
        for parameter in module.parameters():
            parameter[old_row_count:] = parameter[:old_row_count].mean(0, dtype=torch.float32)
