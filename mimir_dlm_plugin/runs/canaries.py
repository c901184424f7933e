"""Measures the canaries of a split: their membership scores, and whether their secrets are extracted."""

import logging
from collections.abc import Iterator

import numpy as np

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.query import REFERENCE, TARGET
from mimir_dlm_plugin.core.texts import MEMBER
from mimir_dlm_plugin.data.canaries import find_canary_secret
from mimir_dlm_plugin.data.split_record import RecognizedSplit
from mimir_dlm_plugin.engine.executor import QueryExecutor
from mimir_dlm_plugin.engine.sharding import measure_sharded
from mimir_dlm_plugin.extraction.exposure import Exposure
from mimir_dlm_plugin.extraction.greedy import Greedy
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.results.canaries import CanaryMeasurements
from mimir_dlm_plugin.runs.model_set import AttackBinding, ModelSet
from mimir_dlm_plugin.runs.scoring import Scorer
from mimir_dlm_plugin.runs.span_collection import SpanCollection
from mimir_dlm_plugin.runs.span_measurement import create_span_job, tabulate_measurement
from mimir_dlm_plugin.runs.specs import parse_spec
from mimir_dlm_plugin.settings.extraction import ExtractionSettings
from mimir_dlm_plugin.tokenization.corpus import Corpus
from mimir_dlm_plugin.tokenization.plan import TokenizationPlan

log = logging.getLogger("mimir_dlm")
# Neither uses a membership label, as the bound on epsilon requires. Each further attack lowers the bound.
_ATTACKS = ("update", "rarity")
_SECRET_SCORE = "secret"


def measure_canaries(
    split: RecognizedSplit | None, model_set: ModelSet, plan: TokenizationPlan, executor: QueryExecutor
) -> CanaryMeasurements | None:
    if split is None or not split.canaries:
        return None
    target, settings = model_set.target, model_set.settings
    reference = next(
        (model for model in model_set.references if model.encoder.has_compatible_vocabulary(target.encoder)), None
    )
    if reference is None:
        log.warning("The canaries are not tested, because that needs a --ref_model with the target's vocabulary.")
        return None
    corpus = Corpus(split.canaries, target.encoder, plan, settings.random_seed)
    secrets = {
        (record.side, record.row): {secret: "canary"}
        for record in corpus.records
        if (secret := find_canary_secret(record.passages[0]))
    }
    collection = SpanCollection(corpus, secrets, ExtractionSettings(), b"", has_windows=False)
    methods = {method.name: method for method in (Greedy(), Exposure())}
    span_job = create_span_job(collection.spans, methods, {TARGET: target, REFERENCE: reference})
    scorers = [Scorer(binding, corpus) for binding in _bind_attacks(model_set, reference)]
    log.info("Testing the %d canaries of split.json.", len(corpus.records))
    scores, extracted_rows = {}, dict[int, bool]()
    for scorer in scorers:
        measurements = measure_sharded([scorer.job], executor, quiet=settings.quiet).measurements
        scores[scorer.job.key] = scorer.finish(measurements[scorer.job.key]).result.scores
    if collection.spans:
        columns = tabulate_measurement(
            measure_sharded([span_job], executor, quiet=settings.quiet).measurements[span_job.key]
        )
        z_scores: dict[int, float] = {}
        for index, row in enumerate(collection.columns["row"]):
            is_extracted = columns["target_recovered"][index] > columns["reference_recovered"][index]
            extracted_rows[row] = extracted_rows.get(row, False) or is_extracted
            if (z_score := columns["decoy_z_score"][index]) is not None:
                z_scores[row] = max(z_score, z_scores.get(row, -np.inf))
        scores[_SECRET_SCORE] = [z_scores.get(record.row) for record in corpus.records]
    return CanaryMeasurements(
        is_member=[record.side == MEMBER for record in corpus.records],
        repetitions=[split.repetitions[record.row - 1] for record in corpus.records],
        is_extracted=[extracted_rows.get(record.row) for record in corpus.records],
        scores=scores,
    )


def _bind_attacks(model_set: ModelSet, reference: Model) -> Iterator[AttackBinding]:
    """Yield each of `_ATTACKS` that the models support, with the run's options for it if the run has it."""
    for name in _ATTACKS:
        spec = next((spec for spec in model_set.specs if spec.attack.name == name), None) or parse_spec(name)
        try:
            bindings = model_set.extend_specs([spec]).bind_attacks({reference.name: reference}, reference.name)
        except AuditError as error:
            log.info("The canaries are not scored with %s: %s", name, error)
        else:
            yield from (binding for binding in bindings if binding.key == spec.key)
