"""Selects and validates the models of an attack with `Need.REFERENCE_SET`. No weights are loaded."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from mimir_dlm_plugin.classifiers.storage import CLASSIFIER_FILENAME, ShadowFile
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.query import REFERENCE, ROLE_SEPARATOR
from mimir_dlm_plugin.models import weight_sample
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.training.saving import is_trained
from mimir_dlm_plugin.utils.stored_formats import SHADOW_FORMAT

# The entries that `shadow` adds to each model's finetune.json.
TRAINED_TEXTS, BASE_HASH = "trained_texts", "base_hash"


def compute_base_hash(base: Model) -> str:
    """Return the hash of the weight files, which is independent of the dtype and the quantisation of a run."""
    return base.hash_weights().split()[0]


def open_shadow_models(directory_name: str, target: Model, open_reference: Callable[[str], Model]) -> list[Model]:
    directory = Path(directory_name).expanduser()
    if not (directory / SHADOW_FORMAT.filename).is_file():
        raise AuditError(f"shadows={directory_name} has no {SHADOW_FORMAT.filename}. Pass the --out of `shadow`.")
    with SHADOW_FORMAT.read(directory):
        models = [open_reference(str(path)) for path in sorted(directory.glob("shadow_*")) if is_trained(path)]
    if not models:
        raise AuditError(f"shadows={directory_name} has no trained model. Repeat the `shadow` command.")
    for model in models:
        if _has_other_base(model, target):
            raise AuditError(
                f"The models in {directory_name} were tuned from {model.training_record.get('base_model')}, which is "
                f"not the base of {target.name}. Run `shadow` with that base as --base_model."
            )
        if TRAINED_TEXTS not in model.training_record:
            if not (directory / CLASSIFIER_FILENAME).exists():
                raise AuditError(f"{model.name} does not record its training texts. Run `shadow` with a new --out.")
            # Format 1 records only the pool, so any of its texts may have been trained on.
            model.training_record = model.training_record | {TRAINED_TEXTS: ShadowFile.read(directory).pool}
    return models


def _has_other_base(shadow: Model, target: Model) -> bool:
    """Return False if nothing identifies the target's base."""
    record = shadow.training_record
    if record.get("base_weights") and target.training_record.get("base_weights"):
        samples = (
            weight_sample.deserialize_sample(model.training_record["base_weights"]) for model in (shadow, target)
        )
        return not weight_sample.are_equal_in_half_precision(*samples)
    if target.base is None or BASE_HASH not in record or target.base.location in (None, record["base_model"]):
        return False
    return compute_base_hash(target.base) != record[BASE_HASH]


def exclude_base(references: Sequence[Model], target: Model) -> list[Model]:
    """Omit the target's recorded base if 2 other references remain: its losses are not those of a fine-tune."""
    base_locations = {target.training_record.get("base_model"), target.base and target.base.location} - {None}
    tuned = [model for model in references if model is not target.base and model.location not in base_locations]
    return tuned if len(tuned) >= 2 else list(references)


def assign_roles(references: Sequence[Model], target: Model) -> dict[str, Model]:
    """Return the distinct references by role, in an order that is independent of their names."""
    model_by_fingerprint = {model.fingerprint: model for model in references}
    if target.fingerprint in model_by_fingerprint:
        raise AuditError(
            f"The reference {model_by_fingerprint[target.fingerprint].name} is the target itself. Remove it from the "
            "set of references."
        )
    return {
        f"{REFERENCE}{ROLE_SEPARATOR}{number}": model_by_fingerprint[fingerprint]
        for number, fingerprint in enumerate(sorted(model_by_fingerprint), 1)
    }


def select_reference_set(models: Mapping[str, Model]) -> dict[str, Model]:
    return {role: model for role, model in models.items() if role.startswith(REFERENCE + ROLE_SEPARATOR)}


def check_shadow_length(models: Mapping[str, Model], max_length: int | None) -> None:
    for model in select_reference_set(models).values():
        if (training_length := model.training_record.get("max_length")) != max_length:
            raise AuditError(
                f"{model.name} was trained with --max_length {training_length}, and this run has {max_length}. "
                "A reference must be trained on the tokens that are audited, so the two values must be equal."
            )
