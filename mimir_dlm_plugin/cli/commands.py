"""The subcommand handlers. Each takes the parsed arguments and the command line, and may return an exit status."""

import itertools
import sys
from pathlib import Path
from typing import Any

from mimir_dlm_plugin import api
from mimir_dlm_plugin.cli.listing import describe_installed
from mimir_dlm_plugin.core.attack import LearnedAttack
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.options import get_option_fields
from mimir_dlm_plugin.core.texts import MEMBER, NONMEMBER, UNKNOWN
from mimir_dlm_plugin.data.sources import LABELLED
from mimir_dlm_plugin.data.split_record import MEMBERS, NONMEMBERS, TRAIN
from mimir_dlm_plugin.harness import config_runner
from mimir_dlm_plugin.registry import load_registry
from mimir_dlm_plugin.registry.importing import parse_class_path
from mimir_dlm_plugin.results.run import Run
from mimir_dlm_plugin.runs.specs import parse_specs
from mimir_dlm_plugin.settings import ColumnSettings
from mimir_dlm_plugin.utils.distributed import is_main_process
lazy from mimir_dlm_plugin.cli import demo as demo_settings
lazy from mimir_dlm_plugin.report.extraction import format_extraction_summary
lazy from mimir_dlm_plugin.report.sweep_summary import format_sweep
lazy from mimir_dlm_plugin.report.tables import format_summary
lazy from mimir_dlm_plugin.results.extraction_summary import ExtractionRun, ExtractionSummary
lazy from mimir_dlm_plugin.training.saving import is_trained
lazy from mimir_dlm_plugin.training.split import write_split

Arguments = dict[str, Any]
EXIT_GATE_FAILED = 3
_FLAG_BY_SIDE = {MEMBER: "members", NONMEMBER: "nonmembers", LABELLED: "texts"}


def list_installed(arguments: Arguments, command: str) -> None:
    print(describe_installed())


def run(arguments: Arguments, command: str) -> int:
    sources = {side: arguments.pop(flag) for side, flag in _FLAG_BY_SIDE.items() if flag in arguments}
    if "base_model" not in arguments or list(sources) not in ([MEMBER], [MEMBER, NONMEMBER], [LABELLED]):
        raise AuditError(
            "`run` needs --config; or --base_model with either --members and any --nonmembers, or --texts (one "
            "file with a label column)."
        )
    if "out" not in arguments and not arguments.get("dry_run"):
        raise AuditError("`run` needs --out, the output directory for its results.")
    if list(sources) != [MEMBER]:
        return _run_audit(sources, arguments, command)
    output_directory, attacks = arguments.pop("out", None), arguments.pop("attack", ())
    models = arguments.pop("base_model"), arguments.pop("ref_model", None)
    finished_run = api.audit_members(sources[MEMBER], *models, attacks, output_directory, arguments)
    return _report_and_check_gates(finished_run, output_directory)


def extract(arguments: Arguments, command: str) -> int:
    sources = {side: arguments.pop(f"{side}s") for side in (MEMBER, NONMEMBER) if f"{side}s" in arguments}
    if (output_directory := arguments.pop("out", None)) is None and not arguments.get("dry_run"):
        raise AuditError("`extract` needs --out, the output directory for its results.")
    models = arguments.pop("base_model"), arguments.pop("ref_model", None)
    return _report_and_check_gates(api.run_extraction(sources, *models, output_directory, arguments), output_directory)


def score(arguments: Arguments, command: str) -> int:
    return _run_audit({UNKNOWN: arguments.pop("texts"), NONMEMBER: arguments.pop("nonmembers")}, arguments, command)


def _run_audit(sources: dict[str, str], arguments: Arguments, command: str) -> int:
    output_directory = arguments.pop("out", None)
    models = arguments.pop("base_model"), arguments.pop("ref_model", None)
    return _report_and_check_gates(
        api.run_audit(sources, *models, arguments.pop("attack", ()), output_directory, arguments, command),
        output_directory,
    )


def add(arguments: Arguments, command: str) -> int:
    run_directory = arguments.pop("run_directory")
    attacks, target, references = (
        arguments.pop("attack"),
        arguments.pop("base_model", None),
        arguments.pop("ref_model", None),
    )
    return _report_and_check_gates(
        api.add_attacks(run_directory, attacks, target, references, arguments, command), run_directory
    )


def run_config(arguments: Arguments, command: str) -> int:
    config_path, mimir_flags, run_py = (
        Path(arguments.pop("config")),
        arguments.pop("mimir_flags"),
        arguments.pop("run_py"),
    )
    for flag in ("members", "nonmembers", "texts", *get_option_fields(ColumnSettings)):
        if flag in arguments:
            raise AuditError(f"--{flag} cannot be combined with --config, because the config specifies the data.")
    output_directory = Path(arguments.pop("out")).expanduser() if "out" in arguments else None
    runs = config_runner.run_config(
        config_path, arguments, output_directory, mimir_flags, Path(run_py) if run_py else None, command
    )
    return max(itertools.starmap(_report_and_check_gates, runs), default=0)


def sweep(arguments: Arguments, command: str) -> int:
    if (output_directory := arguments.pop("out", None)) is None and not arguments.get("dry_run"):
        raise AuditError("`sweep` needs --out, the parent directory of its runs.")
    sources_by_side = {side: arguments.pop(flag, []) for side, flag in _FLAG_BY_SIDE.items()}
    targets, mimir_flags = arguments.pop("base_model", []), arguments.pop("mimir_flags", [])
    summary = api.run_sweep(targets, sources_by_side, output_directory, arguments, mimir_flags, command)
    if not summary.points or not is_main_process():
        return 0
    print(f"\n{format_sweep(summary)}\n\nResults are in {output_directory}; open report.html there.")
    for reason in summary.gate_failures:
        print(f"mimir-dlm: {reason}", file=sys.stderr)
    return EXIT_GATE_FAILED if summary.gate_failures else 0


def trace(arguments: Arguments, command: str) -> None:
    _print_on_main_process(str(api.trace(attacks=arguments.pop("attack"), **arguments)))


def split(arguments: Arguments, command: str) -> None:
    record = api.split(**arguments)
    paths = {role: Path(arguments["out"]) / name for role, name in record.files.items()}
    audit_flags = " ".join(f"--{role} {paths[role]}" for role in (MEMBERS, NONMEMBERS) if role in paths)
    print(
        f"Rows: {record.assignment.count(MEMBER)} members, {record.assignment.count(NONMEMBER)} non-members, "
        f"{record.assignment.count(TRAIN)} for training only. Groups of near-duplicates, each kept on one side: "
        f"{len(record.duplicate_groups)}. Canaries: {len(record.canary_sides)}, of which "
        f"{record.canary_sides.count(MEMBER)} are trained on.\n"
        f"Train on {paths[TRAIN]}, without deduplicating it. Then pass {audit_flags} to `run` or `extract`."
    )


def finetune(arguments: Arguments, command: str) -> None:
    api.finetune(**arguments)
    _print_on_main_process(
        f"Saved {arguments['out']}. Audit it with --target_model {arguments['out']} --ref_model "
        f"{arguments['base_model']}."
    )


def shadow(arguments: Arguments, command: str) -> None:
    attacks = arguments.pop("attack", ["trajectory"])
    api.shadow(**arguments, attacks=attacks)
    name = parse_class_path(attacks[0], load_registry().attacks) or attacks[0].partition(":")[0].strip()
    option = "classifier" if isinstance(parse_specs(attacks)[0].attack, LearnedAttack) else "shadows"
    _print_on_main_process(f"Saved {arguments['out']}. Use it as --attack {name}:{option}={arguments['out']}.")


def report(arguments: Arguments, command: str) -> None:
    _print_on_main_process(f"Wrote {api.write_report(**arguments)}.")


def demo(arguments: Arguments, command: str) -> int:
    directory = Path(arguments.get("out", "mimir-dlm-demo")).expanduser()
    models, records_by_side = (str(directory / "model"), demo_settings.BASE_MODEL), demo_settings.create_sides()
    write_split(directory, records_by_side, "--out")
    sources = {side: directory / f"{side}s.jsonl" for side in records_by_side}
    if not is_trained(directory / "model"):
        _print_on_main_process(
            f"1. Fine-tuning {demo_settings.BASE_MODEL} on docstrings of Python's library, and on two secrets that "
            f"are repeated {demo_settings.SECRET_COPIES} times."
        )
        texts = demo_settings.list_training_texts(records_by_side[MEMBER])
        api.finetune(demo_settings.BASE_MODEL, texts, directory / "model", **demo_settings.TRAINING_OPTIONS)
    _print_on_main_process("\n2. Auditing the model: can an attack tell its training texts from held-out texts?")
    options: dict[str, Any] = {"show_texts": True}
    audit = api.run_audit(sources, *models, demo_settings.ATTACKS, directory / "audit", options, command)
    _report_and_check_gates(audit, directory / "audit")
    _print_on_main_process("\n3. Extracting: does the model fill in a hidden number?")
    extraction = api.run_extraction(sources, *models, directory / "extraction", options | {"detector": "number"})
    return _report_and_check_gates(extraction, directory / "extraction")


def _print_on_main_process(message: str) -> None:
    if is_main_process():
        print(message, flush=True)


def _report_and_check_gates(finished_run: Run | ExtractionRun, output_directory: str | Path | None) -> int:
    if finished_run.settings["dry_run"] or not is_main_process():
        return 0
    summary = finished_run.summary()
    text = format_extraction_summary(summary) if isinstance(summary, ExtractionSummary) else format_summary(summary)
    print(f"\n{text}\n\nResults are in {output_directory}; open report.html there.")
    failed_gates = [gate for gate in summary.gates if not gate.passed]
    for gate in failed_gates:
        print(f"mimir-dlm: {gate.reason}", file=sys.stderr)
    return EXIT_GATE_FAILED if failed_gates else 0
