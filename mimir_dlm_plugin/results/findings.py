"""Formats the detail lines of a verdict."""

from collections.abc import Iterator, Sequence

import numpy as np

from mimir_dlm_plugin.metrics import conformal
from mimir_dlm_plugin.metrics.epsilon import DELTA
from mimir_dlm_plugin.metrics.roc import Estimate
from mimir_dlm_plugin.results.analysis import Analysis
from mimir_dlm_plugin.results.canaries import format_canary_findings, get_single_copy_level
from mimir_dlm_plugin.results.schema import TARGET_LABELS, RunRecord
from mimir_dlm_plugin.results.statistics import Metrics

_MAX_LISTED_ROWS = 20


def format_estimate(estimate: Estimate, format_spec: str = ".3f") -> str:
    return f"{estimate.value:{format_spec}} [{estimate.low:{format_spec}}, {estimate.high:{format_spec}}]"


def format_attack_name(attack: Metrics) -> str:
    return attack.key + (", trained on the target's own labels," if attack.result.knowledge == TARGET_LABELS else "")


def format_row_numbers(rows: Sequence[int]) -> str:
    remainder = f" and {len(rows) - _MAX_LISTED_ROWS} more" if len(rows) > _MAX_LISTED_ROWS else ""
    return f"{'row' if len(rows) == 1 else 'rows'} {', '.join(map(str, rows[:_MAX_LISTED_ROWS]))}{remainder}"


def _format_rows(run: RunRecord, indices: Sequence[int]) -> str:
    return ("member " if run.labelled else "") + format_row_numbers([run.texts["row"][index] for index in indices])


def format_outliers(analysis: Analysis) -> str:
    count = len(analysis.outliers)
    return (
        f"{count} {'record scores' if count == 1 else 'records score'} far above the non-members, as memorised "
        f"records do: {_format_rows(analysis.run, analysis.outliers)}."
    )


def format_findings(analysis: Analysis) -> Iterator[str]:
    run, primary_attack, decision = analysis.run, analysis.primary_attack, analysis.decision
    if decision is not None:
        fdr, candidate_count = run.settings["fdr"], decision.candidate_count
        yield (
            f"{decision.flagged_count} of {candidate_count} distinct texts are flagged at a false-discovery rate "
            f"of {fdr:g}."
        )
        yield f"The whole set against the non-members: p = {decision.p_set:.2g}."
        fraction = format_estimate(decision.share, ".0%")
        yield f"About {fraction} of them were trained on, or more if the attacks miss some."
        if (min_p_value := 1 / (decision.nonmembers + 1)) > fdr / candidate_count:
            yield (
                f"With {decision.nonmembers} non-members no p-value is below {min_p_value:.2g}, so a lone member "
                f"cannot be flagged; that takes {round(candidate_count / fdr) - 1:,} non-members."
            )
    elif (
        analysis.target_dependent_attacks
        and (fpr := min(filter(primary_attack.supports_fpr, primary_attack.tpr), default=None)) is not None
    ):
        tpr = format_estimate(primary_attack.tpr[fpr], ".0%")
        yield f"At {fpr * 100:g}% false positives, {format_attack_name(primary_attack)} finds {tpr} of members."
    if analysis.epsilon is not None:
        yield f"Epsilon is at least {analysis.epsilon:.2f} (95% confidence, delta {DELTA:g}); it may be far higher."
    yield from format_canary_findings(analysis.canaries)
    yield from _format_privacy_claim(analysis)
    if losses := [f"{key} {format_estimate(loss)}" for key, loss in analysis.held_out_loss.items()]:
        yield f"Held-out loss, in nats per token of the non-members: {'; '.join(losses)}."
    yield from _format_duplicates(analysis)


def _get_comparable_bound(analysis: Analysis, claimed_delta: float) -> float | None:
    """Return the highest lower bound on one record's epsilon, if any holds at `claimed_delta`."""
    single_copy = get_single_copy_level(analysis.canaries)
    bounds = [bound for bound in (analysis.epsilon, single_copy.epsilon if single_copy else None) if bound is not None]
    return max(bounds, default=None) if claimed_delta <= DELTA else None


def contradicts_privacy_claim(analysis: Analysis) -> bool:
    claim = analysis.run.target.get("privacy")
    return bool(claim and (_get_comparable_bound(analysis, claim["delta"]) or 0) > claim["epsilon"])


def _format_privacy_claim(analysis: Analysis) -> Iterator[str]:
    if not (claim := analysis.run.target.get("privacy")):
        return
    line = f"finetune.json claims DP-SGD at epsilon {claim['epsilon']:g} and delta {claim['delta']:.2g}"
    if (bound := _get_comparable_bound(analysis, claim["delta"])) is None:
        yield f"{line}. Testing that needs a random assignment or canaries, and a delta of at most {DELTA:g}."
    elif contradicts_privacy_claim(analysis):
        yield f"{line}, and the lower bound of {bound:.2f} contradicts it. Do not rely on that guarantee."
    else:
        yield f"{line}. The lower bound is consistent with that, but cannot confirm it."


def _format_duplicates(analysis: Analysis) -> Iterator[str]:
    run, duplicates, candidate_mask = analysis.run, analysis.duplicates, analysis.run.candidate_mask
    is_repeated = duplicates.is_first_copy & (duplicates.copy_counts > 1)
    for set_mask, set_name in (
        (candidate_mask, "members" if run.labelled else "texts in question"),
        (~candidate_mask, "non-members"),
    ):
        indices = np.flatnonzero(is_repeated & set_mask)
        if not len(indices):
            continue
        copy_counts = duplicates.copy_counts[indices]
        line = (
            f"Repeated records among the {set_name}: {len(indices)}, in {copy_counts.sum()} rows (row "
            f"{run.texts['row'][indices[copy_counts.argmax()]]} has {copy_counts.max()} copies). Each is counted once."
        )
        if set_mask is candidate_mask and analysis.tested_attacks:
            scores = analysis.combined_scores
            p_values = conformal.compute_p_values(scores[indices], analysis.split_included_scores(scores)[1])
            exposed_count = np.sum(p_values[~np.isnan(scores[indices])] <= 0.05)
            line += f" {exposed_count} of them score above 95% of the non-members."
        yield line
    overlapping_groups = [group for group in run.alike if duplicates.is_in_both_sets[group[0]]]
    if overlapping_groups:
        first_location, last_location = (
            f"{run.texts['side'][index]} row {run.texts['row'][index]}"
            for index in (overlapping_groups[0][0], overlapping_groups[0][-1])
        )
        yield (
            f"Records in both sets: {len(overlapping_groups)} (the first: {first_location}, {last_location}). "
            "The metrics omit them."
        )


def format_warnings(analysis: Analysis) -> Iterator[str]:
    run = analysis.run
    if unaudited_fields := run.data.get("coverage", {}).get("unaudited_fields"):
        yield f"Fields that hold text and were not audited: {', '.join(unaudited_fields)}."
    if rendering_note := run.data.get("coverage", {}).get("rendering_note"):
        yield rendering_note
    if not analysis.controls:
        yield "No controls ran, so nothing checks that the two sets are alike."
    if run.left_out:
        yield f"Texts left out: {len(run.left_out)} (run.json says why)."
    if run.cut:
        yield f"Texts cut at {run.max_length} tokens: {len(run.cut)}."
    yield from run.notes
