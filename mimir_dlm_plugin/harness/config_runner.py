"""Runs the audits that a MIMIR config or a SAMA config describes."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mimir_dlm_plugin.core.errors import AuditError, format_unknown_arguments
from mimir_dlm_plugin.harness import sama_config
from mimir_dlm_plugin.mimir_io import datasets
from mimir_dlm_plugin.mimir_io.config import read_config, read_mapping, validate_supported_fields
from mimir_dlm_plugin.results.run import Run
from mimir_dlm_plugin.runs import mimir_options
from mimir_dlm_plugin.runs.specs import import_spec, parse_specs
from mimir_dlm_plugin.settings import AuditSettings, split_options
from mimir_dlm_plugin.utils.distributed import is_main_process
lazy from mimir_dlm_plugin.harness.checkout import import_run_module
lazy from mimir_dlm_plugin.harness.experiment import Experiment
lazy from mimir_dlm_plugin.harness.hosting import Host
lazy from mimir_dlm_plugin.runs.audit import Audit
lazy from mimir_dlm_plugin.runs.model_set import ModelSet

_OPTIONS_SHARED_WITH_MIMIR = ("base_model", "revision", "random_seed", "device", "device_map", "cache_dir")


def run_config(
    path: Path,
    options: Mapping[str, Any],
    output_directory: Path | None = None,
    mimir_flags: Sequence[str] = (),
    run_py: Path | None = None,
    command: str = "",
) -> Iterator[tuple[Run, Path]]:
    """Yield each finished run with its directory. `options` may also have `attack`, `ref_model` and `base_model`."""
    content = read_mapping(path)
    if not sama_config.is_sama_config(content):
        return _run_mimir_config(path, dict(options), output_directory, list(mimir_flags), run_py, command)
    if mimir_flags or run_py:
        raise AuditError(
            f"{path} is a SAMA config, which accepts neither MIMIR's run.py nor its flags "
            f"{format_unknown_arguments(mimir_flags)}."
        )
    return _run_sama_config(content, dict(options), output_directory or Path("results", path.stem), command)


def extract_mimir_flags(options: dict[str, Any]) -> list[str]:
    """Remove the options that override a config's fields from `options`, and return them as MIMIR's flags."""
    flags = [f"--{name}={options.pop(name)}" for name in _OPTIONS_SHARED_WITH_MIMIR if name in options]
    return flags + ([f"--batch_size={options['batch_size']}"] if "batch_size" in options else [])


def _run_mimir_config(
    path: Path,
    options: dict[str, Any],
    output_directory: Path | None,
    flags: list[str],
    run_py: Path | None,
    command: str,
) -> Iterator[tuple[Run, Path]]:
    extra_attacks, extra_references = options.pop("attack", []), options.pop("ref_model", [])
    flags += extract_mimir_flags(options)
    split_options(options, AuditSettings)
    mimir = import_run_module(run_py) if run_py else None
    extra_fields = [field.name for field in dataclasses.fields(mimir.ExperimentConfig)] if mimir else []
    config = read_config(path, flags, extra_fields)
    validate_supported_fields(config)
    if config["dump_cache"]:
        if is_main_process() and not options.get("dry_run"):
            datasets.dump_cache(config)
        return
    attacks = mimir_options.get_attack_names(config, list(map(import_spec, extra_attacks)))
    if mimir:
        finished_audit = Host(
            mimir, Experiment(config, extra_references, options, output_directory, command), attacks
        ).run()
    else:
        specs = mimir_options.get_config_specs(config, attacks)
        texts = datasets.load_texts(config, mimir_options.uses_cached_neighbours(config, attacks))
        experiment = Experiment(config, extra_references, options, output_directory, command)
        finished_audit = experiment.run(experiment.create_model_set(specs), texts)
    yield finished_audit.run, finished_audit.output_directory


def _run_sama_config(
    content: dict[str, Any], options: dict[str, Any], output_directory: Path, command: str
) -> Iterator[tuple[Run, Path]]:
    base_directory = Path(options.pop("base_dir", "."))
    experiment = sama_config.read_sama_config(content, base_directory, options.pop("base_model", None))
    specs = parse_specs([*experiment.specs, *options.pop("attack", [])])
    references = options.pop("ref_model", experiment.references)
    (settings,) = split_options(experiment.settings | options, AuditSettings)
    model_set = ModelSet(experiment.target, references, specs, settings)
    for name, texts in experiment.datasets.items():
        directory = output_directory / name if len(experiment.datasets) > 1 else output_directory
        yield Audit(model_set, texts, settings, command).run(directory), directory
