"""Computes the per-token membership evidence that --show_texts displays for the highest-scoring texts."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mimir_dlm_plugin.attacks.update import Update
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.query import REFERENCE, TARGET, Steps
from mimir_dlm_plugin.core.token_scores import TokenScore
from mimir_dlm_plugin.probes import CoveringAttack
from mimir_dlm_plugin.results.exposure import TRUNCATION_MARKER, Highlights, select_most_exposed
from mimir_dlm_plugin.tokenization.scopes import CAUSAL, PROMPT, RESPONSE, get_causal_scope
lazy from mimir_dlm_plugin.engine.measurement import score_documents
lazy from mimir_dlm_plugin.engine.scheduler import Job, collect_documents
lazy from mimir_dlm_plugin.engine.sharding import open_executor
lazy from mimir_dlm_plugin.models.model import Model
lazy from mimir_dlm_plugin.results.run import Run
lazy from mimir_dlm_plugin.runs.model_set import AttackBinding, ModelSet
lazy from mimir_dlm_plugin.runs.scoring import Scorer
lazy from mimir_dlm_plugin.runs.specs import Spec
lazy from mimir_dlm_plugin.settings import EngineSettings
lazy from mimir_dlm_plugin.tokenization.corpus import Corpus

_CERTAIN_TOKEN_EVIDENCE = 3
# `update` standardises its evidence over texts, so this many others are scored with the displayed ones.
_AGGREGATED_TEXT_COUNT = 256


@dataclass(frozen=True)
class _TokenEvidence(CoveringAttack):
    """Each token's likelihood gain over the reference, or its probability if no reference shares the vocabulary."""

    name = "highlight"

    def measure(self, doc: Document) -> Steps[TokenScore]:
        if REFERENCE in doc.encoders:
            return TokenScore(doc.positions, (yield from self.gaps(doc)))
        return TokenScore(doc.positions, _CERTAIN_TOKEN_EVIDENCE * np.exp((yield from self.per_token(doc))))


def compute_highlights(
    model_set: ModelSet, corpus: Corpus, settings: EngineSettings, run: Run, output_directory: Path
) -> Highlights:
    target, record_indices = model_set.target, select_most_exposed(run.summary())
    jobs = _create_update_jobs(model_set, corpus, run) or _create_likelihood_jobs(model_set, corpus)
    documents = {
        index: document
        for index, document in collect_documents(jobs).items()
        if corpus.record_indices[index] in record_indices
    }
    strengths = {index: np.zeros(len(document.tokens)) for index, document in documents.items()}
    with open_executor(settings, output_directory) as executor:
        for job in jobs:
            indices = [index for index in job.documents if index in documents]
            if not isinstance(job.attack, _TokenEvidence):
                indices += sorted(job.documents, key=lambda index: job.documents[index].seed)[:_AGGREGATED_TEXT_COUNT]
            selected_job = replace(job, documents={index: job.documents[index] for index in indices})
            for index, score in score_documents(selected_job, executor.execute_queries).items():
                if index in documents:
                    np.maximum.at(strengths[index], score.positions, np.tanh(score.evidence.clip(min=0) / 2))
    highlights: Highlights = [[] for _ in record_indices]
    for index, document in sorted(documents.items()):
        spans = zip(target.encoder.get_token_strings(document), strengths[index].tolist(), strict=False)
        ending = [(TRUNCATION_MARKER, 0.0)] if document.untruncated_length > len(document.tokens) else []
        highlights[record_indices.index(corpus.record_indices[index])] += [*spans, *ending, ("\n", 0.0)]
    return highlights


def _create_update_jobs(model_set: ModelSet, corpus: Corpus, run: Run) -> list[Job]:
    """Return the jobs of the run's first `update` result, whose queries are cached."""
    result = next((result for result in run.attacks.values() if result.name == Update.name), None)
    reference = model_set.label_references(run.references).get(str(result and result.reference))
    if result is None or reference is None:
        return []
    spec = Spec(Update(**result.options), Update.name)
    bindings = [
        AttackBinding(scope, spec, {TARGET: model_set.target, REFERENCE: reference}, scope=scope)
        for scope in _select_scopes(corpus, [model_set.target, reference])
    ]
    return [Scorer(binding, corpus).job for binding in bindings]


def _create_likelihood_jobs(model_set: ModelSet, corpus: Corpus) -> list[Job]:
    target = model_set.target
    references = [model for model in model_set.references if model.encoder.has_compatible_vocabulary(target.encoder)]
    models = {TARGET: target} | ({REFERENCE: references[0]} if references else {})
    return [
        Job(scope, _TokenEvidence(), models, corpus.scopes[scope]) for scope in _select_scopes(corpus, models.values())
    ]


def _select_scopes(corpus: Corpus, models: Iterable[Model]) -> list[str]:
    has_causal_mode = all(model.traits.has_causal_mode for model in models)
    scopes = (RESPONSE, PROMPT, *((CAUSAL, get_causal_scope(PROMPT)) if has_causal_mode else ()))
    return [scope for scope in scopes if corpus.scopes.get(scope)]
