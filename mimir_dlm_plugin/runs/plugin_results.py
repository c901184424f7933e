"""Finds the stored results that an earlier version of a plugin's code computed."""

import logging
from collections.abc import Sequence

from mimir_dlm_plugin.results.schema import Result, RunRecord
from mimir_dlm_plugin.runs.scoring import Scorer

log = logging.getLogger("mimir_dlm")


def has_other_code(result: Result, scorer: Scorer) -> bool:
    """Return whether `result` must be recomputed. Code that has no hash counts as changed."""
    is_identified = scorer.plugin is None or scorer.plugin["code_sha256"] is not None
    return result.origin == "mimir-dlm" and not (is_identified and result.plugin == scorer.plugin)


def log_changed_code(run: RunRecord, scorers: Sequence[Scorer]) -> None:
    """Name the results that `scorers` replace, and warn about those of the same attacks with other options."""
    scorer_by_name = {scorer.job.attack.name: scorer for scorer in scorers if scorer.plugin}
    keys = [
        key
        for key, result in run.attacks.items()
        if result.name in scorer_by_name and not result.window and has_other_code(result, scorer_by_name[result.name])
    ]
    scored_keys = {scorer.job.key for scorer in scorers}
    if replaced_keys := [key for key in keys if key in scored_keys]:
        log.info("Recomputing %s: the plugin's code has changed, or has no source file.", ", ".join(replaced_keys))
    if kept_keys := [key for key in keys if key not in scored_keys]:
        log.warning(
            "The stored results %s may be from an earlier version of the plugin's code. Pass those options to --attack "
            "to recompute them.",
            ", ".join(kept_keys),
        )


def find_outdated_windows(run: RunRecord, scorers: Sequence[Scorer]) -> dict[str, Result]:
    """Return the stored results on truncated texts of the plugins that `scorers` have recomputed."""
    keys = {scorer.job.key for scorer in scorers if scorer.plugin}
    return {key: result for key, result in run.attacks.items() if result.window and key.rpartition("@")[0] in keys}
