"""MDLM (kuleshov-group/mdlm-owt): a diffusion transformer that no stock class matches."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

lazy import torch
lazy from safetensors.torch import save_file
lazy from torch import Tensor, nn
lazy from transformers import AutoTokenizer

from mimir_dlm_plugin.adapter import Adapter
from mimir_dlm_plugin.checkpoint_io.weights import check_weights, read_weights
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.traits import Hints, Traits
lazy from mimir_dlm_adapters.mdlm_network import Network
lazy from mimir_dlm_plugin.packing import Batch, OutputHead


class MDLM(Adapter):
    """MDLM, with no flash-attn."""

    name = "mdlm"
    default_tokenizer = "openai-community/gpt2"

    @classmethod
    def recognises(cls, config: Mapping[str, Any], hints: Hints) -> bool:
        return config.get("model_type") == "mdlm"

    @property
    def packs(self) -> bool:
        return True

    def load_tokenizer(self, directory: Path) -> Any:
        return AutoTokenizer.from_pretrained(directory, trust_remote_code=False)

    def traits(self, tokenizer: Any) -> Traits:
        self.require(time_conditioning=False)
        mask_id = self.config["vocab_size"] - 1
        if self.hints.mask_token_id not in (None, mask_id) or self.hints.shift_logits or self.hints.block_size:
            raise AuditError(
                f"MDLM's mask id is {mask_id}, and MDLM has no logit shift and no blocks. "
                "Remove --mask_token_id, --shift_logits and --block_size."
            )
        # MDLM's training chunks begin and end with the end-of-text token, except in the "noeos" checkpoint.
        is_unframed = tokenizer.eos_token_id is None or any("noeos" in name for name in self.hints.names)
        boundary_ids = () if is_unframed else (tokenizer.eos_token_id,)
        return Traits(self.config["model_length"], mask_id, lead=boundary_ids, tail=boundary_ids)

    def load(self, directory: Path, dtype: torch.dtype, device_map: Any) -> nn.Module:
        if not isinstance(device_map, dict) or list(device_map) != [""]:
            raise AuditError("MDLM runs on one device only. Remove --device_map.")
        with torch.device("meta"):
            network = Network(self.config)
        load_result = network.load_state_dict(read_weights(directory), strict=False, assign=True)
        check_weights(load_result.missing_keys, load_result.unexpected_keys)
        return network.to(device_map[""], dtype)

    def hidden(self, network: Any, batch: Batch) -> Tensor:
        return network.backbone(batch)

    def head(self, network: Any) -> nn.Module:
        # The authors exclude the last logit, which is the mask token's, before the softmax.
        return OutputHead(nn.Identity(), network.backbone.output_layer.linear, self.config["vocab_size"] - 1)

    def save(self, network: Any, directory: Path) -> None:
        save_file(network.state_dict(), directory / "model.safetensors", {"format": "pt"})
