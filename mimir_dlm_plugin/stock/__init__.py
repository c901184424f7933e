"""The base of adapters that load a checkpoint into a stock transformers class and run it packed."""

import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

lazy import torch
lazy import transformers
lazy from safetensors.torch import load_file, save_file
lazy from torch import Tensor, nn
lazy from transformers import AutoTokenizer

from mimir_dlm_plugin.adapter import Adapter, Weights, frame, start_id
from mimir_dlm_plugin.checkpoint_io.dequantization import get_stored_quantization
from mimir_dlm_plugin.checkpoint_io.weights import (
    check_weights,
    format_shape_mismatch,
    read_weights,
    remove_common_prefix,
    rename_weights,
)
from mimir_dlm_plugin.core.traits import Hints, Traits
from mimir_dlm_plugin.stock.architectures import ARCHITECTURES
from mimir_dlm_plugin.utils.files import read_json
lazy from mimir_dlm_plugin.packing import Batch
lazy from mimir_dlm_plugin.stock.packed_model import PackedModel, create_output_head

_packed_models: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_MODEL_MAPPINGS = {
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
}
_IGNORED_CONFIG_KEYS = (
    "model_type",
    "architectures",
    "auto_map",
    "transformers_version",
    "attn_implementation",
    "quantization_config",
)
_GENERIC_TOKENIZERS = ("PreTrainedTokenizerFast", "TokenizersBackend")
# Rotary models state far more positions than they were trained on, and a block mask is quadratic.
_MAX_MASKED_CONTEXT = 8192
_MAX_BLOCK_CONTEXT = 4096


class StockAdapter(Adapter):
    """A masked diffusion decoder whose arithmetic equals a stock class's, run with the family's attention pattern."""

    model_types: ClassVar[Mapping[str, str]] = {}
    """The checkpoint's model_type -> the stock one."""
    renames: ClassVar[Mapping[str, str]] = {}
    """The checkpoint's module names -> the stock ones. `{}` matches a layer index."""
    shifted: ClassVar[bool] = False
    auto_class: ClassVar[str] = "AutoModelForCausalLM"

    @classmethod
    def recognises(cls, config: Mapping[str, Any], hints: Hints) -> bool:
        return config.get("model_type") in cls.model_types

    @property
    def stock_type(self) -> str:
        return self.model_types.get(self.config["model_type"], self.config["model_type"])

    @property
    def packs(self) -> bool:
        return self.stock_type in ARCHITECTURES

    def check(self) -> None:
        self.stock_settings()

    def stock_settings(self) -> dict[str, Any]:
        """The arguments of the stock config class. Raise `AuditError` for a setting that the class cannot reproduce."""
        self.require(transformers_weights="model.safetensors")
        get_stored_quantization(self.config)
        return {key: value for key, value in self.config.items() if key not in _IGNORED_CONFIG_KEYS}

    def block_size(self) -> int:
        """The size of the blocks that the family denoises, or 0 for full attention."""
        return 0

    def traits(self, tokenizer: Any) -> Traits:
        hints = self.hints
        block_size = self.block_size() if hints.block_size is None else hints.block_size
        max_context = _MAX_BLOCK_CONTEXT if block_size else _MAX_MASKED_CONTEXT
        lead, tail = frame(tokenizer)
        return Traits(
            context=min(self.get_context_length(), max_context),
            mask_id=self.mask_id(tokenizer),
            shifted=self.shifted if hints.shift_logits is None else hints.shift_logits,
            block_size=block_size,
            lead=lead,
            tail=tail,
            start_id=start_id(tokenizer, self.config),
        )

    def get_context_length(self) -> int:
        settings = self.stock_settings()
        settings |= settings.get("text_config") or {}
        position_count = settings.get("max_position_embeddings") or settings.get("n_positions") or 1024
        return int(position_count) - self._get_position_offset()

    def _get_position_offset(self) -> int:
        counts_from_padding = "roberta" in self.stock_type or self.stock_type in ("camembert", "mpnet")
        return self.config.get("pad_token_id", 1) + 1 if counts_from_padding else 0

    def load(self, directory: Path, dtype: torch.dtype, device_map: Any) -> nn.Module:
        return self.create_network(read_weights(directory, dtype), dtype, device_map)

    def get_stock_class_and_config(self) -> tuple[Any, Any]:
        config = transformers.AutoConfig.for_model(self.stock_type, **self.stock_settings())
        model_class = getattr(transformers, _MODEL_MAPPINGS[self.auto_class])[type(config)]
        if model_class.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()
        return model_class, config

    def create_network(self, weights: Weights, dtype: torch.dtype, device_map: Any) -> nn.Module:
        """Build the stock network from tensors that have the checkpoint's names."""
        model_class, config = self.get_stock_class_and_config()
        root_names = {model_class.base_model_prefix, *(name.partition(".")[0] for name in self.renames)}
        weights = self.to_stock(remove_common_prefix(weights, root_names))
        if not self.general and config.tie_word_embeddings and "model.embed_tokens.weight" in weights:
            # The authors' classes then use the embedding, where transformers 5 would prefer a stored head.
            weights.pop("lm_head.weight", None)
        network, loading_info = model_class.from_pretrained(
            None,
            config=config,
            state_dict=weights,
            dtype=dtype,
            device_map=device_map,
            # Otherwise, on a GPU, transformers downloads code from the hub and runs it.
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        mismatched = [format_shape_mismatch(*entry) for entry in loading_info["mismatched_keys"]]
        check_weights(loading_info["missing_keys"], loading_info["unexpected_keys"], mismatched)
        return network

    def to_stock(self, weights: Weights) -> Weights:
        return rename_weights(weights, self.renames)

    def from_stock(self, weights: Weights) -> Weights:
        return rename_weights(weights, {stock_name: name for name, stock_name in self.renames.items()})

    def save(self, network: Any, directory: Path) -> None:
        if not self.renames:
            network.save_pretrained(directory)
            return
        # One file, so that tensors which the family stores fused are found together.
        network.save_pretrained(directory, max_shard_size="100000GB")
        stock_path = (directory / "model.safetensors").rename(directory / "stock")
        save_file(self.from_stock(load_file(stock_path)), directory / "model.safetensors", {"format": "pt"})
        stock_path.unlink()

    def get_packed_model(self, network: Any) -> PackedModel:
        """Return the `PackedModel` of `network`, which is built on the first call."""
        if network not in _packed_models:
            _packed_models[network] = PackedModel(network, ARCHITECTURES[self.stock_type], self._get_position_offset())
        return _packed_models[network]

    def hidden(self, network: Any, batch: Batch) -> Tensor:
        return self.get_packed_model(network)(batch) if self.packs else super().hidden(network, batch)

    def head(self, network: Any) -> nn.Module:
        return create_output_head(network, ARCHITECTURES[self.stock_type]) if self.packs else super().head(network)


class AutoAdapter(StockAdapter):
    """A checkpoint whose class transformers knows by its own model_type."""

    general = True

    def load_tokenizer(self, directory: Path) -> Any:
        config_path = directory / "tokenizer_config.json"
        if config_path.exists() and read_json(config_path).get("tokenizer_class") in _GENERIC_TOKENIZERS:
            # For some model types AutoTokenizer would rebuild it with the family's default tokenizer class.
            return super().load_tokenizer(directory)
        return AutoTokenizer.from_pretrained(directory, trust_remote_code=False)


def get_model_objective(config: Mapping[str, Any]) -> str | None:
    """Whether transformers has a "masked" or a "causal" language model for this config."""
    model_type = config.get("model_type")
    if config.get("is_encoder_decoder") or model_type not in transformers.CONFIG_MAPPING:
        return None
    config_class = transformers.CONFIG_MAPPING[model_type]
    if config_class in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.get("is_decoder"):
        return "masked"
    return "causal" if config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else None
