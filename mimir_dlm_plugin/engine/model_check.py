"""Detects a wrong shift, mask id or attention pattern, each of which would hide a leak.

A model is refused only on positive evidence, so an untrained or a constant one passes.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.query import Query, create_empty_indices
from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.engine.batch_limits import BatchLimits
from mimir_dlm_plugin.engine.reducers import TokenReducer, WindowRequest
from mimir_dlm_plugin.engine.runner import Runner
from mimir_dlm_plugin.engine.windowing import build_windows
from mimir_dlm_plugin.models.model import Model, prefix_model_errors

_SAMPLE_TOKENS, _MAX_SAMPLE_LENGTH, _MASK_STRIDE = 256, 40, 4
_MIN_IMPROVEMENT_NATS, _MIN_Z_SCORE = 1.0, 4.0
_MAX_MASK_CANDIDATES, _MAX_TEXT_COUNT = 8, 256
_CANDIDATE_BLOCK_SIZES, _PATTERN_READ_COUNT, _MIN_PATTERN_IMPROVEMENT_NATS = (4, 32), 96, 0.1
_SKIP_HINT = " To skip this check, pass --no_model_check."


def check_model(model: Model, texts: Iterable[Array], limits: BatchLimits) -> None:
    """`texts` are token arrays from the texts that the model is about to score."""
    # Every alternative has a mask token, which neither a model with random noise nor a causal mode could be given.
    if model.traits.random_token_count or (model.traits.causal and model.traits.has_causal_mode):
        return
    texts = list(islice(texts, _MAX_TEXT_COUNT))
    samples = _select_samples(texts, min(_MAX_SAMPLE_LENGTH, model.traits.max_text_length - 1))
    with prefix_model_errors(model.name):
        if samples and not model.adapter.packs:
            _check_causality(model, max(samples, key=len), limits)
        alternatives = list(_iterate_alternatives(model))
        # A reference that inherits its mask id may never have been trained with it. The target's check covers both.
        if not samples or not alternatives or (model.is_reference and model.adapter.hints.mask_token_id is not None):
            return
        current, *others = _compute_log_probs(
            model, [model.traits, *(traits for _, traits in alternatives)], samples, limits
        )
        uniform_log_prob = -math.log(len(model.encoder.tokenizer))
        evidence = []
        for (remedy, _), other in zip(alternatives, others, strict=True):
            if _is_significant_improvement(other - current) and other.mean() > uniform_log_prob + _MIN_IMPROVEMENT_NATS:
                evidence.append((other.mean(), remedy))
        if evidence:
            best, remedy = max(evidence)
            raise AuditError(
                f"With the current settings the loss is {-current.mean():.1f} per token, but {-best:.1f} {remedy}. "
                f"With a wrong setting an audit finds no leak.{_SKIP_HINT}"
            )
        if _may_have_other_attention(model):
            _check_attention_pattern(model, texts, limits)


def _select_samples(texts: Iterable[Array], max_length: int) -> list[Array]:
    samples: dict[bytes, Array] = {}
    for tokens in texts:
        if len(tokens[:max_length]) >= _MASK_STRIDE:
            samples[tokens[:max_length].tobytes()] = tokens[:max_length]
        if sum(map(len, samples.values())) >= _SAMPLE_TOKENS:
            break
    return list(samples.values())


def _is_significant_improvement(gains: Array, min_mean: float = _MIN_IMPROVEMENT_NATS) -> bool:
    error = gains.std() / math.sqrt(len(gains))
    return len(gains) >= 8 and gains.mean() > max(min_mean, _MIN_Z_SCORE * error)


def _iterate_alternatives(model: Model) -> Iterator[tuple[str, Traits]]:
    traits, encoder = model.traits, model.encoder
    get_token = encoder.tokenizer.convert_ids_to_tokens
    special_ids = sorted(encoder.special_ids | set(encoder.tokenizer.added_tokens_decoder))
    candidates = [index for index in special_ids if "mask" in str(get_token(index)).lower()]
    if (declared := model.adapter.config.get("mask_token_id")) is not None:
        candidates.insert(0, declared)
    if model.adapter.hints.mask_token_id is not None:
        candidates += special_ids
    others = [index for index in dict.fromkeys(candidates) if index != traits.mask_id and index < model.vocabulary_size]
    if traits.causal and not model.adapter.packs:
        return
    for index in others[:_MAX_MASK_CANDIDATES]:
        for shifted in (traits.shifted, not traits.shifted):
            flags = f"--mask_token_id {index} --shift_logits {str(shifted).lower()}"
            yield f"with {flags}", replace(traits, mask_id=index, shifted=shifted)
    # A causal mode is audited in any case, so better next-token predictions are no error.
    if not traits.causal and not traits.has_causal_mode:
        yield (f"with --shift_logits {str(not traits.shifted).lower()}", replace(traits, shifted=not traits.shifted))
        if model.adapter.packs and model.adapter.hints.mask_token_id is not None:
            causal = replace(traits, mask_id=None, shifted=True, block_size=0, tail=())
            yield "as a left-to-right model, with causal attention: omit --mask_token_id", causal


def _run_trials(model: Model, trials: list[tuple[Traits, list[Query]]], limits: BatchLimits) -> list[Array]:
    """Trials with one attention pattern run together, so two that differ only by the shift share their passes."""
    requests = [
        [
            WindowRequest(window, query.readout, TokenReducer)
            for query in queries
            for window in build_windows(query, traits)
        ]
        for traits, queries in trials
    ]
    patterns: dict[tuple[bool, int], tuple[Traits, list[WindowRequest]]] = {}
    for (traits, _), trial_requests in zip(trials, requests, strict=True):
        patterns.setdefault((traits.causal, traits.block_size), (traits, []))[1].extend(trial_requests)
    results: dict[WindowRequest, Array] = {}
    for traits, pattern_requests in patterns.values():
        results |= Runner(model, limits, traits).run(pattern_requests)
    return [np.concatenate([results[request] for request in trial_requests]) for trial_requests in requests]


def _compute_log_probs(
    model: Model, candidate_traits: list[Traits], samples: list[Array], limits: BatchLimits
) -> list[Array]:
    def create_query(tokens: Array, traits: Traits) -> Query:
        read = np.arange(_MASK_STRIDE - 1, len(tokens), _MASK_STRIDE)
        return Query(tokens, create_empty_indices() if traits.causal else read, read)

    return _run_trials(
        model, [(traits, [create_query(tokens, traits) for tokens in samples]) for traits in candidate_traits], limits
    )


def _may_have_other_attention(model: Model) -> bool:
    """Trainers tune diffusion decoders with either pattern and do not record which. finetune.json does."""
    if model.traits.alternative_block_size is not None:
        return False
    stated_mask_ids = {model.adapter.hints.mask_token_id, model.adapter.config.get("mask_token_id")} - {None}
    is_diffusion_decoder = not model.adapter.general or bool(stated_mask_ids)
    is_unrecorded_target = not model.is_reference and not model.training_record
    return is_unrecorded_target and is_diffusion_decoder and model.adapter.packs and not model.traits.causal


def _check_attention_pattern(model: Model, texts: list[Array], limits: BatchLimits) -> None:
    """Test whether the tokens after a masked block help or harm its prediction.

    They harm only a model that was trained with blocks. They also help such a model if it was converted from one with
    full attention, so that direction needs a larger effect, and applies only to a block size that the user passed.
    """
    traits = model.traits
    if traits.block_size and model.adapter.hints.block_size is None:
        return
    for block_size in [traits.block_size] if traits.block_size else _CANDIDATE_BLOCK_SIZES:
        query_count = max(1, 2 * _PATTERN_READ_COUNT // block_size)
        queries = list(islice(_iterate_block_queries(texts, traits, block_size), query_count))
        if not queries:
            continue
        alternative = replace(traits, block_size=0 if traits.block_size else block_size)
        current, other = _run_trials(model, [(traits, queries), (alternative, queries)], limits)
        min_improvement = _MIN_IMPROVEMENT_NATS if traits.block_size else _MIN_PATTERN_IMPROVEMENT_NATS
        if _is_significant_improvement(other - current, min_improvement):
            remedy = "--block_size 0" if traits.block_size else "the block size of training as --block_size"
            raise AuditError(
                f"The loss is {-current.mean():.1f} per token with block_size={traits.block_size}, but "
                f"{-other.mean():.1f} with block_size={alternative.block_size} (0 is full attention). Pass {remedy}."
                f"{_SKIP_HINT}"
            )


def _iterate_block_queries(texts: list[Array], traits: Traits, block_size: int) -> Iterator[Query]:
    """Yield queries that mask every second token of one block, which is followed by clean tokens."""
    length = min(max(_MAX_SAMPLE_LENGTH, 3 * block_size), traits.max_text_length)
    samples = {tokens[:length].tobytes(): tokens[:length] for tokens in texts}.values()
    for block_end in range(2 * block_size - len(traits.lead), length, block_size):
        read = np.arange(block_end - 1, block_end - block_size - 1, -2)[::-1]
        yield from (Query(tokens, read, read) for tokens in samples if read[0] > 0 and len(tokens) > block_end)


def _check_causality(model: Model, tokens: Array, limits: BatchLimits) -> None:
    """A plain adapter cannot set the attention pattern, so test which one the network has."""
    middle = len(tokens) // 2
    read = np.array([middle])
    replacement = (tokens + 1) % min(len(model.encoder.tokenizer), model.vocabulary_size)
    before, after = tokens.copy(), tokens.copy()
    before[: middle - 1] = replacement[: middle - 1]
    after[middle + 1 :] = replacement[middle + 1 :]
    masked = create_empty_indices() if model.traits.causal else read
    queries = [Query(variant, masked, read) for variant in (tokens, before, after)]
    original_log_prob, after_changed_prefix, after_changed_suffix = _run_trials(
        model, [(model.traits, queries)], limits
    )[0]
    if model.traits.causal and abs(after_changed_suffix - original_log_prob) > 0.05:
        raise AuditError(
            "Later tokens change the model's predictions, so it is not a left-to-right model. "
            f"If it is a masked one, pass --mask_token_id.{_SKIP_HINT}"
        )
    if (
        not model.traits.causal
        and after_changed_suffix == original_log_prob
        and after_changed_prefix != original_log_prob
    ):
        raise AuditError(
            "The model's attention is causal: later tokens never change a prediction, so it is not running as a "
            f"masked diffusion model. For a left-to-right model, omit --mask_token_id.{_SKIP_HINT}"
        )
