"""Explains a TPR that is zero only because many texts share the highest score."""

from collections.abc import Iterable, Iterator

import numpy as np

from mimir_dlm_plugin.results.statistics import Metrics


def format_tie_notes(attacks: Iterable[Metrics]) -> Iterator[str]:
    for metrics in attacks:
        members, nonmembers = metrics.member_scores, metrics.nonmember_scores
        if not (len(members) and len(nonmembers)):
            continue
        top_score = max(members.max(), nonmembers.max())
        member_fraction, nonmember_fraction = (np.mean(scores == top_score) for scores in (members, nonmembers))
        affected_fprs = [fpr for fpr in metrics.tpr if fpr < nonmember_fraction and metrics.tpr[fpr].value == 0]
        if affected_fprs and member_fraction:
            yield (
                f"{metrics.key} gives its highest score to {100 * member_fraction:.3g}% of members and "
                f"{100 * nonmember_fraction:.3g}% of non-members. No threshold can split that tie, so its TPR is 0 at "
                f"{max(affected_fprs) * 100:g}% FPR and below, which does not show that the members are safe."
            )
