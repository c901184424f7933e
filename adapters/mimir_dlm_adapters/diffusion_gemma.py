"""DiffusionGemma: a causal encoder, and a decoder that removes random tokens from one canvas at a time."""

from collections.abc import Mapping
from typing import Any

lazy import transformers
lazy from torch import Tensor, nn

from mimir_dlm_plugin.adapter import frame, start_id
from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.traits import Hints, Traits
from mimir_dlm_plugin.stock import AutoAdapter
lazy from mimir_dlm_adapters.diffusion_gemma_network import run_decoder, run_encoder
lazy from mimir_dlm_plugin.packing import Batch, OutputHead
lazy from mimir_dlm_plugin.packing.canvas import CanvasBatch

# The config states far more positions than fine-tuning uses, and the encoder's sliding-window mask is quadratic.
_MAX_CONTEXT_LENGTH = 8192


class DiffusionGemma(AutoAdapter):
    """DiffusionGemma, through both its canvas and its causal encoder."""

    name = "diffusion_gemma"
    auto_class = "AutoModelForImageTextToText"

    @classmethod
    def recognises(cls, config: Mapping[str, Any], hints: Hints) -> bool:
        return config.get("model_type") == "diffusion_gemma"

    @property
    def packs(self) -> bool:
        return True

    @property
    def provides(self) -> Need:
        return Need.BOTH_HEADS

    def traits(self, tokenizer: Any) -> Traits:
        hints, config = self.hints, transformers.AutoConfig.for_model(self.stock_type, **self.stock_settings())
        text_config = config.text_config
        if hints.mask_token_id is not None or hints.shift_logits or hints.block_size:
            raise AuditError(
                "DiffusionGemma's noise is random tokens, and its config sets the canvas length. "
                "Remove --mask_token_id, --shift_logits and --block_size."
            )
        if text_config.use_bidirectional_attention == "all":
            raise AuditError(
                "The config has use_bidirectional_attention='all', but only a causal encoder is supported."
            )
        if not config.canvas_length:
            raise AuditError(f"The config has canvas_length={config.canvas_length}, but it must be at least 1.")
        if tokenizer.eos_token_id is None:
            raise AuditError("The tokenizer has no eos_token, which fills the last canvas. Pass --tokenizer.")
        lead, tail = frame(tokenizer)
        return Traits(
            context=min(text_config.max_position_embeddings, _MAX_CONTEXT_LENGTH),
            mask_id=None,
            lead=lead,
            tail=tail,
            start_id=start_id(tokenizer, text_config.to_dict()),
            # `tokenizer.vocab_size` excludes added tokens, so a fine-tune that has some gets its base's noise.
            random_token_count=min(tokenizer.vocab_size, text_config.vocab_size),
            canvas_length=config.canvas_length,
            fill_id=tokenizer.eos_token_id,
            has_causal_mode=True,
        )

    def hidden(self, network: Any, batch: Batch) -> Tensor:
        return run_encoder(network, batch)

    def compute_canvas_states(self, network: Any, batch: CanvasBatch) -> Tensor:
        return run_decoder(network, batch)

    def head(self, network: Any) -> nn.Module:
        return OutputHead(nn.Identity(), network.lm_head, soft_cap=network.final_logit_softcapping)
