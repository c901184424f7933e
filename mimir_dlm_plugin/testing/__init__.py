"""Checks for the authors of attacks and adapters. Each raises AssertionError with the cause of the failure."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mimir_dlm_plugin.core.attack import Attack
from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.query import REFERENCE, TARGET, Query, create_empty_indices
from mimir_dlm_plugin.core.readout import TokenReadout
from mimir_dlm_plugin.core.texts import MEMBER, NONMEMBER, Passage, create_records
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.engine.batch_limits import BatchLimits
from mimir_dlm_plugin.engine.bound_query import BoundQuery
from mimir_dlm_plugin.engine.cost_estimation import estimate_cost
from mimir_dlm_plugin.engine.executor import QueryExecutor
from mimir_dlm_plugin.engine.measurement import Measurement, measure_jobs
from mimir_dlm_plugin.engine.model_check import check_model
from mimir_dlm_plugin.engine.noise import apply_noise
from mimir_dlm_plugin.metrics import roc
from mimir_dlm_plugin.models.loader import ModelLoader
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.runs.model_set import AttackBinding, needs_reference
from mimir_dlm_plugin.runs.reference_set import assign_roles
from mimir_dlm_plugin.runs.scoring import Scorer
from mimir_dlm_plugin.runs.specs import Spec, parse_specs
from mimir_dlm_plugin.settings import EngineSettings
from mimir_dlm_plugin.testing.fake_model import ONE_TOKEN_TEXTS, FakeWorld, fake_world
from mimir_dlm_plugin.tokenization.corpus import Corpus
from mimir_dlm_plugin.tokenization.plan import TokenizationPlan

__all__ = ["FakeWorld", "check_adapter", "check_attack", "fake_world"]
_SETTINGS = EngineSettings(no_model_check=True)
# Attacks take known examples from the start of a set, so reordering leaves this many texts in position.
_FIXED_TEXT_COUNT = 8
_MIN_AUC = 0.7


def _require(condition: Any, error_message: str) -> None:
    if not condition:
        raise AssertionError(error_message)


def check_attack(attack: Attack | type[Attack] | str) -> None:
    """Assert that scores are finite, repeatable, higher for members, and invariant to text order and batch.

    A text of one token must have a score too. `aggregate` receives values that were pickled, as between processes.
    """
    (spec,) = parse_specs([attack])
    for causal, unsupported_need in ((False, Need.CAUSAL), (True, Need.MASKING)):
        if unsupported_need not in spec.attack.needs():
            _check_scores(fake_world(causal), spec, f"{spec.key} on a {'causal' if causal else 'masked'} model")


def _check_scores(world: FakeWorld, spec: Spec, subject: str) -> None:
    def compute_scores(members: list[str], nonmembers: list[str], failure: str, *, is_batched: bool = True) -> Array:
        try:
            return _run_attack(world, spec, members, nonmembers, is_batched=is_batched)
        except Exception as error:
            raise AssertionError(f"{subject} {failure}: {error!r}") from error

    members, nonmembers, member_count = world.members, world.nonmembers, len(world.members)
    expected = compute_scores(members, nonmembers, "gives no finite scores")

    def require_equal_scores(actual: Array, failure: str) -> None:
        _require(np.allclose(expected, actual, rtol=1e-4, atol=1e-5, equal_nan=True), f"{subject} {failure}")

    repeated = compute_scores(members, nonmembers, "fails on a second run")
    require_equal_scores(repeated, "is not repeatable; use doc.random()")
    order = [*range(_FIXED_TEXT_COUNT), *reversed(range(_FIXED_TEXT_COUNT, member_count))]
    reordered = compute_scores(
        [members[index] for index in order], [nonmembers[index] for index in order], "fails in another order"
    )
    require_equal_scores(reordered[[*order, *np.add(order, member_count)]], "depends on the order of the texts")
    unbatched = compute_scores(members, nonmembers, "fails with one text at a time", is_batched=False)
    require_equal_scores(unbatched, "depends on its batch")
    compute_scores(
        [*members, ONE_TOKEN_TEXTS[0]], [*nonmembers, ONE_TOKEN_TEXTS[1]], "cannot score a text of one token"
    )
    if _queries_a_model(world, spec):
        auc = roc.estimate_auc(*(scores[~np.isnan(scores)] for scores in np.split(expected, [member_count]))).value
        _require(auc >= _MIN_AUC, f"{subject} has the wrong direction or no power: AUC {auc:.2f}; higher means member")


def _create_scorer(world: FakeWorld, spec: Spec, members: list[str], nonmembers: list[str]) -> tuple[Scorer, Corpus]:
    records = create_records(MEMBER, map(Passage, members)) + create_records(NONMEMBER, map(Passage, nonmembers))
    corpus = Corpus(records, world.target.encoder, TokenizationPlan(), _SETTINGS.random_seed)
    models = {TARGET: world.target} | dict.fromkeys(spec.attack.helpers(), fake_world().reference)
    models |= {REFERENCE: world.reference} if needs_reference(spec.attack) else {}
    models |= assign_roles(world.shadows, world.target) if Need.REFERENCE_SET in spec.attack.needs() else {}
    return Scorer(AttackBinding(spec.key, spec, models), corpus), corpus


def _measure_documents(scorer: Scorer, indices: Sequence[int]) -> Measurement:
    return measure_jobs([scorer.job], indices, QueryExecutor(_SETTINGS, None).execute_queries)[scorer.job.key]


def _run_attack(world: FakeWorld, spec: Spec, members: list[str], nonmembers: list[str], *, is_batched: bool) -> Array:
    scorer, corpus = _create_scorer(world, spec, members, nonmembers)
    estimate_cost([scorer.job])
    indices, measurement = list(range(len(corpus.documents))), Measurement()
    for chunk in [indices] if is_batched else [[index] for index in indices]:
        measurement.merge(pickle.loads(pickle.dumps(_measure_documents(scorer, chunk))))
    return scorer.finish(measurement).result.values


def _queries_a_model(world: FakeWorld, spec: Spec) -> bool:
    scorer, corpus = _create_scorer(world, spec, world.members, world.nonmembers)
    return bool(_measure_documents(scorer, [len(corpus.documents) - 1]).pass_counts)


@dataclass(frozen=True)
class _AllLogProbs(TokenReadout):
    def read(self, log_probs: Tensor, tokens: Tensor) -> Tensor:
        return log_probs


def check_adapter(
    model: Any, texts: Sequence[str], expected: Callable[[Tensor], Tensor] | None = None, **options: Any
) -> None:
    """Assert that logits are aligned, independent of the hidden token, and invariant to the batch.

    `expected` maps input ids (1, length) to logits (length, vocabulary) whose row i predicts token i, for example by
    the authors' code. Without it, alignment can be checked only on a model that was trained on `texts`' language.
    A causal mode is checked too, but not against `expected`.
    """
    settings = EngineSettings(**options, no_model_check=True)
    opened_model = ModelLoader(settings, torch.device("cpu")).open(model)
    max_length = opened_model.traits.max_text_length
    samples = [opened_model.encoder.encode(Passage(text), 0).tokens[:max_length] for text in texts]
    _require(len(samples) > 1 and min(map(len, samples)) >= 4, "check_adapter needs two texts of four tokens or more")
    _check_logits(opened_model, samples, settings, expected)
    if opened_model.causal_view is not opened_model:
        _check_logits(opened_model.causal_view, samples, settings, None)
    try:
        check_model(opened_model, samples, BatchLimits.for_device(opened_model.weights_handle.device))
    except AuditError as error:
        raise AssertionError(f"the logits are not aligned: {error}") from error


def _check_logits(
    model: Model, samples: list[Array], settings: EngineSettings, expected: Callable[[Tensor], Tensor] | None
) -> None:
    traits = model.traits

    def create_query(tokens: Array) -> Query:
        read = np.array([len(tokens) // 2])
        return Query(tokens, create_empty_indices() if traits.causal else read, read, _AllLogProbs())

    def predict_middle_tokens(*token_arrays: Array) -> list[Array]:
        queries = [BoundQuery(create_query(tokens), (model,)) for tokens in token_arrays]
        return [result[0] for result in QueryExecutor(settings, None).execute_queries(queries)]

    def require_close(actual: Any, expected_log_probs: Any, error_message: str) -> None:
        _require(np.allclose(actual, expected_log_probs, atol=1e-3), error_message)

    unbatched = [predict_middle_tokens(tokens)[0] for tokens in samples]
    require_close(unbatched, predict_middle_tokens(*samples), "a text's logits in a batch differ from unbatched ones")
    for tokens, log_probs in zip(samples, unbatched, strict=True):
        middle, changed_tokens = len(tokens) // 2, tokens.copy()
        changed_tokens[middle] = next(token for token in np.concatenate(samples) if token != tokens[middle])
        require_close(
            log_probs, predict_middle_tokens(changed_tokens)[0], "the prediction depends on the masked token's value"
        )
        if expected is not None:
            input_ids = tokens if traits.causal else apply_noise(create_query(tokens), traits)
            with torch.no_grad():
                logits = expected(torch.tensor([[*traits.lead, *input_ids, *traits.tail]]))[len(traits.lead) + middle]
            require_close(log_probs, logits.float().log_softmax(-1), "the logits are not aligned")
