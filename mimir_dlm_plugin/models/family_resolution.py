"""Selects a checkpoint's adapter and tokenizer, from its config, the user's flags and the run's target."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mimir_dlm_plugin import registry
from mimir_dlm_plugin.adapter import Adapter
from mimir_dlm_plugin.core.errors import AuditError, summarize_exception
from mimir_dlm_plugin.core.traits import Hints
from mimir_dlm_plugin.models.checkpoint import Checkpoint
from mimir_dlm_plugin.models.model import Model, get_vocabulary_size
from mimir_dlm_plugin.models.pool import ModelPool
from mimir_dlm_plugin.settings import ModelSettings
from mimir_dlm_plugin.tokenization.encoder import Encoder

_HINT_NAMES = ("mask_token_id", "shift_logits", "block_size")


@dataclass(frozen=True)
class FamilyResolver:
    settings: ModelSettings
    related_model_names: tuple[str, ...]
    target: Model | None
    """Set for a reference."""
    pool: ModelPool | None = None

    def resolve(
        self,
        config: dict[str, Any],
        names: tuple[str, ...],
        tokenizer_sources: Sequence[Checkpoint],
        training_record: dict[str, Any],
    ) -> tuple[Adapter, Encoder]:
        def create_adapter_and_encoder(hints: dict[str, Any]) -> tuple[Adapter, Encoder]:
            stated_hints = {name: value for name, value in hints.items() if value is not None}
            adapter = self._create_adapter(config, names, training_record.get("hints", {}) | stated_hints)
            return adapter, self._create_encoder(adapter, tokenizer_sources)

        target = self.target
        if target is None:
            return create_adapter_and_encoder({name: getattr(self.settings, name) for name in _HINT_NAMES})
        if not target.has_model_type_of(config):
            return create_adapter_and_encoder({})
        hints = {name: getattr(target.adapter.hints, name) for name in _HINT_NAMES}
        if target.traits.causal:
            return create_adapter_and_encoder(hints)
        # The reference is the state before training, so it runs with the attention pattern that training used. If
        # training added the mask token, only the target names it.
        hints["block_size"] = target.traits.block_size
        inherited_hints = hints | {"mask_token_id": target.traits.mask_id, "shift_logits": target.traits.shifted}
        try:
            adapter, encoder = create_adapter_and_encoder(hints)
        except AuditError:
            return create_adapter_and_encoder(inherited_hints)
        return create_adapter_and_encoder(inherited_hints) if encoder.traits.causal else (adapter, encoder)

    def _create_adapter(self, config: dict[str, Any], names: tuple[str, ...], hints: dict[str, Any]) -> Adapter:
        related_names = self.target.adapter.hints.names if self.target else self.related_model_names
        adapter = registry.load_registry().create_adapter(
            config, Hints(**hints, trust_remote_code=self.settings.trust_remote_code, names=(*names, *related_names))
        )
        try:
            adapter.check()
        except KeyError as error:
            raise AuditError(f"The config lacks {error}, which the {adapter.name} adapter needs.") from error
        return adapter

    def _create_encoder(self, adapter: Adapter, tokenizer_sources: Sequence[Checkpoint]) -> Encoder:
        tokenizer = self._load_tokenizer(adapter, tokenizer_sources)
        traits = adapter.traits(tokenizer)
        if traits.needs_start and traits.start_id is None:
            raise AuditError("The tokenizer has no start or end token, so no position predicts a text's first token.")
        if traits.block_size and not adapter.packs:
            raise AuditError(f"This class has no block attention, so --block_size must be 0, not {traits.block_size}.")
        create_encoder = self.pool.get_encoder if self.pool else Encoder
        return create_encoder(tokenizer, traits, get_vocabulary_size(adapter.config))

    def _load_tokenizer(self, adapter: Adapter, sources: Sequence[Checkpoint]) -> Any:
        """--tokenizer applies to the target, and to a reference that has no tokenizer files."""
        source = self.settings.tokenizer
        if source is None or self.target is not None:
            checkpoint = next((checkpoint for checkpoint in sources if checkpoint.has_tokenizer), None)
            source = checkpoint or source or adapter.default_tokenizer
        if source is None:
            raise AuditError("The checkpoint has no tokenizer files. Pass the one that training used as --tokenizer.")
        if isinstance(source, str | Path):
            source = Checkpoint.parse(str(source), self.settings)
        if not isinstance(source, Checkpoint):
            return source
        try:
            if not source.has_tokenizer:
                raise AuditError("The checkpoint has no tokenizer files.")
            if self.pool:
                return self.pool.load_tokenizer(adapter, source.directory)
            return adapter.load_tokenizer(source.directory)
        except Exception as error:
            raise AuditError(
                f"The tokenizer of {source.name} did not load ({summarize_exception(error)}). Pass --tokenizer."
            ) from error
