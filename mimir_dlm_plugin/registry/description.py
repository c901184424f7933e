"""Describes the code that computed a plugin's result, for run.json."""

import sys
from importlib import metadata

from mimir_dlm_plugin.core import plugin_code
from mimir_dlm_plugin.core.attack import Attack
from mimir_dlm_plugin.core.plugin_code import PluginDescription
from mimir_dlm_plugin.registry import load_registry


def describe_plugin(attack_class: type[Attack]) -> PluginDescription | None:
    """Return None for a built-in attack."""
    cls = getattr(attack_class, "wrapped_class", attack_class)
    if plugin_code.is_built_in(cls):
        return None
    registry, distribution = load_registry(), plugin_code.find_distribution(cls.__module__)
    if distribution is None and registry.attacks.get(attack_class.name) is attack_class:
        # The RECORD of an editable install does not list its modules.
        distribution = next(
            iter(metadata.distributions(name=registry.distributions["attack", attack_class.name])), None
        )
    module_version = getattr(sys.modules.get(cls.__module__.partition(".")[0]), "__version__", None)
    return {
        "class_path": f"{cls.__module__}:{cls.__qualname__}",
        "distribution": distribution.name if distribution else None,
        "version": distribution.version if distribution else module_version and str(module_version),
        "code_sha256": None if plugin_code.get_cache_salt(cls) else plugin_code.record_definition(cls),
    }
