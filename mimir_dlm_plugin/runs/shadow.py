"""Trains shadow models on known members, as references or to fit a classifier without the target's labels."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mimir_dlm_plugin.classifiers import cross_validation, estimators
from mimir_dlm_plugin.classifiers.storage import (
    CLASSIFIER_FILENAME,
    SavedClassifier,
    ShadowFile,
    compute_feature_set_key,
)
from mimir_dlm_plugin.core.attack import LearnedAttack
from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.document import derive_seed
from mimir_dlm_plugin.core.errors import AuditError, OutputDirectoryConflictError
from mimir_dlm_plugin.core.options import get_option_values
from mimir_dlm_plugin.core.texts import MEMBER, NONMEMBER, Record, compute_digest
from mimir_dlm_plugin.engine.sharding import measure_sharded, open_executor
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.runs.model_set import ModelSet
from mimir_dlm_plugin.runs.reference_set import BASE_HASH, TRAINED_TEXTS, compute_base_hash
from mimir_dlm_plugin.runs.scoring import Scorer
from mimir_dlm_plugin.runs.specs import Spec, parse_spec
from mimir_dlm_plugin.settings import EngineSettings, TrainingSettings
from mimir_dlm_plugin.tokenization.corpus import Corpus
from mimir_dlm_plugin.training.saving import is_trained, lock_on_main_process
from mimir_dlm_plugin.training.split import split_randomly
from mimir_dlm_plugin.training.tokens import create_training_plan
from mimir_dlm_plugin.training.trainer import open_base_model, train_model
from mimir_dlm_plugin.utils.distributed import is_main_process
from mimir_dlm_plugin.utils.files import check_writable
from mimir_dlm_plugin.utils.stored_formats import SHADOW_FORMAT

log = logging.getLogger("mimir_dlm")


def train_shadows(
    base_model: str,
    pool: Sequence[Record],
    output_directory: Path,
    specs: Sequence[Spec],
    shadow_count: int,
    settings: EngineSettings,
    training_settings: TrainingSettings,
) -> None:
    """Reuse finished shadow models and cached queries, so that the same command resumes after a crash."""
    if not 1 <= shadow_count <= 64:
        raise AuditError(f"--shadows must be from 1 to 64, not {shadow_count}.")
    specs = [spec for spec in specs if Need.REFERENCE_SET not in spec.attack.needs()]
    for spec in specs:
        if not isinstance(spec.attack, LearnedAttack) or spec.shadow is not None:
            raise AuditError(
                f"{spec.key} has no classifier to train. --attack must name a learned attack, such as trajectory, "
                "or one that uses a set of references, such as lira."
            )
    if len({compute_feature_set_key(spec.attack.name, get_option_values(spec.attack)) for spec in specs}) < len(specs):
        raise AuditError(
            "An output directory stores one classifier for each set of features, but several --attack values have the "
            "same features. Pass only one of them."
        )
    check_writable(output_directory)
    base = ModelSet(base_model, [base_model], specs or [parse_spec("loss")], settings).target
    corpus = Corpus(pool, base.encoder, create_training_plan(settings, pool, base.encoder), settings.random_seed)
    corpus.log_exclusions()
    is_paired = _read_pairing(output_directory, default=not specs)
    splits = [
        _split_in_pairs(corpus, shadow_index)
        if is_paired
        else split_randomly(corpus.records, settings.random_seed, f"shadow/{shadow_index}")
        for shadow_index in range(shadow_count)
    ]
    if min(len(side) for records_by_side in splits for side in records_by_side.values()) < cross_validation.FOLD_COUNT:
        raise AuditError(
            f"--pool has {len(corpus.records)} texts, which is too small to split into "
            f"{cross_validation.FOLD_COUNT} or more members and non-members. Provide several hundred texts."
        )
    with lock_on_main_process(output_directory):
        _validate_output_directory(
            output_directory,
            {
                "base_model": base.fingerprint
                + ("" if settings.quantization in ("auto", "none") else f" {settings.quantization}"),
                "pool": compute_digest(corpus.token_digests),
                "recipe": training_settings.describe(),
                "is_paired": is_paired,
            },
        )
        tables: list[list[cross_validation.FeatureTable]] = []
        for shadow_index, records_by_side in enumerate(splits):
            model_directory = output_directory / f"shadow_{shadow_index + 1}"
            log.info(
                "Shadow model %d of %d%s.",
                shadow_index + 1,
                shadow_count,
                " is already trained" if is_trained(model_directory) else "",
            )
            if not is_trained(model_directory):
                shadow_settings = replace(settings, random_seed=(settings.random_seed + shadow_index + 1) % 2**32)
                train_model(
                    open_base_model(base_model, shadow_settings, training_settings),
                    records_by_side[MEMBER],
                    model_directory,
                    shadow_settings,
                    training_settings,
                    {
                        BASE_HASH: compute_base_hash(base),
                        TRAINED_TEXTS: _compute_text_hashes(
                            Corpus(records_by_side[MEMBER], base.encoder, corpus.plan, settings.random_seed)
                        ),
                    },
                )
            if not specs:
                continue
            reference = base_model + (f":{settings.revision}" if settings.revision else "")
            model_set = ModelSet(str(model_directory), [reference], specs, replace(settings, revision=None))
            labelled_corpus = Corpus(
                [*records_by_side[MEMBER], *records_by_side[NONMEMBER]], base.encoder, corpus.plan, settings.random_seed
            )
            tables.append(_compute_feature_tables(model_set, labelled_corpus, settings, output_directory))
        if specs and is_main_process():
            tables_by_spec = zip(specs, zip(*tables, strict=True), strict=True)
            _write_classifiers(
                [_fit_classifier(spec, spec_tables, settings.random_seed) for spec, spec_tables in tables_by_spec],
                base,
                corpus,
                output_directory,
            )


def _read_pairing(output_directory: Path, *, default: bool) -> bool:
    """A directory that has a trained model keeps its way of splitting the pool."""
    if not (output_directory / SHADOW_FORMAT.filename).exists() or not _has_saved_output(output_directory):
        return default
    with SHADOW_FORMAT.read(output_directory) as content:
        return content["is_paired"]


def _has_saved_output(output_directory: Path) -> bool:
    return (output_directory / CLASSIFIER_FILENAME).exists() or any(map(is_trained, output_directory.glob("shadow_*")))


def _split_in_pairs(pool: Corpus, shadow_index: int) -> dict[str, list[Record]]:
    """Consecutive models get complementary halves, so each text and its near-duplicates are in half of the models."""
    records_by_side: dict[str, list[Record]] = {MEMBER: [], NONMEMBER: []}
    for record, key in zip(pool.records, pool.group_keys, strict=True):
        is_member = (derive_seed(pool.seed, f"shadow pair/{shadow_index // 2}/{key}".encode()) + shadow_index) % 2
        side = MEMBER if is_member else NONMEMBER
        records_by_side[side].append(replace(record, side=side))
    return records_by_side


def _compute_text_hashes(corpus: Corpus) -> list[str]:
    return sorted(set().union(*corpus.compute_pool_hashes().values()))


def _write_classifiers(
    fitted_classifiers: list[SavedClassifier], base: Model, pool: Corpus, output_directory: Path
) -> None:
    stored_classifiers = (
        ShadowFile.read(output_directory).classifiers if (output_directory / CLASSIFIER_FILENAME).exists() else []
    )
    fitted_by_key = {
        compute_feature_set_key(classifier.attack, classifier.options): classifier for classifier in fitted_classifiers
    }
    # Replace in place, because an audit that specifies no options uses the first classifier.
    updated_classifiers = [
        fitted_by_key.pop(compute_feature_set_key(classifier.attack, classifier.options), classifier)
        for classifier in stored_classifiers
    ]
    classifiers = [*updated_classifiers, *fitted_by_key.values()]
    ShadowFile(base.describe(), pool.plan.max_length, _compute_text_hashes(pool), classifiers).write(output_directory)


def _validate_output_directory(output_directory: Path, identity: dict[str, object]) -> None:
    path = output_directory / SHADOW_FORMAT.filename
    if not path.exists() and any(output_directory.glob("shadow_*")):
        raise OutputDirectoryConflictError(
            "the directory contains models that `shadow` did not train", output_directory
        )
    # Until a model or classifier is saved, a command with other settings (a smaller batch) may reuse the directory.
    stored_identity = None
    if _has_saved_output(output_directory) and path.exists():
        with SHADOW_FORMAT.read(output_directory) as content:
            # An option that a later release adds is absent from a stored recipe, which implies its default.
            stored_identity = content | {"recipe": TrainingSettings().describe() | content["recipe"]}
    if stored_identity and (differing_fields := [name for name in identity if stored_identity[name] != identity[name]]):
        field_name = differing_fields[0]
        cause = "pool, --random_seed, --max_length or tokenization" if field_name == "pool" else field_name
        raise OutputDirectoryConflictError(f"the stored shadow models have another {cause}", output_directory)
    if stored_identity is None and is_main_process():
        SHADOW_FORMAT.write(output_directory, identity)


def _compute_feature_tables(
    model_set: ModelSet, corpus: Corpus, settings: EngineSettings, output_directory: Path
) -> list[cross_validation.FeatureTable]:
    references = model_set.label_references({})
    scorers = [Scorer(binding, corpus) for binding in model_set.bind_attacks(references, next(iter(references)))]
    jobs = [scorer.job for scorer in scorers]
    with open_executor(settings, output_directory) as executor:
        sharded_measurements = measure_sharded(jobs, executor, quiet=settings.quiet)
    return [scorer.build_feature_table(sharded_measurements.measurements[scorer.job.key])[0] for scorer in scorers]


def _fit_classifier(spec: Spec, tables: Sequence[cross_validation.FeatureTable], seed: int) -> SavedClassifier:
    attack = spec.attack
    assert isinstance(attack, LearnedAttack)
    if len({tuple(table.names) for table in tables}) > 1:
        raise AuditError(
            f"{spec.key} returns different feature names for the shadow models; a classifier needs the same for all."
        )
    table = cross_validation.FeatureTable(
        tables[0].names,
        np.concatenate([table.features for table in tables]),
        np.concatenate([table.labels for table in tables]),
        [key for table in tables for key in table.keys],
    )
    classifier_type = attack.classifier
    importance = {}
    if attack.importance:
        scores = cross_validation.predict_out_of_fold(table, classifier_type, seed)
        importance = cross_validation.compute_group_importance(table, classifier_type, seed, scores)
    classifier = estimators.fit_classifier(classifier_type, table.features, table.labels, seed)
    return SavedClassifier(attack.name, get_option_values(attack), list(table.names), classifier, importance)
