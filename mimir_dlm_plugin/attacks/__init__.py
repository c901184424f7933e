"""The built-in attacks, one per module."""

import importlib

from mimir_dlm_plugin.core.hooks import Register, hookimpl

_CLASS_NAME_BY_MODULE = {
    "update": "Update",
    "rarity": "Rarity",
    "sama": "Sama",
    "trajectory": "Trajectory",
    "loss": "Loss",
    "ref": "Ref",
    "zlib": "Zlib",
    "min_k": "MinK",
    "min_k_plus_plus": "MinKPlusPlus",
    "recall": "ReCaLL",
    "con_recall": "ConReCaLL",
    "gradnorm": "GradNorm",
    "dc_pdd": "DcPdd",
    "lowercase": "Lowercase",
    "neighbours": "Neighbours",
    "bow": "BagOfWords",
    "secmi": "SecMI",
    "pia": "PIA",
    "its": "ITS",
    "jump": "Jump",
    "qskew": "QSkew",
    "wbc": "WBC",
    "ez": "ErrorZone",
    "ht": "HardTokens",
    "informia": "InfoRMIA",
    "diana": "Diana",
    "lira": "LiRA",
    "rmia": "RMIA",
}


@hookimpl
def register_attacks(register: Register) -> None:
    for module_name, class_name in _CLASS_NAME_BY_MODULE.items():
        register(getattr(importlib.import_module(f"{__name__}.{module_name}"), class_name))
