"""The conditions under which a run could miss a leak. Each prevents "No leak found" and fails every gate."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mimir_dlm_plugin.core.records import Coverage, ModelDescription
from mimir_dlm_plugin.results import schema
from mimir_dlm_plugin.results.analysis import Analysis
from mimir_dlm_plugin.results.schema import SHADOW_LABELS, TARGET_LABELS, RunRecord
from mimir_dlm_plugin.results.statistics import Metrics

_INVERSION_SIGNIFICANCE_LEVEL = 0.01
_MAX_OVERLAP_FRACTION = 0.1
# Scores that span less than this differ only by rounding.
_SCORE_RANGE_TOLERANCE = 1e-4
# A root-mean-square difference of the two models' mean losses, in nats per token, that rounding alone can cause.
_MIN_LOSS_DIFFERENCE = 1e-3
# Below this difference, a reference that no record identifies as the base may be an earlier checkpoint of the target.
_MIN_UNVERIFIED_LOSS_DIFFERENCE = 0.02
_REFERENCE_PROBLEMS = {
    schema.TOO_CLOSE: "has almost the target's losses, as an earlier checkpoint of the same training has",
    schema.IDENTICAL: "has the target's own weights, apart from rounding at most",
    schema.UNRELATED: "has weights that are unrelated to the target's",
    schema.NOT_BASE: "is not the model that the target was tuned from",
}


def get_reference_problems(analysis: Analysis) -> dict[str, str]:
    """Return a sentence for each reference that does not represent the target before fine-tuning, by label."""
    run = analysis.run
    return {
        label: problem
        for label, reference in run.references.items()
        if (
            problem := describe_reference_problem(
                label, reference, run.target, _compute_loss_difference(analysis, label)
            )
        )
    }


def describe_reference_problem(
    label: str, reference: ModelDescription, target: ModelDescription, loss_difference: float
) -> str | None:
    relation = reference.get("relation")
    if reference["fingerprint"] == target["fingerprint"] or loss_difference < _MIN_LOSS_DIFFERENCE:
        relation = schema.IDENTICAL
    elif relation == schema.RELATED and loss_difference < _MIN_UNVERIFIED_LOSS_DIFFERENCE:
        relation = schema.TOO_CLOSE
    if relation not in _REFERENCE_PROBLEMS:
        return None
    return (
        f"the reference {label} {_REFERENCE_PROBLEMS[relation]}. Pass the model as it was before fine-tuning as "
        "--ref_model."
    )


def _compute_loss_difference(analysis: Analysis, label: str) -> float:
    """Return the root-mean-square difference of the two models' losses; without `ref`, 0 or infinity."""
    results = [metrics.result for metrics in analysis.tested_attacks if metrics.result.reference == label]
    differences = [result.values for result in results if result.name == "ref" and not result.options.get("ratio")]
    if differences:
        return max(math.sqrt(np.nanmean(values**2)) for values in differences)
    score_ranges = [np.nanmax(result.values) - np.nanmin(result.values) for result in results]
    return 0 if score_ranges and max(score_ranges) < _SCORE_RANGE_TOLERANCE else math.inf


def find_configuration_errors(analysis: Analysis) -> Iterator[str]:
    """Yield a message for each indication that the models or the sets were specified incorrectly."""
    run, duplicates = analysis.run, analysis.duplicates
    if not analysis.tested_attacks:
        yield "no attack queried the target model."
    problems = get_reference_problems(analysis)
    if len(problems) == len(run.references):
        yield from (problem for problem in problems.values() if _REFERENCE_PROBLEMS[schema.IDENTICAL] in problem)
    is_distinct_candidate = duplicates.is_first_copy & run.candidate_mask
    overlap_count = int(np.sum(is_distinct_candidate & duplicates.is_in_both_sets))
    if overlap_count > _MAX_OVERLAP_FRACTION * is_distinct_candidate.sum():
        yield (
            f"the sets overlap: {overlap_count} of {is_distinct_candidate.sum()} distinct records are in both sets, "
            "as copies or near-duplicates. Remove them from the non-members."
        )
    # A classifier learns either direction from the target's labels, so it cannot detect swapped sets.
    fixed_score_attacks = [metrics for metrics in analysis.tested_attacks if metrics.result.knowledge != TARGET_LABELS]
    if fixed_score_attacks:
        most_inverted = min(fixed_score_attacks, key=lambda metrics: (metrics.p_inverted, metrics.auc.value))
        if most_inverted.p_inverted < min(
            _INVERSION_SIGNIFICANCE_LEVEL / len(fixed_score_attacks),
            *(metrics.p_leak for metrics in fixed_score_attacks),
        ):
            yield (
                f"{most_inverted.key} ranks non-members higher (AUC {most_inverted.auc.value:.3f}). Either the "
                "sets or the models are swapped, or the model was over-unlearned on the members, which reveals them "
                f"as well as an AUC of {1 - most_inverted.auc.value:.3f} does."
            )


def find_coverage_gaps(analysis: Analysis) -> Iterator[str]:
    """Yield a message for each gap in the run's coverage that a larger sample would not fix."""
    run, problems = analysis.run, get_reference_problems(analysis)
    reference_attacks = [metrics for metrics in analysis.tested_attacks if metrics.result.reference]
    valid_reference_attacks = [metrics for metrics in reference_attacks if metrics.result.reference not in problems]
    fixed_score_attacks = [
        metrics for metrics in valid_reference_attacks if metrics.result.knowledge not in (TARGET_LABELS, SHADOW_LABELS)
    ]
    if not reference_attacks and any("reference_set" in metrics.result.setup for metrics in analysis.tested_attacks):
        # A tuned reference that was trained on the members cancels the leak, and no check can exclude that.
        yield "a set of tuned references can hide a leak. Add the base as --ref_model, and --attack rarity."
    elif not reference_attacks:
        yield "attacks with no reference model miss most leaks. Add --ref_model and --attack rarity."
    elif not valid_reference_attacks:
        yield problems[str(reference_attacks[0].result.reference)]
    elif not fixed_score_attacks:
        yield "a classifier also fails when its training texts or shadow models do not suit. Add --attack rarity."
    elif "coverage" not in run.data or any(metrics.result.is_outdated for metrics in fixed_score_attacks):
        yield "these results were stored by an earlier release or by MIMIR, with fewer checks. Repeat the audit."
    else:
        yield from _find_untested_tokens(run.data["coverage"], fixed_score_attacks)
        yield from _find_unread_update(run, fixed_score_attacks)
    yield from find_unverified_overrides(run.settings)


def find_unverified_overrides(settings: Mapping[str, Any]) -> Iterator[str]:
    overrides = [f"--{name}" for name in ("mask_token_id", "shift_logits") if settings.get(name) is not None]
    if settings.get("no_model_check") and overrides:
        yield f"--no_model_check leaves {' and '.join(overrides)} unverified, and a wrong value hides a leak."


def _find_untested_tokens(coverage: Coverage, attacks: list[Metrics]) -> Iterator[str]:
    for scope in coverage["scopes"]:
        results = [metrics.result for metrics in attacks if metrics.result.scope == scope]
        if not results:
            yield f"no attack with a reference scored the scope {scope!r} on both sides. Add --attack rarity."
        elif not coverage["is_truncation_known"] and all(result.window_scores is None for result in results):
            yield (
                "training may have truncated the texts, and no attack searched their leading tokens. "
                "Add --attack rarity, or pass training's --max_length."
            )
    yield from find_omitted_text(coverage)


def _find_unread_update(run: RunRecord, attacks: list[Metrics]) -> Iterator[str]:
    """`update` must cover each scope that was scored with a reference which has the target's architecture."""
    results = [
        metrics.result
        for metrics in attacks
        if run.references[str(metrics.result.reference)].get("has_target_architecture", True)
    ]
    if {result.scope for result in results} - {result.scope for result in results if result.name == "update"}:
        yield "attacks on logits miss most of a LoRA's leak, and none read the weight update. Add --attack update."
    updates = [result for result in results if result.name == "update"]
    if updates and not any(np.nan_to_num(result.values).any() for result in updates):
        yield (
            "update scored every text 0, since training changed none of the linear layers that it reads (it omits "
            "experts, embeddings and norms). Attacks on logits alone can miss a leak."
        )


def find_omitted_text(coverage: Coverage) -> Iterator[str]:
    for flag in coverage["flags_omitting_trained_tokens"]:
        yield f"{flag} omits tokens that training saw, according to finetune.json. Remove that flag."
    if columns := coverage["possibly_trained_columns"]:
        yield (
            f"training may have used columns that were not audited ({', '.join(columns)}). Name the columns that it "
            "used with --text_column and --prompt_column."
        )
