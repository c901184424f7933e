"""Parses the YAML config of SAMA's released code into one audit per data set."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.options import convert_value
from mimir_dlm_plugin.core.texts import MEMBER, NONMEMBER, Texts
from mimir_dlm_plugin.data.sources import LABELLED, read_texts
from mimir_dlm_plugin.mimir_io.datasets import SPLIT_BY_SIDE
from mimir_dlm_plugin.mimir_io.hub import download_hub_file
from mimir_dlm_plugin.runs.specs import Spec, parse_spec
from mimir_dlm_plugin.settings import ColumnSettings
from mimir_dlm_plugin.utils.files import sanitize_filename

log = logging.getLogger("mimir_dlm")
_SAMA_OPTIONS = ("steps", "subset_size", "num_subsets", "min_mask_frac", "max_mask_frac", "l_schedule")
# The released class's defaults, which are not the paper's.
_RELEASED_DEFAULTS = {"variant": "released", "steps": 4, "subset_size": 8}
_ATTACK_BY_MODULE = {
    "ratio": "ref",
    "mink": "min_k",
    "minkpp": "min_k++",
    "neighbor": "ne",
    "bows": "bow",
    "conrecall": "con_recall",
}
# These keys apply to the whole run, or control batching, sampling and reporting in the authors' code.
_NON_OPTION_KEYS = {
    *("module", "reference_model_path", "reference_device", "max_length", "seed"),
    *("batch_size", "mc_num", "save_metadata", "metadata_dir", "hf_token"),
}


@dataclass(frozen=True)
class SamaExperiment:
    target: str
    references: list[str]
    specs: list[Spec]
    settings: dict[str, Any]
    datasets: dict[str, Texts]


def is_sama_config(content: dict[str, Any]) -> bool:
    return isinstance(content.get("global"), dict)


def read_sama_config(content: dict[str, Any], base_directory: Path, target: str | None) -> SamaExperiment:
    """`target`, from --base_model, replaces the config's."""
    global_section = content["global"]
    attack_sections = {str(name): section for name, section in content.items() if name != "global"}

    def resolve_path(path: Any) -> str:
        uses_base_directory = convert_value(
            global_section.get("load_from_base_dir") or False, bool, "load_from_base_dir"
        )
        return (
            str(base_directory / path)
            if uses_base_directory and ((base_directory / path).exists() or path.startswith("."))
            else path
        )

    if not (target or global_section.get("target_model")) or not isinstance(global_section.get("datasets"), list):
        raise AuditError("A SAMA config needs global.target_model and a list global.datasets.")
    specs = [_parse_attack_section(name, section, global_section) for name, section in attack_sections.items()]
    settings = {
        "random_seed": _get_common_value("seed", global_section, attack_sections, 42),
        "max_length": _get_common_value("max_length", global_section, attack_sections, 512),
    }
    if str(global_section.get("device", "cuda")) != "cuda":
        settings["device"] = global_section["device"]
    model = target or resolve_path(global_section["target_model"])
    if not target and global_section.get("tokenizer") not in (None, global_section["target_model"]):
        settings["tokenizer"] = resolve_path(global_section["tokenizer"])
    if global_section.get("lora_adapter_path"):
        settings["lora_base"], model = model, resolve_path(global_section["lora_adapter_path"])
    reference_paths = [(section | global_section).get("reference_model_path") for section in attack_sections.values()]
    datasets: dict[str, Texts] = {}
    for dataset_config in global_section["datasets"]:
        name, texts = _read_dataset(dataset_config, resolve_path)
        name = sanitize_filename(name)
        if name in datasets:
            name = f"{name}-{len(datasets) + 1}"
        datasets[name] = _sample_texts(
            texts, global_section.get("test_samples"), convert_value(settings["random_seed"], int, "seed")
        )
    return SamaExperiment(model, list(dict.fromkeys(filter(None, reference_paths))), specs, settings, datasets)


def _get_common_value(name: str, global_section: dict[str, Any], attack_sections: dict[str, Any], default: int) -> Any:
    """Return the value of `name` that all attacks share. As in the authors' code, a global value overrides theirs."""
    values = {(section | global_section).get(name) for section in attack_sections.values()} - {None}
    if len(values) > 1:
        raise AuditError(
            f"The attacks in the SAMA config differ in {name}, but a run accepts one value. Set global.{name}."
        )
    return values.pop() if values else global_section.get(name, default)


def _parse_attack_section(name: str, section: Any, global_section: dict[str, Any]) -> Spec:
    if not isinstance(section, dict) or "module" not in section:
        raise AuditError(f"{name} in the SAMA config must be an attack: an object with a `module` field.")
    module = str(section["module"]).lower()
    options = {option: value for option, value in section.items() if option not in _NON_OPTION_KEYS}
    if module == "sama":
        options = (
            _RELEASED_DEFAULTS
            | options
            | {option: global_section[option] for option in _SAMA_OPTIONS if option in global_section}
        )
    if module == "ratio":
        options["ratio"] = True
    option_text = ",".join(f"{option.removeprefix('l_')}={value}" for option, value in options.items())
    return replace(
        parse_spec(f"{_ATTACK_BY_MODULE.get(module, module)}:{option_text}"), key=sanitize_filename(name).lower()
    )


def _read_dataset(dataset_config: Any, resolve_path: Callable[[Any], str]) -> tuple[str, Texts]:
    keys = set(dataset_config) if isinstance(dataset_config, dict) else set()
    sources: dict[str, Any]
    if {"json_train_path", "json_test_path"} <= keys:
        sources = {
            MEMBER: resolve_path(dataset_config["json_train_path"]),
            NONMEMBER: resolve_path(dataset_config["json_test_path"]),
        }
        name = Path(sources[MEMBER]).absolute().parent.name or "texts"
    elif {"mimir_name", "split"} <= keys:
        name = f"{dataset_config['mimir_name']}_{dataset_config['split']}"
        sources = {
            side: download_hub_file(f"the_pile_{name}", split, "", None) for side, split in SPLIT_BY_SIDE.items()
        }
    elif {"name", "split"} <= keys:
        name = f"{dataset_config['name']}_{dataset_config['split']}"
        config = f":{dataset_config['config_name']}" if dataset_config.get("config_name") else ""
        sources = {LABELLED: f"{dataset_config['name']}{config}@{dataset_config['split']}"}
    else:
        raise AuditError(
            "Each SAMA data set needs json_train_path and json_test_path, or a split and mimir_name or name."
        )
    return name, read_texts(sources, ColumnSettings())


def _sample_texts(texts: Texts, sample_count: Any, seed: int) -> Texts:
    if not sample_count or not 0 < convert_value(sample_count, int, "test_samples") < len(texts.records):
        return texts
    sampled_indices = np.sort(np.random.default_rng(seed).permutation(len(texts.records))[: int(sample_count)])
    records = [texts.records[index] for index in sampled_indices]
    if len({record.side for record in records}) < 2:
        raise AuditError(
            f"test_samples={sample_count} selects texts of one side only; both are required. Increase test_samples."
        )
    log.info("test_samples keeps %d of the %d texts.", len(records), len(texts.records))
    return Texts(records, {"kind": "sample"})
