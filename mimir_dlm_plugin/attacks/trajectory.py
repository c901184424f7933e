"""The trajectory attack (arXiv 2605.16445, withdrawn): 46 denoising features and a classifier.

Where the paper and its code disagree, each feature follows the definition that matches the feature's name.
docs/attacks.md lists the choices.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import torch
lazy from torch import Tensor

from mimir_dlm_plugin.core.attack import LearnedAttack
from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.errors import AuditError, format_choices
from mimir_dlm_plugin.core.options import option
from mimir_dlm_plugin.core.query import REFERENCE, TARGET, Query, Steps
from mimir_dlm_plugin.core.readout import LogProb, Readout
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.probes import random_mask
from mimir_dlm_plugin.readouts import AttentionReadout, Entropy, HiddenReadout, TopTokens

RATIOS = (0.05, 0.20, 0.35, 0.50)
_REFERENCE_MASK_COUNT = 4


@dataclass(frozen=True)
class HiddenSummary(HiddenReadout):
    """The mean hidden-state norm over tokens and layers, followed by the last layer's mean hidden state."""

    cache_name = "HiddenSummary"

    def step(self, state: Any, layer: Tensor, text: slice) -> Any:
        norms, _ = state or ([], None)
        return [*norms, layer[text].norm(dim=1).mean(0, keepdim=True)], layer[text].mean(0)

    def finish(self, state: Any) -> Tensor:
        norms, last_layer_mean = state
        mean_norm = torch.cat([norm.to(last_layer_mean.device) for norm in norms]).mean(0, keepdim=True)
        return torch.cat([mean_norm, last_layer_mean])


@dataclass(frozen=True)
class AttentionSummary(AttentionReadout):
    """One row per layer: the correlation with the previous layer, the barycentre, then each head's entropy."""

    cache_name = "AttentionSummary"

    def step(self, state: Any, layer: Tensor, text: slice) -> Any:
        rows, previous_unit_vector = state or ([], None)
        length = layer.shape[-1]
        entropies = layer.clamp_min(1e-30).log_().mul_(layer).sum((1, 2)) / -length
        mean = layer.mean(0)
        barycentre = mean.mean(0) @ torch.linspace(0, 1, length, device=layer.device)
        unit_vector = torch.nn.functional.normalize((mean - mean.mean()).flatten(), dim=0, eps=1e-6)
        correlation = unit_vector @ (
            unit_vector if previous_unit_vector is None else previous_unit_vector.to(unit_vector.device)
        )
        return [*rows, torch.cat([correlation[None], barycentre[None], entropies])], unit_vector

    def finish(self, state: Any) -> Tensor:
        return torch.stack([row.to(state[1].device) for row in state[0]])


_LOSS, _ENTROPY, _TOP_TOKEN = LogProb(), Entropy(), TopTokens()
_HIDDEN, _ATTENTION = HiddenSummary(), AttentionSummary()
_READOUT_BY_GROUP: dict[str, Readout] = {
    "elbo": _LOSS,
    "elbo_variance": _LOSS,
    "elbo_slope": _LOSS,
    "elbo_curvature": _LOSS,
    "entropy": _ENTROPY,
    "consistency": _TOP_TOKEN,
    "hidden_norm": _HIDDEN,
    "hidden_cosine": _HIDDEN,
    "attention_entropy": _ATTENTION,
    "attention_crosslayer": _ATTENTION,
    "attention_barycentre": _ATTENTION,
    "attention_perturbation": _ATTENTION,
    "cross_model_cosine": _HIDDEN,
}
_FEATURE_SETS = {
    "46": list(_READOUT_BY_GROUP),
    "30": [group for group, readout in _READOUT_BY_GROUP.items() if readout != _ATTENTION],
    "8": ["elbo", "entropy"],
    "attention": [group for group, readout in _READOUT_BY_GROUP.items() if readout == _ATTENTION],
}


@dataclass(frozen=True)
class Trajectory(LearnedAttack):
    """A classifier on how loss, entropy, hidden states and attention change with the mask ratio."""

    name = "trajectory"
    features: str = option("46", "46, 30 (no attention), 8 (elbo+entropy), attention, or groups joined by +")
    masks: int = option(8, "masks at each of the four ratios", low=2, high=1024)

    def __post_init__(self) -> None:
        super().__post_init__()
        for feature_name in self.features.split("+"):
            if feature_name not in _FEATURE_SETS | _READOUT_BY_GROUP:
                raise AuditError(
                    f"trajectory:features contains the unknown group or set {feature_name!r}. "
                    f"{format_choices(feature_name, [*_FEATURE_SETS, *_READOUT_BY_GROUP])}"
                )

    @property
    def groups(self) -> list[str]:
        selected_groups = {
            group
            for feature_name in self.features.split("+")
            for group in _FEATURE_SETS.get(feature_name, [feature_name])
        }
        return [group for group in _READOUT_BY_GROUP if group in selected_groups]

    def needs(self) -> Need:
        needs = Need.MASKING | (Need.SAME_TOKENS if "cross_model_cosine" in self.groups else Need.NOTHING)
        for readout, need in ((_HIDDEN, Need.HIDDEN_STATES), (_ATTENTION, Need.ATTENTION)):
            if any(_READOUT_BY_GROUP[group] == readout for group in self.groups):
                needs |= need
        return needs

    def sample_masks(self, doc: Document) -> list[list[Array]]:
        size_by_ratio = {ratio: round(ratio * len(doc.positions)) for ratio in RATIOS}
        rng_by_ratio = {ratio: doc.random(f"trajectory/{ratio}") for ratio in RATIOS}
        return [
            [random_mask(doc, size_by_ratio[ratio], rng_by_ratio[ratio]) for _ in range(self.masks)] for ratio in RATIOS
        ]

    def measure(self, doc: Document) -> Steps[dict[str, float]]:
        groups, masks = self.groups, self.sample_masks(doc)
        masks_by_readout_and_role = {(_READOUT_BY_GROUP[group], TARGET): masks for group in groups}
        if "cross_model_cosine" in groups:
            masks_by_readout_and_role[_HIDDEN, REFERENCE] = [
                ratio_masks[:_REFERENCE_MASK_COUNT] for ratio_masks in masks
            ]
        queries = [
            Query(doc.tokens, masked=mask, read=mask, readout=readout, role=role)
            for (readout, role), masks_by_ratio in masks_by_readout_and_role.items()
            for ratio_masks in masks_by_ratio
            for mask in ratio_masks
        ]
        unmasked_readouts = [
            _READOUT_BY_GROUP[group] for group in ("hidden_cosine", "attention_perturbation") if group in groups
        ]
        queries += [Query(doc.tokens, readout=readout) for readout in unmasked_readouts]
        result_iterator = iter((yield queries))
        results = {
            key: [[next(result_iterator) for _ in ratio_masks] for ratio_masks in masks_by_ratio]
            for key, masks_by_ratio in masks_by_readout_and_role.items()
        }
        unmasked_results = dict(zip(unmasked_readouts, result_iterator, strict=True))
        features: dict[str, float] = {}
        for group in groups:
            values = _compute_feature(
                group,
                results[_READOUT_BY_GROUP[group], TARGET],
                masks=masks,
                unmasked_results=unmasked_results,
                reference_results=results.get((_HIDDEN, REFERENCE)),
            )
            names = [f"{group}/{ratio:.2f}" for ratio in RATIOS] if np.ndim(values) else [group]
            features.update(zip(names, np.atleast_1d(values), strict=True))
        return features


def _compute_feature(
    group: str, results: Any, masks: list[list[Array]], unmasked_results: dict[Readout, Array], reference_results: Any
) -> Any:
    """Return one value per ratio, or a scalar. `results` is indexed by ratio, then by mask."""
    if group == "consistency":
        return [
            _compute_agreement(ratio_masks, predictions)
            for ratio_masks, predictions in zip(masks, results, strict=True)
        ]
    if _READOUT_BY_GROUP[group] in (_LOSS, _ENTROPY):
        means = np.array([[result.mean() for result in ratio_results] for ratio_results in results])
        slope = np.gradient(-means.mean(1), RATIOS)
        return {
            "elbo": -means.mean(1),
            "elbo_variance": means[0].var(ddof=1),
            "elbo_slope": slope,
            "elbo_curvature": np.gradient(slope, RATIOS),
            "entropy": means.mean(1),
        }[group]
    results = np.array(results)
    match group:
        case "hidden_norm":
            return results[:, :, 0].mean(1)
        case "hidden_cosine":
            return _compute_cosine_similarity(results[:, :, 1:], unmasked_results[_HIDDEN][1:]).mean(1)
        case "cross_model_cosine":
            return _compute_cosine_similarity(
                results[:, :_REFERENCE_MASK_COUNT, 1:], np.array(reference_results)[:, :, 1:]
            ).mean()
        case "attention_entropy":
            return results[..., 2:].mean((1, 2, 3))
        case "attention_crosslayer":
            # Skip the first layer, which has no previous layer, unless it is the only layer.
            return results[:, :, min(1, results.shape[2] - 1) :, 0].mean((1, 2))
        case "attention_barycentre":
            return results[..., 1].mean((1, 2))
    return np.abs(results[..., 2:] - unmasked_results[_ATTENTION][:, 2:]).mean((1, 2, 3))


def _compute_agreement(masks: list[Array], predictions: list[Array]) -> float:
    """Return the fraction of pairs of masks sharing a position that give the same top token at that position."""
    positions, tokens = np.concatenate(masks), np.concatenate(predictions)[:, 0]
    position_counts = np.unique(positions, return_counts=True)[1]
    prediction_counts = np.unique(positions.astype(np.int64) << 32 | tokens, return_counts=True)[1]
    pair_count = position_counts @ (position_counts - 1)
    return float(prediction_counts @ (prediction_counts - 1) / pair_count) if pair_count else 1.0


def _compute_cosine_similarity(first: Array, second: Array) -> Array:
    if first.shape[-1] != second.shape[-1]:
        raise AuditError(
            "The feature cross_model_cosine requires equal hidden sizes, but the target has "
            f"{first.shape[-1]} and the reference has {second.shape[-1]}. Select other trajectory:features."
        )
    norm_products = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return (first * second).sum(-1) / np.maximum(norm_products, 1e-12)
