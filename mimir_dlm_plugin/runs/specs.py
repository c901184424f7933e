"""Parses an attack spec, such as `sama:steps=4,subset_size=8`, into an attack and its result key."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, replace
from pathlib import Path
from typing import Any

from mimir_dlm_plugin import registry
from mimir_dlm_plugin.classifiers import estimators
from mimir_dlm_plugin.classifiers.storage import ShadowFile, get_feature_options
from mimir_dlm_plugin.core.attack import Attack, LearnedAttack
from mimir_dlm_plugin.core.errors import AuditError, format_choices
from mimir_dlm_plugin.core.options import get_option_fields, get_option_values
from mimir_dlm_plugin.core.plugin_code import get_cache_salt
from mimir_dlm_plugin.registry.importing import import_class, parse_class_path, validate_plugin_class
from mimir_dlm_plugin.utils.files import sanitize_filename
lazy from mimir_dlm_plugin.registry.mimir_wrapper import wrap_mimir_attack

DEFAULT_ATTACKS = ("update", "rarity", "loss", "ref", "sama")
_MAX_SUFFIX_LENGTH = 64


@dataclass(frozen=True)
class Spec:
    attack: Attack
    key: str
    shadow: ShadowFile | None = None


type AttackSource = str | Attack | type[Attack] | Spec


def split_spec(text: str) -> tuple[str, dict[str, str]]:
    """Return the name of an installed attack, and its options."""
    if class_path := parse_class_path(text, registry.load_registry().attacks):
        raise AuditError(
            f"The attack {class_path} names a module, which a config or a stored run may not import. If you trust its "
            f"code, remove it there and pass --attack {class_path}."
        )
    name, _, option_text = (part.strip() for part in text.partition(":"))
    return name, parse_options(option_text, f"--attack {text}")


def parse_options(option_text: str, argument: str) -> dict[str, str]:
    options: dict[str, str] = {}
    # A comma inside a path is not followed by "name=".
    for part in re.split(r",(?=\s*\w+\s*=)", option_text.rstrip(",")) if option_text else ():
        option, separator, value = (token.strip() for token in part.partition("="))
        if not separator or option in options:
            raise AuditError(
                f"Cannot parse {argument}. Expected name:option=value,option=value, with each option at most once."
            )
        options[option] = value
    return options


def create_plugin[T](cls: type[T], options: Mapping[str, Any], label: str) -> T:
    """Instantiate an attack or an extraction method. `label` names it in errors."""
    validate_plugin_class(cls)
    fields = get_option_fields(cls)
    for option in options:
        if option not in fields:
            raise AuditError(f"The {label} has no option {option!r}. {format_choices(option, fields)}")
    for option, field in fields.items():
        if field.init and option not in options and field.default is field.default_factory is MISSING:
            raise AuditError(f"The {label} has no default for the option {option!r}. Pass {option}=VALUE.")
    return cls(**options)


def import_spec[T](source: T) -> T | Spec:
    """Resolve `module:Class[:options]`, and return any other source unchanged.

    This runs the module's code, so `source` must be the user's own argument and never the content of a file.
    """
    installed_attacks = registry.load_registry().attacks
    if not isinstance(source, str) or not (class_path := parse_class_path(source, installed_attacks)):
        return source
    options = parse_options(class_path.option_text, f"--attack {source}")
    cls = import_class(class_path)
    if not issubclass(cls, Attack):
        if not callable(getattr(cls, "attack", None)):
            raise AuditError(f"{class_path} must subclass mimir_dlm_plugin.Attack, or define MIMIR's attack() method.")
        cls = wrap_mimir_attack(cls, cls.__name__.lower())
    attack = create_plugin(cls, options, f"attack {class_path}")
    installed_class = installed_attacks.get(attack.name, cls)
    if (installed_class.__module__, installed_class.__qualname__) != (cls.__module__, cls.__qualname__):
        raise AuditError(
            f"{class_path} has the name {attack.name!r} of an installed attack, so their results would have one key. "
            "Set another `name` in the class."
        )
    return _create_spec(attack, options)


def parse_spec(source: AttackSource, config_options: Mapping[str, Any] | None = None) -> Spec:
    """Never imports a module. `config_options` come from a config file and are not part of the result key."""
    if isinstance(source, Spec):
        return source
    if isinstance(source, str):
        name, options = split_spec(source)
        attack_class = registry.load_registry().get_attack(name)
        return _create_spec(
            create_plugin(attack_class, {**(config_options or {}), **options}, f"attack {name}"), options
        )
    if isinstance(source, type) and issubclass(source, Attack):
        source = create_plugin(source, {}, f"attack {source.__name__}")
    if not isinstance(source, Attack):
        raise AuditError(f"An attack must be a string, an Attack or an Attack subclass, not a {type(source).__name__}.")
    fields = get_option_fields(source)
    return _create_spec(
        source, [name for name, value in get_option_values(source).items() if value != fields[name].default]
    )


def _create_spec(attack: Attack, option_names: Iterable[str]) -> Spec:
    """The result key includes the options in `option_names`."""
    options = {name: getattr(attack, name) for name in option_names}
    spec = Spec(attack, _build_result_key(attack.name, options, get_option_fields(attack)))
    if not isinstance(attack, LearnedAttack):
        return spec
    if attack.classifier in estimators.CLASSIFIER_TYPES:
        estimators.check_installed(attack.classifier)
        return spec
    shadow = ShadowFile.read(Path(attack.classifier).expanduser())
    saved_classifier = shadow.find(attack.name, options)
    estimators.check_installed(saved_classifier.classifier.kind)
    return Spec(replace(attack, **get_feature_options(saved_classifier.options)), spec.key, shadow)


def parse_specs(sources: Iterable[AttackSource]) -> list[Spec]:
    """Parse the user's own arguments, which may import a module. Use `parse_spec` for an attack that a file names."""
    # Every command starts here, and a plugin's files may have been edited since the previous one.
    get_cache_salt.cache_clear()
    specs: dict[str, Spec] = {}
    for spec in (parse_spec(import_spec(source)) for source in sources):
        first_name, name = (type(item.attack).__qualname__ for item in (specs.get(spec.key, spec), spec))
        if first_name != name:
            raise AuditError(f"{first_name} and {name} have the same result key {spec.key!r}. Change one's `name`.")
        specs[spec.key] = spec
    return list(specs.values())


def _build_result_key(name: str, options: Mapping[str, Any], option_names: Iterable[str]) -> str:
    formatted_options = {
        option: str(value).lower() if isinstance(value, bool) else value for option, value in options.items()
    }
    full_suffix = "_".join(f"{option}-{value}" for option, value in sorted(formatted_options.items()))
    suffix = sanitize_filename(full_suffix)
    # A value that contains "_<option>-" would give the suffix of another set of options.
    is_ambiguous = any(f"_{option}-" in str(value) for option in option_names for value in options.values())
    if is_ambiguous or suffix != full_suffix or len(suffix) > _MAX_SUFFIX_LENGTH:
        short_suffix = "_".join(
            f"{option}-{Path(str(value)).name}" for option, value in sorted(formatted_options.items())
        )
        identity = repr(sorted(formatted_options.items())) if is_ambiguous else full_suffix
        digest = hashlib.sha256(identity.encode()).hexdigest()[:6]
        suffix = f"{sanitize_filename(short_suffix)[:_MAX_SUFFIX_LENGTH]}-{digest}"
    return sanitize_filename(name) + (f"_{suffix}" if suffix else "")
