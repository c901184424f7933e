"""Masked language models that transformers ships: RoBERTa, BERT, ModernBERT and others."""

from collections.abc import Mapping
from typing import Any

from mimir_dlm_plugin.core.traits import Hints
from mimir_dlm_plugin.stock import AutoAdapter, get_model_objective


class MaskedLM(AutoAdapter):
    """Any masked LM of transformers: RoBERTa, BERT, ModernBERT and others."""

    name = "masked_lm"
    auto_class = "AutoModelForMaskedLM"

    @classmethod
    def recognises(cls, config: Mapping[str, Any], hints: Hints) -> bool:
        return get_model_objective(config) == "masked"
