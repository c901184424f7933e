"""Known families whose forward pass no adapter implements."""

from collections.abc import Mapping
from typing import Any, NoReturn

from mimir_dlm_plugin.adapter import Adapter
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.traits import Hints

_REASONS = {
    "bd3lm": "BD3-LM's network takes a doubled input of fixed length, which no adapter implements",
}


class UnsupportedFamily(Adapter):
    """Refuses BD3-LM, with the reason."""

    name = "refused"

    @classmethod
    def recognises(cls, config: Mapping[str, Any], hints: Hints) -> bool:
        return config.get("model_type") in _REASONS

    def check(self) -> NoReturn:
        model_type = self.config["model_type"]
        raise AuditError(f"The config has model_type={model_type!r}, which is not supported: {_REASONS[model_type]}.")

    def traits(self, tokenizer: Any) -> NoReturn:
        self.check()

    def load(self, directory: Any, dtype: Any, device_map: Any) -> NoReturn:
        self.check()
