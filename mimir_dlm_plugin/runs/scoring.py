"""Prepares one attack's job, and converts its measurements into one score per record."""

import copy
import json
import math
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mimir_dlm_plugin.classifiers import cross_validation
from mimir_dlm_plugin.classifiers.storage import CLASSIFIER_FILENAME, ShadowFile
from mimir_dlm_plugin.core.attack import Attack, LearnedAttack
from mimir_dlm_plugin.core.capabilities import NO_ACCESS
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.options import get_option_values
from mimir_dlm_plugin.core.query import TARGET, get_role_group
from mimir_dlm_plugin.core.texts import NONMEMBER, compute_digest
from mimir_dlm_plugin.core.token_scores import WINDOW_NAMES
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.engine.measurement import Measurement
from mimir_dlm_plugin.engine.scheduler import Job
from mimir_dlm_plugin.registry.description import describe_plugin
from mimir_dlm_plugin.results import schema
from mimir_dlm_plugin.results.schema import Result
from mimir_dlm_plugin.runs.model_set import AttackBinding
from mimir_dlm_plugin.runs.reference_set import check_shadow_length, select_reference_set
from mimir_dlm_plugin.runs.setup import RunSetup
from mimir_dlm_plugin.tokenization.corpus import Corpus
from mimir_dlm_plugin.utils.hashing import compute_file_sha256
from mimir_dlm_plugin.utils.stored_formats import get_setup_representations

_MIN_WINDOW_COVERAGE, _MIN_PARTIAL_FRACTION = 0.2, 0.1
_BUILT_IN_MODULES = ("mimir_dlm_plugin.attacks.", "mimir_dlm_plugin.runs.")

type Preparations = dict[Hashable, tuple[Attack, dict[str, Any], bool, set[int]]]
"""Prepared attacks, each with what its `RunSetup` recorded."""


@dataclass(frozen=True)
class ScoringOutput:
    result: Result
    table: cross_validation.FeatureTable | None = None
    record_indices: tuple[int, ...] = ()
    """For each row of the table, the index of its record."""


class Scorer:
    def __init__(
        self, binding: AttackBinding, corpus: Corpus, mimir_config: Any = None, preparations: Preparations | None = None
    ) -> None:
        self.binding, self._corpus, self._seed = binding, corpus, corpus.seed
        attack, shadow = binding.spec.attack, binding.spec.shadow
        self.plugin = describe_plugin(type(attack))
        self._setup = RunSetup(binding, corpus, mimir_config)
        if attack.get_shadow_directory() and binding.window is None:
            check_shadow_length(binding.models, corpus.plan.max_length)
        if references := select_reference_set(binding.models):
            self._setup.note("reference_set", [model.fingerprint for model in references.values()])
        prepared_attack = self._prepare_attack({} if preparations is None else preparations)
        for role in attack.helpers():
            self._setup.note(role, binding.models[role].fingerprint)
        if isinstance(attack, LearnedAttack) and shadow is not None:
            self._check_shadow(shadow)
            self._setup.note("classifier_sha256", shadow.find(attack.name, get_option_values(attack)).sha256)
        elif (
            isinstance(attack, LearnedAttack)
            and corpus.count_minority_class(binding.scope) < cross_validation.FOLD_COUNT
        ):
            minority_count = corpus.count_minority_class(binding.scope)
            raise AuditError(
                f"{attack.name} uses {cross_validation.FOLD_COUNT}-fold cross-validation and needs at least "
                f"{cross_validation.FOLD_COUNT} distinct texts on each side, but the smaller side has "
                f"{minority_count}. Add texts, or pass classifier=DIR from `mimir-dlm "
                "shadow`."
            )
        documents, known_records = corpus.scopes[binding.scope], self._setup.known_records
        if known_records:
            documents = {
                index: document
                for index, document in documents.items()
                if corpus.record_indices[index] not in known_records
            }
        self.job = Job(binding.key, prepared_attack, binding.models, documents)

    def _prepare_attack(self, preparations: Preparations) -> Attack:
        """A plugin is prepared for each target, since it may keep state that depends on the model."""
        binding, setup, attack = self.binding, self._setup, self.binding.spec.attack
        if binding.window is not None or not type(attack).__module__.startswith(_BUILT_IN_MODULES):
            return attack.prepare(setup)
        capabilities = tuple(model.adapter.provides for model in binding.models.values())
        key = self._corpus, binding.key, capabilities, repr(setup.notes)
        if key not in preparations:
            preparations[key] = attack.prepare(setup), setup.notes, setup.knows_examples, setup.known_records
        prepared_attack, notes, setup.knows_examples, setup.known_records = preparations[key]
        setup.notes = copy.deepcopy(notes)
        return prepared_attack

    def _check_shadow(self, shadow: ShadowFile) -> None:
        pool, name = set(shadow.pool), self.binding.spec.attack.name
        overlapping_records = [
            record_index for record_index, hashes in self._corpus.compute_pool_hashes().items() if pool & hashes
        ]
        if overlapping_records:
            raise AuditError(
                f"{len(overlapping_records)} of the audited texts (the first: "
                f"{self._corpus.records[overlapping_records[0]]}) are in the pool that "
                f"{name}'s classifier was trained on, which biases their scores. Run `shadow` with a disjoint --pool."
            )
        if shadow.max_length != self._corpus.plan.max_length:
            raise AuditError(
                f"{name}'s classifier was trained with --max_length {shadow.max_length}, and this run has "
                f"{self._corpus.plan.max_length}. Features depend on the length, so the two values must be equal."
            )

    @property
    def is_built_in(self) -> bool:
        return type(self.job.attack).__module__.startswith(_BUILT_IN_MODULES)

    def serialize_inputs(self) -> str:
        """Return all that a built-in attack's measurements depend on, apart from the package's code."""
        corpus, job = self._corpus, self.job
        fingerprints = {role: model.fingerprint for role, model in job.models.items()}
        records = compute_digest(f"{record.side} {record.sha256}" for record in corpus.records)
        documents = compute_digest(f"{index} {document.seed:x}" for index, document in job.documents.items())
        inputs = [job.key, get_option_values(job.attack), self._setup.notes, corpus.plan, fingerprints]
        return json.dumps([*inputs, records, documents], default=repr)

    def matches(self, stored_result: Result) -> bool:
        """Whether `stored_result` was computed with the same options and setup as this scorer uses."""
        if stored_result.origin != "mimir-dlm":
            return all(
                get_option_values(self.job.attack).get(name) == value for name, value in stored_result.options.items()
            )
        # An option that a later release adds is absent from an older result, which implies its default.
        options = {
            name: value for name, value in get_option_values(self.job.attack).items() if name in stored_result.options
        }
        accepted_setups = get_setup_representations(
            self._setup.notes,
            lambda: compute_file_sha256(Path(options["classifier"]).expanduser() / CLASSIFIER_FILENAME),
        )
        return stored_result.options == options and stored_result.setup in accepted_setups

    def finish(self, measurement: Measurement) -> ScoringOutput:
        attack = self.job.attack
        table, record_indices = self.build_feature_table(measurement)
        result = Result(
            name=attack.name,
            scores=[],
            options=get_option_values(attack),
            reference=self.binding.reference,
            knowledge=schema.KNOWN_EXAMPLES if self._setup.knows_examples else schema.NO_LABELS,
            access=attack.get_access() if measurement.pass_counts[TARGET] else NO_ACCESS,
            forward_passes={
                role: measurement.pass_counts[role]
                for role in map(get_role_group, self.job.models)
                if measurement.pass_counts[role]
            },
            setup=self._setup.notes,
            left_out=[
                self._corpus.records[index].create_note("the attack knows it as an example")
                for index in sorted(self._setup.known_records)
            ],
            scope=self.binding.scope,
            window=self.binding.window,
            plugin=self.plugin,
        )
        is_learned = isinstance(attack, LearnedAttack)
        scores = table.features
        if isinstance(attack, LearnedAttack):
            scores, result.knowledge, result.importance = self._classify(attack, table)
        result.scores = self._reduce_to_records(scores, record_indices)
        if self.binding.window is None and len(measurement.window_scores) == len(record_indices):
            result.window_scores = self._select_windows(
                np.array([measurement.window_scores[index] for index in sorted(measurement.values)]),
                scores,
                record_indices,
            )
        if not is_learned or result.is_target_independent:
            return ScoringOutput(result)
        result.curves = cross_validation.compute_feature_curves(table)
        return ScoringOutput(result, table, record_indices)

    def _reduce_to_records(self, scores: Array, record_indices: tuple[int, ...]) -> list[float | None]:
        """The score of a record with several passages is the maximum of their scores."""
        record_scores = np.full(len(self._corpus.records), np.nan)
        np.fmax.at(record_scores, list(record_indices), scores)
        return [None if math.isnan(score) else score for score in record_scores.tolist()]

    def _select_windows(
        self, window_scores: Array, scores: Array, record_indices: tuple[int, ...]
    ) -> dict[str, list[float | None]]:
        """Keep the windows that have tokens in enough texts, and that differ from enough whole texts."""
        selected = {}
        for name, column in zip(WINDOW_NAMES, window_scores.T, strict=True):
            has_tokens = ~np.isnan(column)
            is_partial = has_tokens & ~np.isclose(column, scores, rtol=1e-5, atol=1e-7)
            if has_tokens.mean() >= _MIN_WINDOW_COVERAGE and is_partial.mean() >= _MIN_PARTIAL_FRACTION:
                selected[name] = self._reduce_to_records(column.astype(float).round(6), record_indices)
        return selected

    def build_feature_table(self, measurement: Measurement) -> tuple[cross_validation.FeatureTable, tuple[int, ...]]:
        measurement.aggregate(self.job)
        corpus = self._corpus
        record_indices = tuple(corpus.record_indices[index] for index in sorted(measurement.values))
        values = np.array([measurement.values[index] for index in sorted(measurement.values)])
        if len(nonfinite_rows := np.flatnonzero(~np.isfinite(values.reshape(len(values), -1)).all(axis=1))):
            raise AuditError(
                f"The attack {self.job.key} returned no finite score for "
                f"{corpus.records[record_indices[nonfinite_rows[0]]]} "
                f"(affected texts: {len(nonfinite_rows)}). The forward passes are cached, so a corrected attack reruns "
                "quickly."
            )
        labels = np.array(
            [corpus.records[record_index].side != NONMEMBER for record_index in record_indices], dtype=int
        )
        group_keys = [corpus.group_keys[record_index] for record_index in record_indices]
        return cross_validation.FeatureTable(measurement.feature_names, values, labels, group_keys), record_indices

    def _classify(
        self, attack: LearnedAttack, table: cross_validation.FeatureTable
    ) -> tuple[Array, str, dict[str, list[float]]]:
        """Return the scores, the source of the training labels, and the importance of each feature group."""
        shadow = self.binding.spec.shadow
        if shadow is None:
            scores = cross_validation.predict_out_of_fold(table, attack.classifier, self._seed)
            if not attack.importance:
                return scores, schema.TARGET_LABELS, {}
            importance = cross_validation.compute_group_importance(table, attack.classifier, self._seed, scores)
            return scores, schema.TARGET_LABELS, importance
        saved_classifier = shadow.find(attack.name, get_option_values(attack))
        if list(table.names) != saved_classifier.feature_names:
            raise AuditError(
                f"{attack.name} returns other features than classifier={attack.classifier} was trained on. Run "
                "`shadow` again."
            )
        return saved_classifier.classifier.score(table.features), schema.SHADOW_LABELS, saved_classifier.importance
