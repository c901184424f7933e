"""The Python API. Each function mirrors a command, and its keyword options have the names of the flags."""

# `declare_options` reads the annotations, which would otherwise resolve the lazy imports in them.
from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mimir_dlm_plugin.core.attack import Attack
from mimir_dlm_plugin.core.errors import AuditError, GateError
from mimir_dlm_plugin.core.extraction import ExtractionMethod
from mimir_dlm_plugin.core.options import get_option_fields, get_option_values
from mimir_dlm_plugin.core.texts import MEMBER, NONMEMBER, UNKNOWN, compute_set_fingerprint
from mimir_dlm_plugin.data.sources import LABELLED, Source, read_texts
from mimir_dlm_plugin.data.split_record import SplitRecord
from mimir_dlm_plugin.runs.discovery import read_run
from mimir_dlm_plugin.runs.specs import parse_specs
from mimir_dlm_plugin.runs.sweep_inputs import create_inputs, list_sources
from mimir_dlm_plugin.settings import (
    AuditSettings,
    ColumnSettings,
    EngineSettings,
    ModelSettings,
    TrainingSettings,
    split_options,
)
from mimir_dlm_plugin.settings.defences import DefenceSettings
from mimir_dlm_plugin.settings.extraction import SPAN_FLAGS, ExtractionSettings, SplitSettings
from mimir_dlm_plugin.settings.options import OPTIONS_FIXED_BY_STORED_RUN
from mimir_dlm_plugin.settings.signatures import declare_options
from mimir_dlm_plugin.settings.trace import TraceSettings
lazy from mimir_dlm_plugin.harness.config_sweep import create_config_inputs
lazy from mimir_dlm_plugin.notebook.results import ExtractionRun, Run, SweepSummary, convert_run, convert_sweep
lazy from mimir_dlm_plugin.report.redaction import Redactor
lazy from mimir_dlm_plugin.report.trace import Trace
lazy from mimir_dlm_plugin.runs import reporting
lazy from mimir_dlm_plugin.runs.audit import Audit
lazy from mimir_dlm_plugin.runs.extraction import Extraction
lazy from mimir_dlm_plugin.runs.model_set import ModelSet
lazy from mimir_dlm_plugin.runs.resume import restore_audit
lazy from mimir_dlm_plugin.runs.secret_detection import SpanSelection
lazy from mimir_dlm_plugin.runs.shadow import train_shadows
lazy from mimir_dlm_plugin.runs.span_measurement import parse_methods
lazy from mimir_dlm_plugin.runs.split import split_source
lazy from mimir_dlm_plugin.runs.sweep import audit_inputs
lazy from mimir_dlm_plugin.runs.trace import trace_row
lazy from mimir_dlm_plugin.training import trainer as training
lazy from mimir_dlm_plugin.training.examples import VALIDATION
lazy from mimir_dlm_plugin.training.saving import check_directory_empty, lock_on_main_process
lazy from mimir_dlm_plugin.training.split import split_randomly, write_split
lazy from mimir_dlm_plugin.utils.distributed import is_main_process

Attacks = str | Attack | type[Attack] | Sequence[str | Attack | type[Attack]]
PathLike = str | Path


@declare_options(AuditSettings, ColumnSettings)
def audit(
    base_model: Any,
    members: Source,
    nonmembers: Source | None = None,
    *,
    ref_model: Any = None,
    attacks: Attacks = (),
    out: PathLike | None = None,
    **options: Any,
) -> Run | Any:
    """Score known members and non-members. A model is a hub name, a directory or a loaded model.

    `ref_model` may be a list. Nothing is written unless `out` is given. A failed `fail_above` raises `GateError`.
    Returns a `Run`; without `nonmembers`, an `ExtractionRun` that also tests the identifiers against decoys.
    """
    if nonmembers is None:
        return enforce_gates(audit_members(members, base_model, ref_model, attacks, out, options))
    return enforce_gates(
        run_audit({MEMBER: members, NONMEMBER: nonmembers}, base_model, ref_model, attacks, out, options)
    )


@declare_options(AuditSettings, ColumnSettings)
def score(
    base_model: Any,
    texts: Source,
    nonmembers: Source,
    *,
    ref_model: Any = None,
    attacks: Attacks = (),
    out: PathLike | None = None,
    **options: Any,
) -> Run:
    """Calibrate texts of unknown membership on known non-members. The decision combines all attacks."""
    return enforce_gates(
        run_audit({UNKNOWN: texts, NONMEMBER: nonmembers}, base_model, ref_model, attacks, out, options)
    )


@declare_options(ExtractionSettings, ColumnSettings)
def extract(
    base_model: Any = None,
    members: Source | None = None,
    nonmembers: Source | None = None,
    *,
    target_model: Any = None,
    ref_model: Any = None,
    out: PathLike | None = None,
    detector: str | Sequence[str] = (),
    pattern: str | Sequence[str] = (),
    secret_column: str | Sequence[str] = (),
    method: str | ExtractionMethod | Sequence[str | ExtractionMethod] = (),
    **options: Any,
) -> ExtractionRun:
    """Try to recover the members' secrets and windows. `target_model` is an alias of `base_model`.

    `detector`, `pattern`, `secret_column` and `method` each take one value or a list.
    """
    if members is None or (base_model is None) == (target_model is None):
        raise AuditError("extract() needs `members`, and the model as either `base_model` or `target_model`.")
    sources = {MEMBER: members} | ({} if nonmembers is None else {NONMEMBER: nonmembers})
    model = target_model if base_model is None else base_model
    options |= {"detector": detector, "pattern": pattern, "secret_column": secret_column, "method": method}
    return enforce_gates(run_extraction(sources, model, ref_model, out, options))


def run_extraction(
    sources: Mapping[str, Source],
    base_model: Any,
    ref_model: Any,
    output_directory: PathLike | None,
    options: Mapping[str, Any],
    *,
    is_audit: bool = False,
) -> ExtractionRun:
    options = dict(options)
    detectors, patterns, secret_columns, methods = (ensure_list(options.pop(name, None)) for name in SPAN_FLAGS)
    columns, settings = split_options(options, ColumnSettings, ExtractionSettings)
    extraction = Extraction(
        target_source=base_model,
        reference_sources=ensure_list(ref_model),
        sources=sources,
        selection=SpanSelection(detectors, patterns, secret_columns),
        methods=parse_methods(methods),
        columns=columns,
        settings=settings,
        is_audit=is_audit,
    )
    return convert_run(extraction.run(_expand_optional_path(output_directory)))


def audit_members(
    members: Source,
    base_model: Any,
    ref_model: Any,
    attacks: Attacks,
    output_directory: PathLike | None,
    options: Mapping[str, Any],
) -> ExtractionRun:
    audit_only_names = get_option_fields(AuditSettings).keys() - get_option_fields(ExtractionSettings).keys()
    if names := ["attack"] if ensure_list(attacks) else sorted(audit_only_names & options.keys()):
        raise AuditError(f"--{names[0]} needs --nonmembers. With --members alone, `run` tests extraction and decoys.")
    return run_extraction({MEMBER: members}, base_model, ref_model, output_directory, options, is_audit=True)


def enforce_gates[RunT: (Run, ExtractionRun)](run: RunT) -> RunT:
    # A dry run has no gates, and no results to summarize.
    gates = run.summary().gates if run.settings["fail_above"] else []
    if reasons := [gate.reason for gate in gates if gate.reason]:
        raise GateError(" ".join(reasons), run)
    return run


def run_audit(
    sources: Mapping[str, Source],
    base_model: Any,
    ref_model: Any,
    attacks: Attacks,
    output_directory: PathLike | None,
    options: Mapping[str, Any],
    command: str = "",
) -> Run:
    columns, settings = split_options(options, ColumnSettings, AuditSettings)
    specs, texts = parse_specs(ensure_list(attacks)), read_texts(sources, columns)
    model_set = ModelSet(base_model, ensure_list(ref_model), specs, settings)
    path = _expand_optional_path(output_directory)
    return convert_run(Audit(model_set, texts, settings, command).run(path))


@declare_options(TraceSettings, EngineSettings, ColumnSettings)
def trace(
    base_model: Any,
    texts: Source,
    nonmembers: Source | None = None,
    *,
    attacks: Attacks,
    ref_model: Any = None,
    **options: Any,
) -> Trace:
    """Record the queries that `attacks` make for one `row` of `texts`. Print the result to see them.

    `texts` is a file or a list, even of one text. Attacks that use statistics of all texts also see `nonmembers`.
    """
    trace_settings, columns, engine_settings = split_options(options, TraceSettings, ColumnSettings, EngineSettings)
    settings = AuditSettings(**get_option_values(engine_settings), no_controls=True)
    specs = parse_specs(ensure_list(attacks))
    sources = {MEMBER: texts} | ({} if nonmembers is None else {NONMEMBER: nonmembers})
    audited_texts = read_texts(sources, columns)
    model_set = ModelSet(base_model, ensure_list(ref_model), specs, settings)
    return trace_row(Audit(model_set, audited_texts, settings), trace_settings)


@declare_options(AuditSettings, omit=OPTIONS_FIXED_BY_STORED_RUN)
def add(
    run_directory: PathLike,
    attacks: Attacks,
    *,
    base_model: Any = None,
    ref_model: Any = None,
    **options: Any,
) -> Run:
    """Add attacks to a finished mimir-dlm or MIMIR run. Pass the models only if their locations have changed."""
    return enforce_gates(add_attacks(run_directory, attacks, base_model, ref_model, options))


def add_attacks(
    run_directory: PathLike,
    attacks: Attacks,
    base_model: Any,
    ref_model: Any,
    options: dict[str, Any],
    command: str = "",
) -> Run:
    split_options(options, AuditSettings)
    path = Path(run_directory).expanduser()
    restored_audit = restore_audit(path, ensure_list(attacks), base_model, ensure_list(ref_model), options, command)
    return convert_run(restored_audit.run(path))


@declare_options(AuditSettings, ColumnSettings)
def sweep(
    base_model: Any = None,
    members: Any = None,
    nonmembers: Any = None,
    *,
    target_model: Any = None,
    texts: Any = None,
    config: PathLike | Sequence[PathLike] = (),
    source: str | Sequence[str] = (),
    random_seed: int | Sequence[int] = (),
    ref_model: Any = None,
    attacks: Attacks = (),
    out: PathLike | None = None,
    **options: Any,
) -> SweepSummary:
    """Audit every target on every data set with every seed, and select a checkpoint.

    The target is one model, a list, or a dict by name; a Trainer's output directory stands for its checkpoints.
    `members` and `nonmembers`, or the labelled `texts`, are one data set or lists of files. With a list of names as
    `source`, they may be lists of any data sets. If any run fails `fail_above`, `GateError.run` has the summary.
    """
    if base_model is not None and target_model is not None:
        raise AuditError("sweep() takes the models as either `base_model` or `target_model`.")
    targets, name_count = target_model if base_model is None else base_model, len(ensure_list(source))
    values_by_side = {MEMBER: members, NONMEMBER: nonmembers, LABELLED: texts}
    lists = {"config": config, "source": source, "random_seed": random_seed, "ref_model": ref_model, "attack": attacks}
    summary = run_sweep(
        targets if isinstance(targets, Mapping) else ensure_list(targets),
        {side: list_sources(value, name_count) for side, value in values_by_side.items()},
        out,
        options | {name: list(value) if isinstance(value, range) else value for name, value in lists.items()},
    )
    if summary.gate_failures:
        raise GateError(" ".join(summary.gate_failures), summary)
    return summary


def run_sweep(
    targets: Sequence[Any] | Mapping[str, Any],
    sources_by_side: Mapping[str, Sequence[Source]],
    output_directory: PathLike | None,
    options: Mapping[str, Any],
    mimir_flags: Sequence[str] = (),
    command: str = "",
) -> SweepSummary:
    """`options` also has the flags that repeat, apart from those of the targets and the data files."""
    options = dict(options)
    flag_by_name = {"source_names": "source", "references": "ref_model", "attacks": "attack", "seeds": "random_seed"}
    lists = {name: ensure_list(options.pop(flag, None)) for name, flag in flag_by_name.items()}
    if not (configs := [Path(path).expanduser() for path in ensure_list(options.pop("config", None))]):
        inputs = create_inputs(targets, sources_by_side, options=options, **lists)
    elif any(sources_by_side.values()):
        raise AuditError("--members, --nonmembers and --texts cannot be combined with --config, which has the data.")
    else:
        inputs = create_config_inputs(configs, mimir_flags, targets, options=options, **lists)
    path = _expand_optional_path(output_directory)
    return convert_sweep(audit_inputs(inputs, path, command))


@declare_options(SplitSettings, ColumnSettings)
def split(texts: Source, out: PathLike, **options: Any) -> SplitRecord:
    """Write a training file, members and non-members assigned at random, and any canaries, in the format of `texts`."""
    settings, columns = split_options(options, SplitSettings, ColumnSettings)
    return split_source(texts, Path(out).expanduser(), columns, settings)


@declare_options(TrainingSettings, DefenceSettings, ModelSettings, ColumnSettings)
def finetune(
    base_model: PathLike,
    members: Source,
    out: PathLike,
    *,
    random_split: PathLike | None = None,
    validation: Source | None = None,
    **options: Any,
) -> None:
    """Train a target on `members`; with `random_split`, on a random half, with both halves written there.

    With `validation`, training stops early and keeps the weights that have the lowest loss on those texts.
    """
    training_settings, defences, columns, settings = split_options(
        options, TrainingSettings, DefenceSettings, ColumnSettings, ModelSettings
    )
    records = read_texts({MEMBER: members}, columns).records
    if validation is None:
        defences.reject_options("eval_steps", "early_stopping_rounds", required_flag="--validation")
    validation_records = [] if validation is None else read_texts({VALIDATION: validation}, columns).records
    output_directory, notes = Path(out).expanduser(), {}
    check_directory_empty(output_directory)
    model = training.open_base_model(str(base_model), settings, training_settings)
    if random_split is not None and Path(random_split).expanduser().resolve().is_relative_to(
        output_directory.resolve()
    ):
        raise AuditError(
            f"--random_split {random_split} must be outside --out {out}, or the texts would be distributed with the "
            "model."
        )
    with lock_on_main_process(output_directory):
        if is_main_process():
            check_directory_empty(output_directory)
        if random_split is not None:
            records_by_side = split_randomly(records, settings.random_seed)
            if is_main_process():
                write_split(Path(random_split).expanduser(), records_by_side, "--random_split")
            records = records_by_side[MEMBER]
            notes = {
                "random_split": {
                    side: compute_set_fingerprint(side_records) for side, side_records in records_by_side.items()
                }
            }
        training.train_model(
            model, records + validation_records, output_directory, settings, training_settings, notes, defences
        )


@declare_options(TrainingSettings, EngineSettings, ColumnSettings)
def shadow(
    base_model: PathLike,
    pool: Source,
    out: PathLike,
    *,
    attacks: Attacks = "trajectory",
    shadows: int = 3,
    **options: Any,
) -> None:
    """Train shadow models on random halves of `pool`, and save a classifier for each learned attack in `out`."""
    training_settings, columns, settings = split_options(options, TrainingSettings, ColumnSettings, EngineSettings)
    specs, records = parse_specs(ensure_list(attacks)), read_texts({"pool": pool}, columns).records
    train_shadows(str(base_model), records, Path(out).expanduser(), specs, shadows, settings, training_settings)


def load_run(run_directory: PathLike) -> Run | Any:
    """Load a finished `Run` that mimir-dlm or MIMIR wrote, or an `ExtractionRun`."""
    return convert_run(read_run(Path(run_directory).expanduser()))


@declare_options(EngineSettings)
def write_report(
    run_directories: Any,
    out: PathLike | None = None,
    *,
    metric: str | None = None,
    show_texts: bool = False,
    redact: bool = False,
    pattern: str | Sequence[str] | None = None,
    ner_model: str | None = None,
    **options: Any,
) -> Path:
    """Write a page (.html), a table (.csv, .md, .tex), or a directory with these and the figures.

    `run_directories` is a directory, a run, a summary or a sweep; a list of these; or a dict of runs by name. A parent
    directory stands for the runs below it, and is the default `out`. `show_texts` needs the runs' directories, texts
    and models, to which the options apply. `redact` removes record IDs and detected identifiers, with those that
    `pattern` matches and the names that `ner_model` finds. Returns the path of the page or table.
    """
    if (pattern or ner_model) and not redact:
        raise AuditError("--pattern and --ner_model have no effect without --redact. Add --redact.")
    redactor = Redactor.create(ensure_list(pattern), ner_model, options.get("cache_dir")) if redact else None
    split_options(options, AuditSettings)
    output_path = _expand_optional_path(out)
    return reporting.write_report(
        run_directories, output_path, metric=metric, show_texts=show_texts, redactor=redactor, options=options
    )


def _expand_optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def ensure_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
