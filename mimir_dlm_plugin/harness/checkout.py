"""Imports an unmodified MIMIR checkout's run.py."""

import importlib.machinery
import importlib.util
import sys
import types
from pathlib import Path
from typing import Any

from mimir_dlm_plugin.core.errors import AuditError, summarize_exception

_REQUIRED_NAMES = (
    "AllAttacks",
    "ExperimentConfig",
    "LanguageModel",
    "compute_metrics_from_scores",
    "generate_data",
    "generate_data_processed",
    "get_attacker",
    "get_mia_scores",
    "main",
    "plot_utils",
)
# MIMIR imports both and uses neither for a local model.
_UNUSED_IMPORTS = ("hf_olmo", "openai")


def import_run_module(path: Path) -> Any:
    root = path.expanduser().resolve().parent
    if not path.expanduser().is_file() or not (root / "mimir" / "config.py").is_file():
        raise AuditError(f"{path} is not the run.py of a MIMIR checkout. With no checkout, use `mimir-dlm run`.")
    sys.path.insert(0, str(root))
    # Do not write __pycache__ directories into the checkout.
    previous_bytecode_flag, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    for name in _UNUSED_IMPORTS:
        if name not in sys.modules and importlib.util.find_spec(name) is None:
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__spec__ = importlib.machinery.ModuleSpec(name, None)
    spec = importlib.util.spec_from_file_location("mimir_run", path.expanduser())
    assert spec is not None and spec.loader is not None
    module: Any = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except ImportError as error:
        raise AuditError(
            f"{path} does not import ({summarize_exception(error)}). Run `pip install simple-parsing nltk requests`."
        ) from error
    finally:
        sys.dont_write_bytecode = previous_bytecode_flag
    if missing_names := [name for name in _REQUIRED_NAMES if not hasattr(module, name)]:
        raise AuditError(
            f"{path} does not define {', '.join(missing_names)}, which hosting needs. Use `mimir-dlm run`."
        )
    # From Python 3.11 these format as "AllAttacks.LOSS", which breaks MIMIR's keys and its ref scores.
    module.AllAttacks.__str__ = str.__str__
    module.AllAttacks.__format__ = str.__format__
    return module
