"""Audits targets x data sets x seeds in one process, each in a run directory of its own."""

import contextlib
import logging
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.texts import Texts
from mimir_dlm_plugin.engine.cost_estimation import estimate_cost
from mimir_dlm_plugin.engine.sharding import CACHE_DIRECTORY
from mimir_dlm_plugin.report.tables import format_plain_table
from mimir_dlm_plugin.results.identity import RunIdentity
from mimir_dlm_plugin.results.run import Run
from mimir_dlm_plugin.results.sweep_analysis import SweepSummary, analyze_sweep
from mimir_dlm_plugin.runs.session import AuditSession, SharedModels
from mimir_dlm_plugin.runs.specs import Spec
from mimir_dlm_plugin.runs.sweep_output import check_sweep_directory, write_sweep_directory
from mimir_dlm_plugin.runs.sweep_targets import SweepTarget, shorten_paths
from mimir_dlm_plugin.settings import AuditSettings
from mimir_dlm_plugin.utils.distributed import is_main_process

log = logging.getLogger("mimir_dlm")
_MAX_NAME_BYTES = 255


@dataclass(frozen=True)
class SweepInput:
    """One data set, with what is audited on it."""

    source_path: PurePath
    """Its trailing components name the data set."""
    texts: Texts
    targets: Sequence[SweepTarget]
    references: Sequence[Any]
    specs: Sequence[Spec]
    settings: AuditSettings
    seeds: Sequence[int]
    config: dict[str, Any] | None = None


class _PlannedRun(NamedTuple):
    session: AuditSession
    target: SweepTarget
    identity: RunIdentity

    @property
    def name(self) -> str:
        return format_directory_name(self.identity)


def format_directory_name(identity: RunIdentity) -> str:
    step = "final" if identity.step is None else identity.step
    name = f"{identity.model}_step-{step}_{identity.source}_seed-{identity.seed}"
    return re.sub(r"[^\w.+-]+", "_", name).lstrip("._")


def audit_inputs(inputs: Sequence[SweepInput], output_directory: Path | None, command: str = "") -> SweepSummary:
    """With --dry_run, print the cost of each run and return a summary of no runs."""
    if output_directory is not None:
        check_sweep_directory(output_directory)
    with contextlib.ExitStack() as stack:
        shared_models = SharedModels(inputs[0].settings)
        sessions = [
            stack.enter_context(
                contextlib.closing(_create_session(sweep_input, output_directory, command, shared_models))
            )
            for sweep_input in inputs
        ]
        planned_runs, is_dry_run = _plan_runs(inputs, sessions), inputs[0].settings.dry_run
        directories = {run.name: output_directory / run.name if output_directory else None for run in planned_runs}
        cost_rows = [["Run", "Forward passes"]]
        for planned in planned_runs:
            prepared = planned.session.create_audit(planned.target.source, planned.identity).validate(
                directories[planned.name]
            )
            if is_dry_run:
                pass_count = estimate_cost([scorer.job for scorer in prepared.scorers]).pass_count
                cost_rows.append([planned.name, f"{pass_count:,}"])
        if is_dry_run:
            if is_main_process():
                print(f"{format_plain_table(cost_rows)}\nEach count includes the reference's passes, which run once.")
            return analyze_sweep({})
        runs, siblings = dict[str, Run](), dict[tuple[AuditSession, PurePath], Run]()
        for number, (session, target, identity) in enumerate(planned_runs, 1):
            name, series_key = format_directory_name(identity), (session, target.model_path)
            log.info("Run %d of %d: %s", number, len(planned_runs), name)
            runs[name] = session.audit(
                target.source, directories[name], identity=identity, sibling=siblings.get(series_key)
            )
            siblings.setdefault(series_key, runs[name])
    if output_directory is None or not is_main_process():
        return analyze_sweep(runs)
    return write_sweep_directory(output_directory, [output_directory / name for name in runs])


def _create_session(
    sweep_input: SweepInput, output_directory: Path | None, command: str, shared_models: SharedModels
) -> AuditSession:
    settings = sweep_input.settings
    if settings.query_cache is None and output_directory is not None:
        settings = replace(settings, query_cache=str(output_directory / CACHE_DIRECTORY))
    return AuditSession(
        sweep_input.texts,
        sweep_input.references,
        sweep_input.specs,
        settings,
        command,
        sweep_input.config,
        shared_models,
    )


def _plan_runs(inputs: Sequence[SweepInput], sessions: Sequence[AuditSession]) -> list[_PlannedRun]:
    """Each target's runs are consecutive, so that it loads once.

    The last checkpoint of a model is first, since its losses show best how training rendered the texts.
    """
    model_names = shorten_paths(
        list(dict.fromkeys(target.model_path for sweep_input in inputs for target in sweep_input.targets))
    )
    source_names = shorten_paths([sweep_input.source_path for sweep_input in inputs])
    planned_runs = [
        _PlannedRun(
            session,
            target,
            RunIdentity(model_names[target.model_path], target.step, source_names[sweep_input.source_path], seed),
        )
        for sweep_input, session in zip(inputs, sessions, strict=True)
        for target in sweep_input.targets
        for seed in sweep_input.seeds
    ]
    name_counts = Counter(planned.name.casefold() for planned in planned_runs)
    for name in (planned.name for planned in planned_runs):
        if name_counts[name.casefold()] > 1:
            raise AuditError(
                f"Two runs would have the directory {name}. Give each data set its own name with --source."
            )
        if len(name.encode(errors="surrogateescape")) > _MAX_NAME_BYTES:
            raise AuditError(
                f"The directory name {name} is longer than {_MAX_NAME_BYTES} bytes. Pass a shorter --source."
            )
    model_paths = list(model_names)
    return sorted(
        planned_runs,
        key=lambda run: (
            model_paths.index(run.target.model_path),
            -math.inf if run.target.step is None else -run.target.step,
        ),
    )
