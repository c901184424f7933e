"""Parses MIMIR's config file and override flags without importing MIMIR. A config is a dict with every field."""

import argparse
import json
import logging
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn

lazy import yaml

from mimir_dlm_plugin.core.errors import AuditError, format_choices, format_unknown_arguments
from mimir_dlm_plugin.core.options import convert_value
from mimir_dlm_plugin.utils.json_values import check_nesting

log = logging.getLogger("mimir_dlm")
Config = dict[str, Any]
# Field -> (type, default), in MIMIR's saved order. A type in brackets is a list of that type.
Fields = dict[str, tuple[Any, Any]]

_TOP_LEVEL_FIELDS: Fields = {
    "experiment_name": (str, None),
    "base_model": (str, None),
    "dataset_member": (str, None),
    "dataset_nonmember": (str, None),
    "output_name": (str, None),
    "dataset_nonmember_other_sources": ([str], None),
    "pretokenized": (bool, False),
    "revision": (str, None),
    "presampled_dataset_member": (str, None),
    "presampled_dataset_nonmember": (str, None),
    "token_frequency_map": (str, None),
    "dataset_key": (str, None),
    "specific_source": (str, None),
    "full_doc": (bool, False),
    "max_substrs": (int, 20),
    "dump_cache": (bool, False),
    "load_from_cache": (bool, False),
    "load_from_hf": (bool, True),
    "blackbox_attacks": ([str], None),
    "tokenization_attack": (bool, False),
    "quantile_attack": (bool, False),
    "n_samples": (int, 200),
    "max_tokens": (int, 512),
    "max_data": (int, 5000),
    "min_words": (int, 100),
    "max_words": (int, 200),
    "max_words_cutoff": (bool, True),
    "batch_size": (int, 50),
    "chunk_size": (int, 20),
    "scoring_model_name": (str, None),
    "top_k": (int, 40),
    "do_top_k": (bool, False),
    "top_p": (float, 0.96),
    "do_top_p": (bool, False),
    "pre_perturb_pct": (float, 0.0),
    "pre_perturb_span_length": (int, 5),
    "tok_by_tok": (bool, False),
    "fpr_list": ([float], [0.001, 0.01]),
    "random_seed": (int, 0),
}
_FIELDS_BY_SECTION: dict[str, Fields] = {
    "ref_config": {"models": ([str], [])},
    "recall_config": {"num_shots": (int, 1)},
    "neighborhood_config": {
        "model": (str, None),
        "n_perturbation_list": ([int], [1, 10]),
        "dump_cache": (bool, False),
        "load_from_cache": (bool, False),
        "original_tokenization_swap": (bool, True),
        "pct_swap_bert": (float, 0.05),
        "neighbor_strategy": (str, "deterministic"),
        "span_length": (int, 2),
        "random_fills_tokens": (bool, False),
        "random_fills": (bool, False),
        "pct_words_masked": (float, 0.3),
        "buffer_size": (int, 1),
        "top_p": (float, 1.0),
        "max_tries": (int, 100),
        "ceil_pct": (bool, False),
    },
    "env_config": {
        "cache_dir": (str, None),
        "data_source": (str, None),
        "device": (str, "cuda:0"),
        "device_map": (str, None),
        "device_aux": (str, "cuda:1"),
        "compile": (bool, True),
        "int8": (bool, False),
        "half": (bool, False),
        "results": (str, "results"),
        "tmp_results": (str, "tmp_results"),
    },
    "openai_config": {"key": (str, None), "model": (str, None)},
}
# MIMIR has dropped these, but its shipped configs and scripts still have them.
_RETIRED_FIELDS = ("extraction_config",)
_RETIRED_FLAGS = ("--baselines_only", "--special_mia", "--skip_baselines")
_MAX_CONFIG_BYTES = 2**20


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_CONFIG_BYTES + 1)
        if len(content) > _MAX_CONFIG_BYTES:
            raise AuditError(f"The config {path} is larger than {_MAX_CONFIG_BYTES:,} bytes, which is the limit.")
        mapping = yaml.safe_load(content) if path.suffix.lower() in (".yaml", ".yml") else json.loads(content)
    except OSError as error:
        raise AuditError(f"Could not read the config {path}: {error.strerror}.") from error
    except RecursionError:
        raise AuditError(f"The config {path} is nested too deeply.") from None
    except (ValueError, yaml.YAMLError) as error:
        # YAML's message quotes the line, which may contain an API key.
        mark = getattr(error, "problem_mark", None)
        description = f"{error.problem}: line {mark.line + 1}" if mark and hasattr(error, "problem") else error
        raise AuditError(f"The config {path} does not parse: {description}.") from None
    check_nesting(mapping, f"The config {path}", _MAX_CONFIG_BYTES)
    if not isinstance(mapping, dict):
        raise AuditError(f"The config {path} must contain an object of fields, not a {type(mapping).__name__}.")
    return mapping


def read_config(path: Path, flags: Sequence[str] = (), extra_fields: Collection[str] = ()) -> Config:
    """`extra_fields` are the fields that a hosted checkout defines in addition to upstream MIMIR's."""
    raw_config = read_mapping(path)
    for name in raw_config:
        if name not in (*_TOP_LEVEL_FIELDS, *_FIELDS_BY_SECTION, *_RETIRED_FIELDS, *extra_fields):
            raise AuditError(
                f"The config {path} has an unknown field {name!r}. "
                f"{format_choices(str(name), [*_TOP_LEVEL_FIELDS, *_FIELDS_BY_SECTION])}"
            )
    raw_config["env_config"] = raw_config.get("env_config") or {}
    for name in _FIELDS_BY_SECTION:
        if not isinstance(raw_config.get(name), dict | None):
            raise AuditError(f"{name} in {path} must be an object of fields, not a {type(raw_config[name]).__name__}.")
    if "model" in (raw_config.get("ref_config") or {}):
        raw_config["ref_config"].setdefault("models", [raw_config["ref_config"].pop("model")])
    for (section, name), value in _parse_flags(flags).items():
        if section:
            raw_config[section] = (raw_config.get(section) or {}) | {name: value}
        else:
            raw_config[name] = value
    config = _apply_defaults(raw_config, _TOP_LEVEL_FIELDS, "")
    for section, fields in _FIELDS_BY_SECTION.items():
        config[section] = (
            None if raw_config.get(section) is None else _apply_defaults(raw_config[section], fields, f"{section}.")
        )
        for name in (raw_config.get(section) or {}).keys() - fields.keys():
            log.warning("Ignoring the unknown field %s.%s, as MIMIR does.", section, name)
    config["experiment_name"] = config["experiment_name"] or path.stem
    if config["blackbox_attacks"] is not None:
        config["blackbox_attacks"] = [
            name for attack_list in config["blackbox_attacks"] for name in _split_attack_names(attack_list)
        ]
    return config | {name: raw_config[name] for name in extra_fields if name in raw_config and name not in config}


def create_default_config() -> Config:
    sections = dict.fromkeys(_FIELDS_BY_SECTION) | {
        "env_config": _apply_defaults({}, _FIELDS_BY_SECTION["env_config"], "")
    }
    return _apply_defaults({}, _TOP_LEVEL_FIELDS, "") | sections


def _split_attack_names(attack_list: str) -> list[str]:
    """Split a joined list: two of MIMIR's scripts write loss+ref+zlib+min_k."""
    return [attack_list] if ":" in attack_list else re.findall(r"[^+,\s]+(?:\+\+(?![^+,]))?", attack_list)


def _apply_defaults(values: dict[str, Any], fields: Fields, prefix: str) -> Config:
    config = {}
    for name, (field_type, default) in fields.items():
        value = values.get(name, default)
        if value is None or value == "None":
            config[name] = False if field_type is bool else (None if field_type is str else default)
        elif isinstance(field_type, list):
            config[name] = [
                convert_value(item, field_type[0], prefix + name)
                for item in (value if isinstance(value, list) else [value])
            ]
        else:
            config[name] = convert_value(
                json.dumps(value) if isinstance(value, dict) else value, field_type, prefix + name
            )
    return config


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise AuditError(
            f"{message[0].upper()}{message[1:]}. A flag must be a mimir-dlm option (see --help) or the name of a MIMIR "
            "field."
        )


def _parse_flags(flags: Sequence[str]) -> dict[tuple[str, str], Any]:
    parser = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    section_field_names = [name for fields in _FIELDS_BY_SECTION.values() for name in fields]
    for section, fields in {"": _TOP_LEVEL_FIELDS, **_FIELDS_BY_SECTION}.items():
        for name, (field_type, _) in fields.items():
            needs_section_prefix = section and (name in _TOP_LEVEL_FIELDS or section_field_names.count(name) > 1)
            # As in MIMIR, a boolean flag with no value means null, which acts as false.
            nargs = "*" if isinstance(field_type, list) else "?" if field_type is bool else None
            parser.add_argument(
                f"--{section}.{name}" if needs_section_prefix else f"--{name}", dest=f"{section}/{name}", nargs=nargs
            )
    for flag in _RETIRED_FLAGS:
        parser.add_argument(flag, dest="retired", nargs="?")
    namespace, unknown_arguments = parser.parse_known_args(flags)
    if unknown_arguments:
        parser.error(f"unrecognized arguments: {format_unknown_arguments(unknown_arguments)}")
    parsed = vars(namespace)
    if "retired" in parsed:
        del parsed["retired"]
        log.warning("Ignoring %s, which MIMIR no longer has.", " and ".join(set(flags) & set(_RETIRED_FLAGS)))
    return {(key.partition("/")[0], key.partition("/")[2]): value for key, value in parsed.items()}


def validate_supported_fields(config: Config) -> None:
    """Raise an error that names the first missing, unsupported or invalid field."""
    for name in ("base_model", "dataset_member", "dataset_nonmember"):
        if not config[name]:
            raise AuditError(f"The config has no {name}. Add it, or pass --{name}.")
    for name, reason in {
        "openai_config": "an API model returns no logits (it fails in MIMIR too)",
        "scoring_model_name": "with it, MIMIR mixes two models' scores. Set base_model to that model",
        "dataset_nonmember_other_sources": "MIMIR crashes on it too. Make one run for each source",
        "pre_perturb_pct": "MIMIR crashes on it too. Perturb the texts beforehand",
        "tok_by_tok": "MIMIR crashes on it too. Use --max_length to audit prefixes",
    }.items():
        if config[name]:
            raise AuditError(f"The config field {name} is not supported: {reason}. Remove the field.")
    if config["dump_cache"] and (config["load_from_cache"] or config["load_from_hf"]):
        raise AuditError("dump_cache needs both load_from_cache and load_from_hf to be false.")
    if config["pretokenized"] and config["full_doc"]:
        raise AuditError("pretokenized and full_doc cannot be combined.")
    for name in ("n_samples", "max_data", "max_words", "max_substrs"):
        if config[name] < 1:
            raise AuditError(f"{name} must be at least 1, not {config[name]}.")
    if not all(0 <= fpr <= 1 for fpr in config["fpr_list"]):
        raise AuditError(f"fpr_list must contain rates from 0 to 1, not {config['fpr_list']}.")


def get_source_slug(source: str) -> str:
    return source.lower().replace(" ", "_").replace("-", "_")


def get_cache_directory(config: Config) -> str | None:
    return config["env_config"]["cache_dir"] or os.environ.get("MIMIR_CACHE_PATH")


def get_results_directory(config: Config, variant: str = "") -> Path:
    """Return MIMIR's results path. `variant` distinguishes runs that would otherwise have the same path."""
    model = config["base_model"].replace("/", "_") + (f"@{variant}" if variant else "")
    source = get_source_slug(config["specific_source"] or "")
    return Path(config["env_config"]["results"] or "results").expanduser() / config["experiment_name"] / model / source
