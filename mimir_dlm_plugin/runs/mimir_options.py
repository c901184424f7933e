"""Translates a MIMIR config into audit settings and attack specs."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

lazy import torch

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.mimir_io.config import Config, get_cache_directory
from mimir_dlm_plugin.runs.specs import Spec, parse_spec, parse_specs, split_spec
lazy from mimir_dlm_plugin.utils.devices import is_device_available
lazy from mimir_dlm_plugin.utils.distributed import is_distributed

log = logging.getLogger("mimir_dlm")
_FILLER_MODELS = {
    "bert": "google-bert/bert-base-uncased",
    "distilbert": "distilbert/distilbert-base-uncased",
    "roberta": "FacebookAI/roberta-base",
}


def get_config_settings(config: Config) -> dict[str, Any]:
    env_config = config["env_config"]
    device, reference_device = env_config["device"], env_config["device_aux"]
    # MIMIR's defaults assume two GPUs. With fewer, or with one process per GPU, the models share a device.
    if device in ("cuda", "cuda:0") and not is_device_available(torch.device(device)):
        log.info("No GPU is available, so the run uses the CPU.")
        device = "cpu"
    is_default_device = reference_device in ("cuda", "cuda:0", "cuda:1")
    if (
        is_distributed()
        or reference_device == device
        or (
            is_default_device
            and (device == "cpu" or env_config["device_map"] or not is_device_available(torch.device(reference_device)))
        )
    ):
        reference_device = None
    return {
        "random_seed": config["random_seed"],
        "revision": config["revision"],
        "device": device,
        "ref_device": reference_device,
        "device_map": env_config["device_map"],
        "cache_dir": get_cache_directory(config),
        "save_texts": True,
    }


def get_config_specs(config: Config, attacks: Sequence[Any]) -> list[Spec]:
    """Parse `attacks`, applying the options from their sections of `config`."""
    specs: list[Spec] = []
    for attack in attacks:
        name = split_spec(attack)[0] if isinstance(attack, str) else None
        if name in ("recall", "con_recall") and config["recall_config"]:
            specs.append(parse_spec(attack, config["recall_config"]))
        elif attack == "ne" and config["neighborhood_config"]:
            config_options = _get_neighbour_options(config["neighborhood_config"])
            for count in config["neighborhood_config"]["n_perturbation_list"]:
                specs.append(replace(parse_spec(attack, config_options | {"count": count}), key=f"ne-{count}"))
        else:
            specs.append(parse_spec(attack))
    return parse_specs(specs)


def get_attack_names(config: Config, added: Sequence[str | Spec]) -> list[str | Spec]:
    """Return `loss` (MIMIR always runs it), the config's attacks and `added`; or [] to select the default attacks."""
    if config["blackbox_attacks"] is None and not added:
        return []
    return list(dict.fromkeys(["loss", *(config["blackbox_attacks"] or ()), *added]))


def uses_cached_neighbours(config: Config, attacks: Sequence[Any]) -> bool:
    return "ne" in attacks and bool((config["neighborhood_config"] or {}).get("load_from_cache"))


def _get_neighbour_options(section: Config) -> dict[str, Any]:
    if section["load_from_cache"]:
        return {"filler": "none"}
    for name, is_supported in (
        ("dump_cache", not section["dump_cache"]),
        ("model", section["model"] in _FILLER_MODELS),
        ("original_tokenization_swap", section["original_tokenization_swap"]),
        ("neighbor_strategy", section["neighbor_strategy"] in ("deterministic", "random")),
    ):
        if not is_supported:
            raise AuditError(
                f"neighborhood_config.{name}={section[name]} is supported only by MIMIR's neighbour generator. "
                "Host MIMIR's run.py with a left-to-right model, or set neighborhood_config.load_from_cache."
            )
    swap_fraction = section["pct_swap_bert"] if section["neighbor_strategy"] == "random" else 0
    return {"filler": _FILLER_MODELS[section["model"]], "swap": swap_fraction}
