"""The data sets of a sweep over MIMIR configs."""

import argparse
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.options import get_option_fields
from mimir_dlm_plugin.harness import sama_config
from mimir_dlm_plugin.harness.config_runner import extract_mimir_flags
from mimir_dlm_plugin.harness.experiment import Experiment
from mimir_dlm_plugin.mimir_io import datasets
from mimir_dlm_plugin.mimir_io.config import Config, read_config, read_mapping, validate_supported_fields
from mimir_dlm_plugin.results.identity import get_config_source
from mimir_dlm_plugin.runs import mimir_options
from mimir_dlm_plugin.runs.specs import import_spec
from mimir_dlm_plugin.runs.sweep import SweepInput
from mimir_dlm_plugin.runs.sweep_inputs import name_sources, parse_seeds
from mimir_dlm_plugin.runs.sweep_targets import expand_targets
from mimir_dlm_plugin.settings import AuditSettings, ColumnSettings, split_options


def create_config_inputs(
    paths: Sequence[Path],
    mimir_flags: Sequence[str],
    targets: Sequence[Any] | Mapping[str, Any],
    *,
    source_names: Sequence[str],
    references: Sequence[Any],
    attacks: Sequence[Any],
    seeds: Sequence[Any],
    options: Mapping[str, Any],
) -> list[SweepInput]:
    """Each config, with each --specific_source, is a data set. `targets` and `seeds` replace the config's."""
    if column_flags := sorted(get_option_fields(ColumnSettings).keys() & options.keys()):
        raise AuditError(
            f"--{column_flags[0]} cannot be combined with --config, because the config specifies the data."
        )
    if not all(isinstance(reference, str | Path) for reference in references):
        raise AuditError("With `config`, each ref_model must be a name or a directory, since config.json records it.")
    references = list(map(str, references))
    options, parsed_seeds = dict(options), parse_seeds(seeds)
    source_flags, flags = _split_source_flags(mimir_flags)
    flags += extract_mimir_flags(options)
    split_options(options, AuditSettings)
    configs = [_read_config(path, [*flags, *source_flag]) for path in paths for source_flag in source_flags]
    inputs = []
    for config in configs:
        experiment = Experiment(config, references, options, None, "")
        attack_names = mimir_options.get_attack_names(config, list(map(import_spec, attacks)))
        specs, settings = mimir_options.get_config_specs(config, attack_names), experiment.settings
        inputs.append(
            SweepInput(
                PurePath(get_config_source(config)),
                datasets.load_texts(config, mimir_options.uses_cached_neighbours(config, attack_names)),
                expand_targets(targets or [config["base_model"]], settings),
                experiment.select_references(specs),
                specs,
                settings,
                parsed_seeds or [settings.random_seed],
                experiment.config,
            )
        )
    source_paths = name_sources([sweep_input.source_path for sweep_input in inputs], source_names)
    return [replace(sweep_input, source_path=path) for sweep_input, path in zip(inputs, source_paths, strict=True)]


def _split_source_flags(mimir_flags: Sequence[str]) -> tuple[list[list[str]], list[str]]:
    """Return the flags that select each source, and the flags that apply to all of them."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--specific_source", action="extend", nargs="+", default=[])
    try:
        namespace, flags = parser.parse_known_args(mimir_flags)
    except argparse.ArgumentError:
        raise AuditError("--specific_source needs a value.") from None
    for name, count in Counter(flag.partition("=")[0] for flag in flags if flag.startswith("--")).items():
        if count > 1:
            raise AuditError(f"{name} was given {count} times, but of MIMIR's fields only --specific_source repeats.")
    return [[f"--specific_source={source}"] for source in dict.fromkeys(namespace.specific_source)] or [[]], flags


def _read_config(path: Path, flags: Sequence[str]) -> Config:
    if sama_config.is_sama_config(read_mapping(path)):
        raise AuditError(f"{path} is a SAMA config, but `sweep` reads only MIMIR's. Pass it to `run --config`.")
    config = read_config(path, flags)
    validate_supported_fields(config)
    if config["dump_cache"]:
        raise AuditError(f"{path} has dump_cache=true, which audits nothing. Pass it to `run --config`.")
    return config
