"""Names the checkpoint with the lowest held-out loss among those that are shown to be within the gates.

A gate compares an estimate with its limit, and the best of several estimates is optimistic. So a checkpoint is eligible
only if an upper confidence bound is within the limit too, at `SIGNIFICANCE_LEVEL` divided by the number of checkpoints.
With a probability of 95%, no checkpoint whose true value exceeds a limit is then eligible, however the choice among
them is made. A checkpoint must pass for every attack, source and seed, so those need no further correction (the
intersection-union principle).
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from mimir_dlm_plugin.core.query import TARGET
from mimir_dlm_plugin.metrics import roc
from mimir_dlm_plugin.results.analysis import SIGNIFICANCE_LEVEL
from mimir_dlm_plugin.results.summary import Summary
from mimir_dlm_plugin.results.verdict import MAX_AUC_UPPER_BOUND, NO_LEAK_FOUND
from mimir_dlm_plugin.settings.gates import Gate, parse_gates

_DEFAULT_GATE = Gate("auc", MAX_AUC_UPPER_BOUND)


@dataclass(frozen=True)
class Candidate:
    """One checkpoint, with its runs on all sources and seeds."""

    model: str
    step: int | None
    location: str | None
    run_names: list[str] = field(repr=False)
    held_out_loss: float | None
    """The mean over its runs. None if any of them has none."""
    rejection: str | None
    """Why it cannot be selected, or None if it is eligible."""

    @property
    def name(self) -> str:
        return self.model if self.step is None else f"{self.model} at step {self.step}"


@dataclass(frozen=True)
class Selection:
    candidates: list[Candidate]
    selected: Candidate | None
    headline: str
    details: list[str]

    def __repr__(self) -> str:
        return (
            f"<Selection among {len(self.candidates)} checkpoints: {self.selected.name if self.selected else 'none'}>"
        )


def select_checkpoint(summaries: Mapping[str, Summary]) -> Selection:
    runs_by_checkpoint: dict[tuple[str, int | None, str | None], dict[str, Summary]] = defaultdict(dict)
    for name, summary in summaries.items():
        identity = summary.run.get_identity()
        runs_by_checkpoint[identity.model, identity.step, summary.run.target["fingerprint"]][name] = summary
    gates = list(dict.fromkeys(gate for summary in summaries.values() for gate in _get_gates(summary)))
    level = SIGNIFICANCE_LEVEL / max(len(runs_by_checkpoint), 1)
    conditions = [_get_conditions(runs) for runs in runs_by_checkpoint.values()]
    candidates, best_by_tokens = [], dict[frozenset[object], Candidate]()
    for ((model, step, _), runs), checkpoint_conditions in zip(runs_by_checkpoint.items(), conditions, strict=True):
        rejections = (
            f"{reason} ({name})" for name, run in runs.items() for reason in _find_rejections(run, gates, level)
        )
        rejection = next(rejections, None)
        if rejection is None and any(checkpoint_conditions < other for other in conditions):
            rejection = "It lacks a source or a seed that another checkpoint was audited on."
        losses = [summary.held_out_loss[TARGET].value for summary in runs.values() if TARGET in summary.held_out_loss]
        location = next(iter(runs.values())).run.target.get("location")
        loss = fmean(losses) if len(losses) == len(runs) else None
        candidates.append(candidate := Candidate(model, step, location, list(runs), loss, rejection))
        if rejection is None:
            tokens = frozenset(map(get_loss_definition, runs.values()))
            best_by_tokens[tokens] = min(best_by_tokens.get(tokens, candidate), candidate, key=_get_loss)
    best = list(best_by_tokens.values())
    details = list(_format_details(candidates, gates, level))
    return Selection(candidates, best[0] if len(best) == 1 else None, _format_headline(best, gates), details)


def get_loss_definition(summary: Summary) -> tuple[object, ...]:
    """Two runs' held-out losses are comparable only if they have the same tokens, masks and objective."""
    run = summary.run
    return (
        run.data.get("tokens"),
        run.get_identity().seed,
        run.target.get("mask_token_id"),
        run.target.get("block_size"),
    )


def _get_gates(summary: Summary) -> list[Gate]:
    return parse_gates(summary.run.settings.get("fail_above"))


def _get_loss(candidate: Candidate) -> float:
    return float("inf") if candidate.held_out_loss is None else candidate.held_out_loss


def _get_conditions(runs: Mapping[str, Summary]) -> set[tuple[str, int]]:
    return {(identity.source, identity.seed) for identity in (summary.run.get_identity() for summary in runs.values())}


def _has_upper_bound(gate: Gate) -> bool:
    return gate.fpr is not None or gate.metric.startswith("auc")


def _find_rejections(summary: Summary, gates: Sequence[Gate], level: float) -> Iterator[str]:
    if set(_get_gates(summary)) != set(gates):
        yield "It was not audited with all the gates of the other runs."
    yield from (gate.reason for gate in summary.gates if gate.reason)
    if not gates and summary.verdict.kind != NO_LEAK_FOUND:
        yield f"The verdict is {summary.verdict.kind!r}."
    for gate in filter(_has_upper_bound, gates or [_DEFAULT_GATE]):
        # auc_low limits only the evidence of a leak, so the limit of "No leak found" applies if it is higher.
        limit = max(gate.limit, MAX_AUC_UPPER_BOUND) if gate.metric == "auc_low" else gate.limit
        for attack in summary.target_dependent_attacks:
            scores = attack.member_scores, attack.nonmember_scores
            if not all(map(len, scores)):
                continue
            if gate.fpr is None:
                metric, bound = "auc", roc.estimate_auc(*scores, tail_probability=level).high
            else:
                metric, bound = gate.metric, roc.compute_tpr_upper_bound(*scores, gate.fpr, level)
            if bound > limit:
                yield f"The {metric} of {attack.key} may be as high as {bound:.3f}, above {limit:g}. Audit more texts."
    if TARGET not in summary.held_out_loss:
        yield "It has no held-out loss."


def _format_headline(best: Sequence[Candidate], gates: Sequence[Gate]) -> str:
    criterion = "pass the gates" if gates else "show no leak"
    if not best:
        return f"No checkpoint is selected: none is shown to {criterion if gates else 'be free of a leak'}."
    if len(best) > 1:
        names = ", ".join(candidate.name for candidate in best)
        return (
            f"No checkpoint is selected: those that {criterion} were scored on different tokens or objectives, so "
            f"their held-out losses are not comparable. The best of each group: {names}."
        )
    return (
        f"Selected: {best[0].name}. It has the lowest held-out loss ({best[0].held_out_loss:.4f}) of the checkpoints "
        f"that {criterion}."
    )


def _format_details(candidates: Sequence[Candidate], gates: Sequence[Gate], level: float) -> Iterator[str]:
    if not gates:
        yield (
            f'No gate was given, so a checkpoint must have the verdict "No leak found", with every AUC below '
            f"{MAX_AUC_UPPER_BOUND:g}. --fail_above sets the leakage that you accept."
        )
    if any(map(_has_upper_bound, gates or [_DEFAULT_GATE])):
        yield (
            f"Each limit must hold for the {100 * (1 - level):.4g}% upper bound, on every source and seed. So the "
            f"chance of selecting a checkpoint that exceeds a limit, among these {len(candidates)}, is at most "
            f"{SIGNIFICANCE_LEVEL:.0%}. That covers the attacks that ran; a stronger one may still succeed."
        )
    for gate in gates:
        if not _has_upper_bound(gate):
            yield f"{gate.metric} is a lower bound on the leakage, so no error rate covers that gate."
    lowest = min(candidates, key=_get_loss, default=None)
    if lowest is not None and lowest.held_out_loss is not None and lowest.rejection:
        yield f"The lowest held-out loss is that of {lowest.name}, which is not eligible. {lowest.rejection}"
