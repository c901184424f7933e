"""Identifies the code of a plugin class, so that stored results are reused only if the same code computed them.

The code is the module of the class, the modules of its base classes, and every module that it imports, directly or
indirectly, from the same source directory or installed distribution.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import logging
import sys
import tokenize
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict
lazy from importlib import metadata

log = logging.getLogger("mimir_dlm")
_BUILT_IN_PACKAGES = ("mimir_dlm_plugin", "mimir_dlm_adapters")
_definition_hashes = weakref.WeakKeyDictionary[type, str]()
_imported_sources: dict[str, tuple[object, str]] = {}
"""By module name, its `__spec__`, which a reload replaces, and the first source that was read for that spec."""


class PluginDescription(TypedDict):
    """The code that computed a result. The keys are stored in run.json."""

    class_path: str
    distribution: str | None
    version: str | None
    code_sha256: str | None
    """None if the running code could not be identified. Such a result is never reused."""


def is_built_in(cls: type) -> bool:
    return _get_top_level_name(cls.__module__) in _BUILT_IN_PACKAGES


def record_definition(cls: type) -> str:
    """Return the hash of the source that `cls` was imported from, or a random value if it has no source file.

    The first call fixes the value, so it must happen when the class is defined and before its file can be edited.
    """
    if cls not in _definition_hashes:
        sources = _read_sources(cls)
        for name, source in sources.items():
            if (spec := getattr(sys.modules.get(name), "__spec__", None)) is not None:
                if _imported_sources.get(name, (None,))[0] is not spec:
                    _imported_sources[name] = spec, source
                sources[name] = _imported_sources[name][1]
        _definition_hashes[cls] = _hash_sources(cls, sources) or uuid.uuid4().hex
    return _definition_hashes[cls]


@functools.cache
def get_cache_salt(cls: type) -> str:
    """Return "" if `record_definition` identifies the running code, and otherwise a value that is new for each audit.

    A class from a notebook cell has no source file, and a file that was edited may have been partly reloaded.
    """
    if is_built_in(cls):
        return ""
    current_hash = _hash_sources(cls, _read_sources(cls))
    if current_hash == record_definition(cls):
        return ""
    if current_hash is not None:
        log.warning(
            "The code of %s.%s was edited after it was imported, so none of its stored results are reused. Restart "
            "Python, or reload the edited modules and then %s.",
            *(cls.__module__, cls.__qualname__, cls.__module__),
        )
    return uuid.uuid4().hex


def find_distribution(module_name: str) -> metadata.Distribution | None:
    """Return the installed distribution whose RECORD lists the file of the module."""
    if (path := _get_module_path(module_name)) is None:
        return None
    root = _get_import_root(module_name, path)
    entry = f"\n{path.relative_to(root).as_posix()},"
    distributions = metadata.distributions(path=[str(root)])
    return next((item for item in distributions if entry in f"\n{item.read_text('RECORD')}"), None)


def _hash_sources(cls: type, sources: dict[str, str]) -> str | None:
    """Stored query caches depend on this format."""
    if cls.__module__ not in sources:
        return None
    dependencies = "".join(f"\0{name}\n{sources[name]}" for name in sorted(sources) if name != cls.__module__)
    content = f"{cls.__module__}.{cls.__qualname__}\n{sources[cls.__module__]}{dependencies}"
    return hashlib.sha256(content.encode()).hexdigest()


def _read_sources(cls: type) -> dict[str, str]:
    """Return the current source of each module of the plugin by name, or {} if a file cannot be read."""
    if (path := _get_module_path(cls.__module__)) is None:
        return {}
    try:
        sources = _follow_imports(cls.__module__, path)
        for base in cls.__mro__[1:]:
            name = base.__module__
            is_library = is_built_in(base) or _get_top_level_name(name) in sys.stdlib_module_names
            if not is_library and name not in sources and (base_path := _get_module_path(name)):
                # Only a base that is itself a plugin is followed: another base may belong to a large library.
                is_plugin = base in _definition_hashes
                sources |= _follow_imports(name, base_path) if is_plugin else {name: _read_source(base_path)}
    except OSError, SyntaxError, ValueError, ImportError:
        return {}
    return sources


def _follow_imports(module_name: str, path: Path) -> dict[str, str]:
    root, sources, pending = _get_import_root(module_name, path), dict[str, str](), {module_name: path}
    distribution_names = _list_distribution_names(module_name, root)
    while pending:
        name, path = pending.popitem()
        sources[name] = _read_source(path)
        package = name if path.name == "__init__.py" else name.rpartition(".")[0]
        for imported_name in _list_imports(sources[name], package):
            top_level_name = _get_top_level_name(imported_name)
            is_plugin_module = (
                top_level_name in distribution_names if distribution_names else top_level_name not in _BUILT_IN_PACKAGES
            )
            if is_plugin_module and imported_name not in sources:
                stem = root.joinpath(*imported_name.split("."))
                if imported_path := next(filter(Path.is_file, (stem / "__init__.py", stem.with_suffix(".py"))), None):
                    pending[imported_name] = imported_path
    return sources


def _list_distribution_names(module_name: str, root: Path) -> set[str]:
    """Return the top-level names of the module's distribution, or an empty set if `root` is a source directory."""
    if not any(root.glob("*.dist-info")):
        return set()
    distribution = find_distribution(module_name)
    entries = (distribution.read_text("RECORD") or "").splitlines() if distribution else []
    return {_get_top_level_name(module_name), *(_get_top_level_name(entry.partition("/")[0]) for entry in entries)}


@functools.lru_cache(maxsize=1024)
def _list_imports(source: str, package: str) -> frozenset[str]:
    """Return each name that `source` may import as a module, with its parent packages."""
    names = {package, *_iterate_imported_names(source, package)} - {""}
    return frozenset(name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1))


def _iterate_imported_names(source: str, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            # A relative import outside a package cannot have run.
            with contextlib.suppress(ImportError):
                parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{parent}.{alias.name}" for alias in node.names)


def _read_source(path: Path) -> str:
    with tokenize.open(path) as file:
        return file.read().removesuffix("\n") + "\n"


def _get_module_path(module_name: str) -> Path | None:
    filename = getattr(sys.modules.get(module_name), "__file__", None)
    return Path(filename).absolute() if filename and filename.endswith(".py") else None


def _get_import_root(module_name: str, path: Path) -> Path:
    """Return the directory that contains the module's top-level package."""
    return path.parents[: module_name.count(".") + (path.name == "__init__.py") + 1][-1]


def _get_top_level_name(module_name: str) -> str:
    return module_name.partition(".")[0]
