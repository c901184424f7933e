"""Dream: Qwen2 with full attention, where row i - 1 predicts token i."""

from dataclasses import replace
from typing import Any, ClassVar

from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.stock import StockAdapter

# The context length that the authors state. The config has Qwen2.5's 131072 positions.
_TRAINED_CONTEXT = 2048


class Dream(StockAdapter):
    """Dream, Dream-Coder and DiffuCoder."""

    name = "dream"
    model_types: ClassVar = {"Dream": "qwen2"}
    mask_spellings = ("<|mask|>",)
    shifted = True

    def traits(self, tokenizer: Any) -> Traits:
        traits = super().traits(tokenizer)
        if traits.context > _TRAINED_CONTEXT:
            traits = replace(traits, context=_TRAINED_CONTEXT, fingerprint_context=traits.context)
        # As in the authors' evaluation, a start token that is never masked predicts the first token.
        start_ids = () if traits.start_id is None else (traits.start_id,)
        return replace(traits, lead=traits.lead or start_ids)
