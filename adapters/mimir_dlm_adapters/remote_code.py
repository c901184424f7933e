"""A checkpoint of an unknown family, run with the code that it ships. Only --trust_remote_code selects this."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

lazy import torch
lazy import transformers
lazy from torch import Tensor, nn
lazy from transformers import AutoTokenizer

from mimir_dlm_plugin.adapter import Adapter, causal_traits, frame, start_id
from mimir_dlm_plugin.checkpoint_io.weights import check_weights, read_weights
from mimir_dlm_plugin.core.errors import AuditError, summarize_exception
from mimir_dlm_plugin.core.traits import Hints, Traits
from mimir_dlm_plugin.stock import get_model_objective
lazy from mimir_dlm_adapters.legacy_rope import register_default_rope
lazy from mimir_dlm_plugin.packing import Batch

_AUTO_CLASSES = ("AutoModelForMaskedLM", "AutoModelForCausalLM", "AutoModel")


class RemoteCode(Adapter):
    """Any other checkpoint, with --trust_remote_code."""

    name = "remote_code"
    general = runs_its_code = True

    @classmethod
    def recognises(cls, config: Mapping[str, Any], hints: Hints) -> bool:
        has_code = any(name in config.get("auto_map", {}) for name in _AUTO_CLASSES)
        return hints.trust_remote_code and has_code and get_model_objective(config) is None

    def load_tokenizer(self, directory: Path) -> Any:
        return AutoTokenizer.from_pretrained(directory, trust_remote_code=True)

    def traits(self, tokenizer: Any) -> Traits:
        hints, context = self.hints, self.config.get("max_position_embeddings") or 1024
        if hints.mask_token_id is None:
            has_mask_token = "mask_token_id" in self.config
            if has_mask_token or "AutoModelForCausalLM" not in self.config["auto_map"]:
                evidence = (
                    f"mask_token_id={self.config['mask_token_id']}"
                    if has_mask_token
                    else "no AutoModelForCausalLM in auto_map"
                )
                raise AuditError(
                    f"The config has {evidence}, which indicates a masked model. "
                    "Pass --mask_token_id, and --shift_logits if row i - 1 predicts token i."
                )
            return causal_traits(tokenizer, self.config, context)
        shifted, block_size = bool(hints.shift_logits), hints.block_size or 0
        return Traits(
            context, hints.mask_token_id, shifted, block_size, *frame(tokenizer), start_id(tokenizer, self.config)
        )

    def load(self, directory: Path, dtype: torch.dtype, device_map: Any) -> nn.Module:
        if not isinstance(device_map, dict) or list(device_map) != [""]:
            raise AuditError("--device_map is not supported with a checkpoint's code (--trust_remote_code).")
        auto_class = next(getattr(transformers, name) for name in _AUTO_CLASSES if name in self.config["auto_map"])
        with self._explain_incompatible_code(), register_default_rope():
            config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=True)
            # Not from_pretrained: under transformers 5 it leaves the rotary tables of older code uninitialised.
            network = auto_class.from_config(config, trust_remote_code=True, dtype=dtype)
        load_result = network.load_state_dict(read_weights(directory), strict=False)
        tensors = network.state_dict()
        loaded_pointers = {
            tensor.data_ptr() for name, tensor in tensors.items() if name not in load_result.missing_keys
        }
        missing_names = [name for name in load_result.missing_keys if tensors[name].data_ptr() not in loaded_pointers]
        check_weights(missing_names, load_result.unexpected_keys)
        return network.to(device_map[""])

    def hidden(self, network: Any, batch: Batch) -> Tensor:
        with self._explain_incompatible_code():
            output = network(batch.input_ids)
        logits = output.logits if hasattr(output, "logits") else output
        return logits[0, batch.rows]

    @contextlib.contextmanager
    def _explain_incompatible_code(self) -> Iterator[None]:
        """These are the errors that code raises when it uses an API that transformers has changed."""
        try:
            yield
        except (AttributeError, ImportError, KeyError, TypeError) as error:
            version = self.config.get("transformers_version")
            raise AuditError(
                f"The checkpoint's code failed under transformers {transformers.__version__} "
                f"({summarize_exception(error)}). "
                + (f"The config has transformers_version={version!r}. " if version else "")
                + "Unless a package is missing, the code probably needs transformers 4.x, which mimir-dlm does not "
                "support. Port the code to transformers 5, or write an adapter for its family."
            ) from error
