"""The registry of attacks, extraction methods and adapters. All load through one entry-point group."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import pluggy

from mimir_dlm_plugin.adapter import Adapter
from mimir_dlm_plugin.core.attack import Attack
from mimir_dlm_plugin.core.errors import AuditError, format_choices, summarize_exception
from mimir_dlm_plugin.core.extraction import ExtractionMethod
from mimir_dlm_plugin.core.hooks import GROUP, Register, hookspec
from mimir_dlm_plugin.core.traits import Hints
lazy from mimir_dlm_plugin.registry.mimir_wrapper import wrap_mimir_attack


class _Hooks:
    @hookspec
    def register_attacks(self, register: Register) -> None:
        """Call `register(AttackClass)` for each attack, or `register(MimirAttackClass, name="...")`."""

    @hookspec
    def register_adapters(self, register: Register) -> None:
        """Call `register(AdapterClass)` for each model family."""

    @hookspec
    def register_extraction_methods(self, register: Register) -> None:
        """Call `register(ExtractionMethodClass)` for each extraction method."""


@dataclass
class Registry:
    attacks: dict[str, type[Attack]] = field(default_factory=dict)
    adapters: dict[str, type[Adapter]] = field(default_factory=dict)
    extraction_methods: dict[str, type[ExtractionMethod]] = field(default_factory=dict)
    distributions: dict[tuple[str, str], str] = field(default_factory=dict)
    """("attack", "adapter" or "method", name) -> the distribution that provides it."""
    failures: dict[str, str] = field(default_factory=dict)
    """Plugin name -> the error that prevented it from loading."""

    def add(self, cls: Any, name: str, distribution: str) -> None:
        plugin_type = "adapter" if issubclass(cls, Adapter) else "attack" if issubclass(cls, Attack) else "method"
        if (plugin_type, name) in self.distributions:
            raise AuditError(
                f"The {plugin_type} {name!r} is registered twice, by {self.distributions[plugin_type, name]} and by "
                f"{distribution}. Uninstall one distribution, or rename its {plugin_type}."
            )
        self.distributions[plugin_type, name] = distribution
        if issubclass(cls, Adapter):
            self.adapters[name] = cls
        elif issubclass(cls, Attack):
            self.attacks[name] = cls
        else:
            self.extraction_methods[name] = cls

    def get_extraction_method(self, name: str) -> type[ExtractionMethod]:
        if name not in self.extraction_methods:
            choices = format_choices(name, self.extraction_methods)
            raise AuditError(f"There is no extraction method named {name!r}. {choices}{self._format_failures()}")
        return self.extraction_methods[name]

    def get_attack(self, name: str) -> type[Attack]:
        if name not in self.attacks:
            raise AuditError(
                f"There is no attack named {name!r}. {format_choices(name, self.attacks)}{self._format_failures()}"
            )
        return self.attacks[name]

    def create_adapter(self, config: Mapping[str, Any], hints: Hints) -> Adapter:
        for is_general in (False, True):
            matching_classes = [
                cls for cls in self.adapters.values() if cls.general is is_general and cls.recognises(config, hints)
            ]
            if len(matching_classes) > 1:
                names = " and ".join(
                    f"{cls.name} ({self.distributions['adapter', cls.name]})" for cls in matching_classes
                )
                raise AuditError(
                    f"The adapters {names} all match model_type {config.get('model_type')!r}. Uninstall all but one."
                )
            if matching_classes:
                return matching_classes[0](config, hints)
        raise AuditError(
            f"No adapter supports model_type {config.get('model_type')!r}; `mimir-dlm list` shows the supported "
            "families. To run the checkpoint's custom code, pass --trust_remote_code and, for a masked model, "
            f"--mask_token_id and, if required, --shift_logits.{self._format_failures()}"
        )

    def _format_failures(self) -> str:
        return "".join(
            f"\nThe plugin {name} failed to load: {error_message}" for name, error_message in self.failures.items()
        )


def _load_plugin_classes(entry_point: metadata.EntryPoint) -> list[tuple[type, str]]:
    """Return the (class, name) pairs of an entry point, which refers to either a class or a module with hooks."""
    plugin_classes: list[tuple[type, str]] = []

    def register(cls: type, name: str | None = None) -> None:
        if not issubclass(cls, Attack | Adapter | ExtractionMethod):
            cls = wrap_mimir_attack(cls, name or entry_point.name)
        plugin_classes.append((cls, cls.name))

    plugin = entry_point.load()
    if isinstance(plugin, type):
        register(plugin)
        return plugin_classes
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(_Hooks)
    manager.register(plugin)
    manager.check_pending()
    manager.hook.register_attacks(register=register)
    manager.hook.register_adapters(register=register)
    manager.hook.register_extraction_methods(register=register)
    if not plugin_classes:
        raise TypeError(
            f"The plugin {entry_point.value} registers no class. Decorate its register_attacks with @hookimpl."
        )
    return plugin_classes


@functools.cache
def load_registry() -> Registry:
    registry = Registry()
    for entry_point in metadata.entry_points(group=GROUP):
        distribution = entry_point.dist.name if entry_point.dist else entry_point.value
        try:
            plugin_classes = _load_plugin_classes(entry_point)
        except Exception as error:
            registry.failures[f"{entry_point.name} ({distribution})"] = summarize_exception(error)
            continue
        for cls, name in plugin_classes:
            registry.add(cls, name, distribution)
    return registry
