"""Runs made of synthetic scores."""

import numpy as np
from scipy import stats

from mimir_dlm_plugin.core.records import Coverage
from mimir_dlm_plugin.results.run import Run
from mimir_dlm_plugin.results.schema import NO_LABELS, Result


def create_normal_quantiles(size, shift=0.0):
    return stats.norm.ppf((np.arange(size) + 0.5) / size) + shift


def create_result(members, nonmembers, knowledge=NO_LABELS):
    return Result(
        "update", [*members, *nonmembers], {}, "base", knowledge, forward_passes={"target": 1, "reference": 1}
    )


def create_summary(candidate_count, duplicate_groups=(), side="member", fail_above=None, **attacks):
    size = len(next(iter(attacks.values())).scores)
    texts = {"side": [side] * candidate_count + ["nonmember"] * (size - candidate_count), "row": list(range(size))}
    coverage = Coverage(
        scopes=["response"],
        is_truncation_known=True,
        flags_omitting_trained_tokens=[],
        unaudited_fields=[],
        possibly_trained_columns=[],
        rendering_note=None,
    )
    settings = {"fdr": 0.05, "fail_above": fail_above}
    data = {"random_assignment": "epsilon" in (fail_above or ""), "coverage": coverage}
    run = Run(settings, {"fingerprint": "tuned"}, data, texts, [], [], list(duplicate_groups), attacks=attacks)
    run.references["base"] = {"fingerprint": "base"}
    return run.summary()
