"""Checks from the weights that a reference is the model that the target was tuned from."""

import contextlib
import re
from pathlib import Path

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.query import Query, create_empty_indices
from mimir_dlm_plugin.engine.bound_query import BoundQuery
from mimir_dlm_plugin.engine.executor import QueryExecutor
from mimir_dlm_plugin.models import weight_sample
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.models.weight_sample import SampleWeights, WeightSample
from mimir_dlm_plugin.results import schema
from mimir_dlm_plugin.runs.model_set import ModelSet
from mimir_dlm_plugin.runs.reference_set import TRAINED_TEXTS


def determine_relation(model_set: ModelSet, reference: Model, executor: QueryExecutor) -> str:
    target = model_set.target
    if reference is target.base:
        return schema.BASE
    reference_sample, target_sample = (_sample_model(model, executor) for model in (reference, target))
    if not target_sample:
        return schema.RELATED
    if not weight_sample.are_related(reference_sample, target_sample):
        return schema.UNRELATED
    base_sample = _sample_known_base(model_set, reference, executor)
    is_base = bool(base_sample and weight_sample.are_equal_in_half_precision(reference_sample, base_sample))
    # The sample may miss every matrix that a LoRA adapts, such as single experts.
    if weight_sample.differ_by_rounding(reference_sample, target_sample) and not (is_base and target.base):
        return schema.IDENTICAL
    if not base_sample:
        is_shadow = TRAINED_TEXTS in reference.training_record
        return schema.NOT_BASE if is_shadow or _is_checkpoint_of_same_training(reference, target) else schema.RELATED
    return schema.BASE if is_base else schema.NOT_BASE


def _is_checkpoint_of_same_training(reference: Model, target: Model) -> bool:
    """transformers' Trainer saves `checkpoint-N` directories in the directory of the final model."""
    if reference.location is None or target.location is None:
        return False
    reference_path, target_path = Path(reference.location), Path(target.location)
    is_checkpoint = re.fullmatch(r"checkpoint-0*[1-9]\d*", reference_path.name) is not None
    return is_checkpoint and reference_path.parent in (target_path, target_path.parent)


def _sample_known_base(model_set: ModelSet, reference: Model, executor: QueryExecutor) -> WeightSample | None:
    target = model_set.target
    if target.base is not None:
        return _sample_model(target.base, executor)
    if "base_weights" in target.training_record:
        return weight_sample.deserialize_sample(target.training_record["base_weights"])
    # Format 1 of finetune.json only names the base, which may have moved since.
    location = target.training_record.get("base_model")
    if location and location == reference.location:
        return _sample_model(reference, executor)
    if location and Path(location).is_dir():
        with contextlib.suppress(AuditError):
            return _sample_model(model_set.open_reference(location), executor)
    return None


def _sample_model(model: Model, executor: QueryExecutor) -> WeightSample:
    query = BoundQuery(Query(create_empty_indices(), readout=SampleWeights()), (model,))
    return {int(row[0]): row[1:] for row in executor.execute_queries([query])[0]}
