"""Reads the data sets and seeds that a sweep's flags or keywords name."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.texts import MEMBER, NONMEMBER
from mimir_dlm_plugin.data.sources import LABELLED, Source, read_texts
from mimir_dlm_plugin.results.identity import get_source_path
from mimir_dlm_plugin.runs.specs import parse_specs
from mimir_dlm_plugin.settings import AuditSettings, ColumnSettings, split_options
lazy from mimir_dlm_plugin.runs.sweep import SweepInput
lazy from mimir_dlm_plugin.runs.sweep_targets import expand_targets

_FILENAME = re.compile(r"\S+\.(jsonl?|[ct]sv|txt|parquet|xlsx|gz)")


def list_sources(value: Any, name_count: int) -> list[Source]:
    """A list holds data sets if it has only paths, or if several are named. Otherwise it holds one data set's rows."""
    if value is None:
        return []
    is_list = isinstance(value, list | tuple) and bool(value)
    if is_list and (name_count > 1 or all(map(_is_path, value))):
        return list(value)
    return [value]


def _is_path(item: Any) -> bool:
    """A misspelled file name counts, so that it is reported as missing and not audited as a text."""
    if isinstance(item, str):
        return Path(item).exists() or _FILENAME.fullmatch(item) is not None
    return isinstance(item, PurePath)


def parse_seeds(seeds: Sequence[Any]) -> list[int]:
    return list(dict.fromkeys(AuditSettings(random_seed=seed).random_seed for seed in seeds))


def name_sources(default_paths: Sequence[PurePath], names: Sequence[str]) -> Sequence[PurePath]:
    if names and len(names) != len(default_paths):
        raise AuditError(f"--source has {len(names)} names for {len(default_paths)} data sets. Pass one for each.")
    if not all(isinstance(name, str) and PurePath(name.strip()).name for name in names):
        raise AuditError(f"Each --source must be a name that is not empty, but they are {list(names)!r}.")
    return list(map(PurePath, names)) or default_paths


def create_inputs(
    targets: Sequence[Any] | Mapping[str, Any],
    sources_by_side: Mapping[str, Sequence[Source]],
    *,
    source_names: Sequence[str],
    references: Sequence[Any],
    attacks: Sequence[Any],
    seeds: Sequence[Any],
    options: Mapping[str, Any],
) -> list[SweepInput]:
    """The nth members and the nth non-members are one data set. So is each `LABELLED` source; those come last."""
    members, nonmembers, labelled = (sources_by_side.get(side, ()) for side in (MEMBER, NONMEMBER, LABELLED))
    if not targets or not (members or labelled):
        raise AuditError(
            "`sweep` needs --config; or --target_model with either --members and --nonmembers, or --texts."
        )
    if len(members) != len(nonmembers):
        raise AuditError(
            f"`sweep` pairs --members with --nonmembers in order, but it has {len(members)} and {len(nonmembers)} of "
            "them. Pass one --nonmembers for each --members."
        )
    columns, settings = split_options(options, ColumnSettings, AuditSettings)
    specs, parsed_seeds = parse_specs(attacks), parse_seeds(seeds) or [settings.random_seed]
    sources = [{MEMBER: member, NONMEMBER: nonmember} for member, nonmember in zip(members, nonmembers, strict=True)]
    data_sets = [read_texts(data_set, columns) for data_set in (*sources, *({LABELLED: source} for source in labelled))]
    paths = name_sources([get_source_path(texts.source) for texts in data_sets], source_names)
    expanded_targets = expand_targets(targets, settings)
    return [
        SweepInput(path, texts, expanded_targets, references, specs, settings, parsed_seeds)
        for path, texts in zip(paths, data_sets, strict=True)
    ]
