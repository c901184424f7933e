"""Separates the arguments of a report into directories and runs in memory, and names the latter."""

import itertools
import os
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.results.extraction_summary import ExtractionRun, ExtractionSummary
from mimir_dlm_plugin.results.identity import split_model_name
from mimir_dlm_plugin.results.run import Run
from mimir_dlm_plugin.results.summary import Summary
from mimir_dlm_plugin.results.sweep_analysis import SweepSummary

type NamedSummary = tuple[str, Summary | ExtractionSummary]


def separate_sources(sources: Any) -> tuple[list[Path], list[NamedSummary]]:
    """`sources` is a directory, a run, a summary or a sweep; a list of these; or a dict of runs by name."""
    if isinstance(sources, Mapping):
        return [], [(str(name), _summarize(source)) for name, source in sources.items()]
    directories, named_summaries = [], list[NamedSummary]()
    for source in sources if isinstance(sources, list | tuple) else [sources]:
        if isinstance(source, str | os.PathLike):
            directories.append(Path(source).expanduser())
        else:
            named_summaries += _name_summaries(source)
    return directories, named_summaries


def create_unique_name(name: str, used_names: Container[str]) -> str:
    candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in used_names)


def _name_summaries(source: Any) -> Iterator[NamedSummary]:
    if isinstance(source, SweepSummary):
        yield from ((point.name, point.summary) for point in source.points)
        return
    summary = _summarize(source)
    model_path, step = split_model_name(summary.run.target)
    yield model_path.name if step is None else f"{model_path.name}-step-{step}", summary


def _summarize(source: Any) -> Summary | ExtractionSummary:
    summary = source.summary() if isinstance(source, Run | ExtractionRun) else source
    if not isinstance(summary, Summary | ExtractionSummary):
        raise AuditError(
            f"A report cannot include a {type(source).__name__} here. Pass a run directory, a run, a summary, a sweep, "
            "a list of these, or a dict of runs in memory by name."
        )
    if not (summary.run.attacks if isinstance(summary, Summary) else summary.run.spans):
        raise AuditError("A run that was made with dry_run=True has no results to report.")
    return summary
