"""A run's models, and their binding to attacks. Every incompatibility is raised here, before any weights load."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mimir_dlm_plugin.core.attack import Attack
from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.errors import AuditError, OutputDirectoryConflictError
from mimir_dlm_plugin.core.query import REFERENCE, TARGET, get_role_group
from mimir_dlm_plugin.core.records import ModelDescription
from mimir_dlm_plugin.models.loader import ModelLoader, get_model_name
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.models.pool import ModelPool
from mimir_dlm_plugin.runs.reference_set import assign_roles, exclude_base, open_shadow_models
from mimir_dlm_plugin.runs.specs import DEFAULT_ATTACKS, Spec, parse_specs
from mimir_dlm_plugin.settings import ModelSettings
from mimir_dlm_plugin.tokenization.scopes import RESPONSE, format_scoped_key, is_causal_scope
from mimir_dlm_plugin.utils.devices import choose_device
from mimir_dlm_plugin.utils.distributed import get_distributed_context, is_distributed
from mimir_dlm_plugin.utils.files import sanitize_filename

_DESCRIPTION_BY_NEED = {
    Need.HIDDEN_STATES: "hidden states",
    Need.ATTENTION: "attention maps",
    Need.BOTH_HEADS: "an output head that is separate from the layers",
}


def needs_reference(attack: Attack) -> bool:
    if Need.REFERENCE_SET in attack.needs():
        return not attack.get_shadow_directory()
    return bool(attack.needs() & (Need.REFERENCE | Need.SAME_TOKENS))


@dataclass(frozen=True)
class AttackBinding:
    """An attack with its models: one row of the result table."""

    key: str
    spec: Spec
    models: dict[str, Model]
    reference: str | None = None
    scope: str = RESPONSE
    window: str | None = None

    def with_window(self, window: str) -> AttackBinding:
        return replace(self, key=f"{self.key}@{window}", window=window)

    def with_scope(self, scope: str) -> AttackBinding:
        return replace(self, key=format_scoped_key(self.key, scope), scope=scope)

    @property
    def supports_scope(self) -> bool:
        """Whether the attack can run in the scope's mode, for a diffusion model that also has a causal one."""
        needs = self.spec.attack.needs()
        if not is_causal_scope(self.scope):
            return Need.CAUSAL not in needs or self.models[TARGET].traits.causal
        is_comparable = not needs & (Need.SAME_TOKENS | Need.REFERENCE_SET) or all(
            model.causal_view.traits.causal for role, model in self.models.items() if get_role_group(role) == REFERENCE
        )
        return Need.MASKING not in needs and is_comparable


class ModelSet:
    def __init__(
        self,
        target: Any,
        references: Sequence[Any],
        specs: Sequence[Spec],
        settings: ModelSettings,
        pool: ModelPool | None = None,
    ) -> None:
        """`target` and each of `references` is a name, a directory or a loaded model."""
        get_distributed_context()
        if is_distributed() and (settings.device_map or settings.ref_device):
            raise AuditError("With several processes each has one GPU, so omit --device_map and --ref_device.")
        device = choose_device(settings.device)
        self.settings, self._target_source, self._reference_sources = settings, target, references
        self.target = ModelLoader(settings, device, tuple(map(get_model_name, references)), pool=pool).open(
            target, settings.revision
        )
        self._reference_loader = ModelLoader(
            settings, choose_device(settings.ref_device, device), target=self.target, pool=pool
        )
        self.references = [self.open_reference(source) for source in references]
        if not references and self.target.base is not None:
            self.references = [self.target.base]
        self._set_specs(list(specs) or self._get_default_specs())

    @property
    def has_unknown_quantization(self) -> bool:
        """Whether the target is a saved LoRA, and nothing states whether training quantised its base."""
        is_saved_lora = isinstance(self._target_source, str | Path) and self.target.base is not None
        is_stated = self.settings.quantization != "auto" or self.target.quantization or self.target.training_record
        return is_saved_lora and not is_stated

    def with_quantization(self, quantization: str) -> ModelSet:
        settings = replace(self.settings, quantization=quantization)
        return ModelSet(self._target_source, self._reference_sources, self.specs, settings, self._reference_loader.pool)

    def extend_specs(self, specs: Sequence[Spec]) -> ModelSet:
        """Return a copy that also has those of `specs` that its models can run."""
        extended = copy.copy(self)
        runnable = [spec for spec in specs if self.references or not needs_reference(spec.attack)]
        extended._set_specs(parse_specs([*runnable, *self.specs]))
        return extended

    def _set_specs(self, specs: list[Spec]) -> None:
        self.specs = specs
        helper_settings = ModelSettings(cache_dir=self.settings.cache_dir)
        helper_loader = replace(self._reference_loader, settings=helper_settings, target=None)
        self._helpers = {
            name: helper_loader.open(name) for spec in self.specs for name in spec.attack.helpers().values()
        }
        self._shadows = {
            directory: open_shadow_models(directory, self.target, self.open_reference)
            for directory in dict.fromkeys(spec.attack.get_shadow_directory() for spec in self.specs)
            if directory
        }
        for name, helper in self._helpers.items():
            if helper.traits.causal:
                raise AuditError(
                    f"{name} is a left-to-right model, but the attack that uses it as a helper needs a masked one."
                )
        for spec in self.specs:
            self._validate_attack(spec.attack)

    def open_reference(self, source: Any) -> Model:
        revision = None
        # MIMIR's syntax for a revision. The loader parses NAME@REVISION.
        if isinstance(source, str) and ":" in source and not Path(source).exists():
            source, _, revision = source.rpartition(":")
        reference, base = self._reference_loader.open(source, revision), self.target.base
        if base is not None and base.location and base.pinned_location == reference.pinned_location:
            return base
        return reference

    def _get_default_specs(self) -> list[Spec]:
        specs = [spec for spec in parse_specs(DEFAULT_ATTACKS) if self._can_read_update(spec.attack)]
        return [spec for spec in specs if not (self.target.traits.causal and Need.MASKING in spec.attack.needs())]

    def _can_read_update(self, attack: Attack, references: Sequence[Model] | None = None) -> bool:
        """True if `attack` does not need the weight update, or one of `references` (default: all) provides it."""
        return Need.WEIGHT_UPDATE not in attack.needs() or any(
            reference.has_architecture_of(self.target) for reference in references or self.references
        )

    def _validate_attack(self, attack: Attack) -> None:
        needs, target = attack.needs(), self.target
        if Need.MASKING in needs and target.traits.causal:
            raise AuditError(
                f"{attack.name} masks tokens, but {target.name} is a left-to-right model. Use an attack that suits "
                "both objectives, such as rarity, or pass --mask_token_id if it is a masked model."
            )
        if Need.CAUSAL in needs and not target.causal_view.traits.causal:
            raise AuditError(
                f"{attack.name} is for left-to-right models, but {target.name} is a masked one. Omit the attack."
            )
        references = self.references if needs_reference(attack) else []
        if Need.REFERENCE_SET in needs and not (references := self._get_reference_set(attack)):
            raise AuditError(
                f"{attack.name} needs references that were fine-tuned like the target. Pass each as --ref_model, or "
                f"pass {attack.name}:shadows=DIR from `mimir-dlm shadow --attack {attack.name}`."
            )
        if needs_reference(attack) and not references:
            base = target.training_record.get("base_model")
            raise AuditError(
                f"{attack.name} needs a reference model: the target as it was before fine-tuning. Pass "
                f"--ref_model {base or 'NAME'} (in a MIMIR config, ref_config.models), or name only attacks "
                "that need none, such as --attack loss."
            )
        for reference in references if needs & (Need.SAME_TOKENS | Need.REFERENCE_SET) else ():
            if not reference.encoder.has_compatible_vocabulary(target.encoder):
                difference = (
                    "another vocabulary" if reference.traits.causal == target.traits.causal else "another objective"
                )
                raise AuditError(
                    f"{attack.name} compares token by token, but the reference {reference.name} has {difference} than "
                    f"{target.name}. Use the model that the target was tuned from; only `ref` takes any reference."
                )
        if not self._can_read_update(attack):
            raise AuditError(
                f"{attack.name} subtracts the reference's weights from the target's, but {references[0].name} has "
                f"another architecture than {target.name}. Pass the model that the target was tuned from."
            )
        for model in (target, *references):
            for need, description in _DESCRIPTION_BY_NEED.items():
                if need in needs and need not in model.adapter.provides:
                    raise AuditError(f"{attack.name} needs {description}, which {model.name} does not provide.")

    def _get_reference_set(self, attack: Attack) -> list[Model]:
        return self._shadows.get(attack.get_shadow_directory()) or exclude_base(self.references, self.target)

    def copy_with_name_fingerprints(self) -> ModelSet:
        """Return a copy whose fingerprints are computed from names instead of weights."""

        def replace_hash(model: Model) -> Model:
            return replace(model, hash_weights=lambda: f"{model.name} {model.revision}")

        copied = copy.copy(self)
        copied.target, copied.references = replace_hash(self.target), list(map(replace_hash, self.references))
        copied._helpers = {name: replace_hash(helper) for name, helper in self._helpers.items()}
        copied._shadows = {name: list(map(replace_hash, models)) for name, models in self._shadows.items()}
        return copied

    def start_hashing(self, *, wait: bool) -> None:
        """Hash the target and the references in parallel."""
        models = [self.target, *self.references]
        for model in models:
            model.start_hashing()
        # Several references are told apart by their fingerprints.
        for model in models if wait or len(self.references) > 1 else ():
            _ = model.fingerprint

    def label_references(self, stored: Mapping[str, ModelDescription]) -> dict[str, Model]:
        """Return the references by short name. One that `stored` describes keeps its name."""
        descriptions, references = dict(stored), {}
        for model in self.references:
            label = self._select_label(model, descriptions)
            descriptions[label], references[label] = model.describe(), model
        return references

    def _select_label(self, model: Model, descriptions: Mapping[str, ModelDescription]) -> str:
        for label, other in descriptions.items():
            if model.location and (other["location"], other["revision"]) == (model.location, model.revision):
                if other["fingerprint"] not in (None, model.fingerprint):
                    raise OutputDirectoryConflictError(f"its reference {model.name} has changed since that run")
                return label
        matching_labels = [label for label, other in descriptions.items() if other["fingerprint"] == model.fingerprint]
        full_name = model.name.rstrip("/") + (f"_{model.revision}" if model.revision else "")
        candidates = [sanitize_filename(full_name.split("/")[-1]), sanitize_filename(full_name)]
        unused_labels = [label for label in candidates if label and label not in descriptions]
        return next(iter(matching_labels + unused_labels), "") or model.fingerprint[:12]

    def bind_attacks(self, references: dict[str, Model], first_label: str | None) -> list[AttackBinding]:
        """An attack that needs a reference runs once for each; its key omits only `first_label`."""
        bindings = []
        for spec in self.specs:
            models = {TARGET: self.target} | {role: self._helpers[name] for role, name in spec.attack.helpers().items()}
            if Need.REFERENCE_SET in spec.attack.needs():
                models |= assign_roles(self._get_reference_set(spec.attack), self.target)
            if Need.REFERENCE_SET in spec.attack.needs() or not needs_reference(spec.attack):
                bindings.append(AttackBinding(spec.key, spec, models))
                continue
            for label, reference in references.items():
                if not self._can_read_update(spec.attack, [reference]):
                    continue
                key = f"{spec.key}-{label}" if spec.attack.keyed_by_reference or label != first_label else spec.key
                bindings.append(AttackBinding(key, spec, models | {REFERENCE: reference}, label))
        return bindings
