"""Parses the command line. An omitted flag is absent from the result, so that each default is defined only once."""

import argparse
from collections.abc import Collection
from typing import Any, NoReturn

from mimir_dlm_plugin.core.errors import format_unknown_arguments, redact_credentials
from mimir_dlm_plugin.core.options import get_option_fields, get_option_type
from mimir_dlm_plugin.settings import AuditSettings, ColumnSettings, EngineSettings, ModelSettings, TrainingSettings
from mimir_dlm_plugin.settings.defences import DefenceSettings
from mimir_dlm_plugin.settings.extraction import SPAN_FLAGS, ExtractionSettings, SplitSettings
from mimir_dlm_plugin.settings.options import OPTIONS_FIXED_BY_STORED_RUN
from mimir_dlm_plugin.settings.trace import TraceSettings

_DESCRIPTION = """\
Membership-inference audits of masked diffusion language models.

To add this package's attacks and models to a MIMIR run, replace python with mimir-dlm:
  mimir-dlm PATH/run.py --config CONFIG --attack sama
"""
_FLAGS: dict[str, dict[str, Any]] = {
    "base_model": {"metavar": "MODEL", "help": "the model: a hub name or a directory"},
    "ref_model": {"metavar": "MODEL", "action": "append", "help": "the model before fine-tuning; repeatable"},
    "attack": {
        "metavar": "NAME[:OPTION=VALUE,...]",
        "action": "append",
        "help": "see `list`; NAME may be MODULE:CLASS; repeatable",
    },
    "members": {"metavar": "FILE", "help": "the training texts"},
    "nonmembers": {"metavar": "FILE", "help": "held-out texts from the same distribution"},
    "texts": {
        "metavar": "FILE",
        "help": "run: both sides, with a label column; score: the candidates; split and trace: all",
    },
    "pool": {"metavar": "FILE", "help": "texts for the shadow models; for a classifier, none of the audited texts"},
    "config": {"metavar": "FILE", "help": "a MIMIR config (its fields are also flags) or a SAMA config"},
    "base_dir": {"metavar": "DIR", "help": "the base directory of a SAMA config's relative paths"},
    "out": {"metavar": "PATH", "help": "the output directory or file"},
    "random_split": {"metavar": "DIR", "help": "train on a random half, and write both halves here"},
    "validation": {
        "metavar": "FILE",
        "help": "held-out texts: stop early, and keep the weights with their lowest loss",
    },
    "detector": {
        "metavar": "TYPE",
        "action": "append",
        "help": "email, phone, number, key, window or name; repeatable (default, if no flag selects spans: not name)",
    },
    "pattern": {
        "metavar": "REGEX",
        "action": "append",
        "help": "each match, or its group `secret`, is a span; repeatable",
    },
    "secret_column": {
        "metavar": "NAME",
        "action": "append",
        "help": "a column of values in the row's text; repeatable",
    },
    "method": {"metavar": "NAME[:OPTION=VALUE,...]", "action": "append", "help": "add or configure one; see `list`"},
    "source": {"metavar": "NAME", "action": "append", "help": "one name for each data set (default: from its file)"},
    "shadows": {"metavar": "K", "type": int, "help": "the number of shadow models (default: 3)"},
}
_RUN_FLAGS = ("config", "base_model", "ref_model", "members", "nonmembers", "texts", "attack", "out")
_INPUT_FLAGS = ("base_model", "members", "nonmembers", "texts", "pool", "config", "validation")
_SWEEP_HELP = {
    "base_model": "a model, or a Trainer's output directory for all its checkpoints",
    "members": "the training texts of one data set",
    "nonmembers": "the held-out texts of the --members at the same index",
    "texts": "one data set with a label column",
    "config": "a MIMIR config; its fields are also flags, of which --specific_source repeats",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redact_credentials(message))


class _StoreOnce(argparse.Action):
    """Rejects a repeated flag, whose first value would otherwise be left out of the audit silently."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        if hasattr(namespace, self.dest):
            parser.error(
                f"{option_string} was given twice, but accepts one value. `sweep` takes several models or data sets."
            )
        setattr(namespace, self.dest, values)


def _add_subcommand(
    subparsers: Any,
    name: str,
    summary: str,
    required: Collection[str],
    optional: Collection[str],
    *settings_classes: type,
) -> Any:
    parser = subparsers.add_parser(
        name, help=summary, description=summary, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    for flag in (*required, *optional):
        aliases = ["--target_model"] if flag == "base_model" and name not in ("finetune", "shadow") else []
        flag_options = _FLAGS[flag] | ({"action": _StoreOnce} if flag in _INPUT_FLAGS else {})
        if name == "sweep" and flag in _SWEEP_HELP:
            flag_options |= {"action": "extend", "nargs": "+", "help": f"{_SWEEP_HELP[flag]}; repeatable"}
        parser.add_argument(f"--{flag}", *aliases, required=flag in required, **flag_options)
    skipped_options = set(OPTIONS_FIXED_BY_STORED_RUN if name == "add" else ())
    for settings_class in settings_classes:
        group = parser.add_argument_group(str(settings_class.__doc__).split(".")[0].lower())
        for option, field in get_option_fields(settings_class).items():
            if option not in skipped_options:
                skipped_options.add(option)
                default_help = "" if field.default is None or field.default is False else f" (default: {field.default})"
                choices = field.metadata["choices"]
                argument_options: dict[str, Any] = {
                    "metavar": "|".join(choices) or get_option_type(settings_class, option).__name__.upper()
                }
                if get_option_type(settings_class, option) is bool:
                    argument_options = (
                        {"action": "store_true"}
                        if field.default is False
                        else {"nargs": "?", "const": True, **argument_options}
                    )
                if option == "fail_above":
                    argument_options = {"action": "append", "metavar": "METRIC=LIMIT"}
                if option == "random_seed" and name == "sweep":
                    argument_options |= {"action": "extend", "nargs": "+"}
                group.add_argument(
                    f"--{option}", help=field.metadata["help"].replace("%", "%%") + default_help, **argument_options
                )
    return parser


def parse_arguments(argv: list[str]) -> dict[str, Any]:
    parser = _Parser("mimir-dlm", description=_DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    run_parser = _add_subcommand(
        subparsers,
        "run",
        "audit a model, from a config or from data files",
        (),
        (*_RUN_FLAGS, "base_dir"),
        AuditSettings,
        ColumnSettings,
    )
    _add_subcommand(
        subparsers,
        "sweep",
        "audit checkpoints x data sets x seeds in one process, and select a checkpoint",
        (),
        (*_RUN_FLAGS, "source"),
        AuditSettings,
        ColumnSettings,
    )
    add_parser = _add_subcommand(
        subparsers,
        "add",
        "add attacks to a finished mimir-dlm or MIMIR run",
        ["attack"],
        ("base_model", "ref_model"),
        AuditSettings,
    )
    add_parser.add_argument("run_directory", metavar="DIR")
    _add_subcommand(
        subparsers,
        "score",
        "a calibrated p-value for each text of unknown membership",
        ("base_model", "texts", "nonmembers", "out"),
        ("ref_model", "attack"),
        AuditSettings,
        ColumnSettings,
    )
    _add_subcommand(
        subparsers,
        "extract",
        "try to recover the numbers, addresses and passages of the training texts",
        ("base_model", "members"),
        ("ref_model", "nonmembers", "out", *SPAN_FLAGS),
        ExtractionSettings,
        ColumnSettings,
    )
    _add_subcommand(
        subparsers,
        "trace",
        "print the queries that an attack makes for one text",
        ("base_model", "texts", "attack"),
        ("ref_model", "nonmembers"),
        TraceSettings,
        EngineSettings,
        ColumnSettings,
    )
    _add_subcommand(
        subparsers,
        "split",
        "divide a data set into training and held-out texts, with canaries",
        ("texts", "out"),
        (),
        SplitSettings,
        ColumnSettings,
    )
    _add_subcommand(
        subparsers,
        "finetune",
        "train a target with the masked-diffusion objective",
        ("base_model", "members", "out"),
        ("random_split", "validation"),
        TrainingSettings,
        DefenceSettings,
        ModelSettings,
        ColumnSettings,
    )
    _add_subcommand(
        subparsers,
        "shadow",
        "train shadow models, as references or for a classifier",
        ("base_model", "pool", "out"),
        ("attack", "shadows"),
        TrainingSettings,
        EngineSettings,
        ColumnSettings,
    )
    report_parser = _add_subcommand(
        subparsers,
        "report",
        "a page (.html), a table (.csv, .md, .tex) or a directory of both with figures",
        (),
        ["out"],
    )
    report_parser.add_argument("run_directories", metavar="DIR", nargs="+", help="a run, or a parent directory of runs")
    report_parser.add_argument(
        "--metric", metavar="NAME", help="auc, auc_low, auc_high, tpr@FPR, epsilon, share or flagged (default: auc)"
    )
    report_parser.add_argument("--redact", action="store_true", help="remove record IDs and detected identifiers")
    report_parser.add_argument("--pattern", metavar="REGEX", action="append", help="also redact each match; repeatable")
    report_parser.add_argument("--ner_model", metavar="MODEL", help="also redact the names that this model finds")
    for flag in ("show_texts", "trust_remote_code"):
        report_parser.add_argument(
            f"--{flag}", action="store_true", help=get_option_fields(AuditSettings)[flag].metadata["help"]
        )
    _add_subcommand(subparsers, "list", "the installed attacks and model families, with their options", (), ())
    _add_subcommand(subparsers, "demo", "fine-tune a small model, audit it and extract its secrets", (), ["out"])

    is_hosted = bool(argv) and argv[0].endswith(".py")
    namespace, unknown_arguments = parser.parse_known_args(["run", *argv[1:]] if is_hosted else argv)
    arguments = vars(namespace)
    if "fail_above" in arguments:
        arguments["fail_above"] = ",".join(arguments["fail_above"])
    if is_hosted and "config" not in arguments:
        run_parser.error("a hosted run needs --config")
    if "config" in arguments and arguments["command"] == "sweep":
        return arguments | {"mimir_flags": unknown_arguments}
    if "config" in arguments:
        return arguments | {
            "command": "run_config",
            "mimir_flags": unknown_arguments,
            "run_py": argv[0] if is_hosted else None,
        }
    if unknown_arguments:
        subparsers.choices[arguments["command"]].error(
            f"unrecognized arguments: {format_unknown_arguments(unknown_arguments)}"
        )
    return arguments | ({"command": "list_installed"} if arguments["command"] == "list" else {})
