"""Formats the output of `mimir-dlm list`."""

import inspect
from collections.abc import Iterator

from mimir_dlm_plugin.core.options import get_option_fields
from mimir_dlm_plugin.registry import load_registry

_BUILTIN_DISTRIBUTION = "mimir-dlm-plugin"


def describe_installed() -> str:
    registry = load_registry()

    def format_heading(plugin_type: str, name: str, plugin_class: type) -> str:
        summary = inspect.cleandoc(plugin_class.__doc__ or "").partition("\n")[0]
        distribution = registry.distributions[plugin_type, name]
        return f"  {name:<12} {summary}" + (
            "" if distribution.replace("_", "-") == _BUILTIN_DISTRIBUTION else f" [{distribution}]"
        )

    lines = ["Attacks, as --attack NAME or NAME:OPTION=VALUE,OPTION=VALUE"]
    for name, attack in registry.attacks.items():
        # Skip __init__, which fails if an option is required. The class attributes are the default options.
        access = object.__new__(attack).get_access()
        lines.append(f"{format_heading('attack', name, attack)} (access: {access})")
        lines += _format_options(attack)
    lines += ["", "Extraction methods, as --method NAME:OPTION=VALUE"]
    for name, method in registry.extraction_methods.items():
        lines += [format_heading("method", name, method), *_format_options(method)]
    lines += ["", "Model families, recognised by their config.json"]
    lines += [format_heading("adapter", name, adapter) for name, adapter in registry.adapters.items()]
    if registry.failures:
        lines += [
            "",
            "Plugins that failed to load",
            *(f"  {name}: {reason}" for name, reason in registry.failures.items()),
        ]
    return "\n".join(lines)


def _format_options(plugin_class: type) -> Iterator[str]:
    for option, field in get_option_fields(plugin_class).items():
        default = str(field.default).lower() if isinstance(field.default, bool) else field.default
        choices = " or ".join(field.metadata.get("choices", ()))
        help_text = field.metadata.get("help", "") + (f" ({choices})" if choices else "")
        yield f"      {f'{option}={default}':<22} {help_text}".rstrip()
