import gc
import os
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support.audit_fixture import AuditFixture
from support.environment import skip_or_fail
from support.leaks import LeakFixture
from support.model_factory import copy_golden_checkpoint
from support.plugin_modules import PluginDirectory

from mimir_dlm_plugin import registry
from mimir_dlm_plugin.cli import main
from mimir_dlm_plugin.models.model import Model

# The models are tiny, and workers and subprocesses share the cores.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
transformers.logging.disable_progress_bar()


def pytest_sessionfinish():
    # Extension modules report frozen objects as leaks when the interpreter exits.
    gc.unfreeze()


@pytest.fixture(autouse=True)
def freeze_existing_objects():
    """Exclude imported modules from garbage collection: traversing them dominates the `gc.collect()` of each audit."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared_directory():
    directory = Path(os.environ.get("MIMIR_DLM_SHARED", Path(__file__).parents[2] / "shared")).resolve()
    if not (directory / "goldens").is_dir():
        skip_or_fail("the golden files are missing; set MIMIR_DLM_SHARED")
    return directory


@pytest.fixture(scope="session")
def mimir_checkout():
    if "MIMIR_CHECKOUT" not in os.environ:
        pytest.skip("set MIMIR_CHECKOUT to a clone of MIMIR")
    return Path(os.environ["MIMIR_CHECKOUT"]).resolve()


@pytest.fixture(scope="session")
def session_directory(tmp_path_factory):
    """A temporary directory that all workers of this session share."""
    worker_directory = tmp_path_factory.getbasetemp()
    return worker_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else worker_directory


@pytest.fixture(scope="session")
def masked_fixture(session_directory):
    return AuditFixture(session_directory / "masked", "llada")


@pytest.fixture(scope="session")
def causal_fixture(session_directory):
    return AuditFixture(session_directory / "causal", "llama")


@pytest.fixture
def copy_golden(shared_directory, tmp_path):
    """Return a function that copies a golden checkpoint into `tmp_path` and applies config overrides."""

    def copy_checkpoint(name, directory_name=None, **changes):
        return copy_golden_checkpoint(shared_directory, name, tmp_path / (directory_name or name), **changes)

    return copy_checkpoint


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs the CLI in this process, asserts its exit status, and returns stdout + stderr."""

    def run(*arguments, status=0):
        exit_status = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        assert exit_status == status, captured.err
        return captured.out + captured.err

    return run


@pytest.fixture
def forbid_weight_loading(monkeypatch):
    """Fail the test if a model's weights load."""
    monkeypatch.setattr(Model, "network", property(lambda model: pytest.fail(f"{model.name} was loaded")))


@pytest.fixture
def omit_held_out_loss(monkeypatch):
    """Leave only the forward passes of attacks and controls, for a test that counts them."""
    monkeypatch.setattr("mimir_dlm_plugin.runs.audit.create_loss_scorers", lambda *_: [])


@pytest.fixture
def skip_figures(monkeypatch):
    """Write no plots and no page for an audit. They take most of the time of a small one."""
    monkeypatch.setattr("mimir_dlm_plugin.report.charts.save_roc_plots", lambda *_: None)
    monkeypatch.setattr("mimir_dlm_plugin.runs.audit.write_page", lambda *_, **__: None)


@pytest.fixture
def plugin_directory(tmp_path, monkeypatch):
    """A working directory for plugin modules, which are unloaded afterwards."""
    monkeypatch.chdir(tmp_path)
    # As under the console script, the working directory is not searched.
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    # Python would reuse the bytecode of a file that is rewritten within a second at the same size.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    directory = PluginDirectory(tmp_path)
    yield directory
    directory.unload_modules()


@pytest.fixture
def isolate_checkout(tmp_path, monkeypatch):
    """Hosting changes `sys.path` and `sys.modules` for the rest of the process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    remove_checkout_modules()
    yield
    remove_checkout_modules()


def remove_checkout_modules():
    """Remove the `mimir` package, and the empty modules that hosting registers for two of MIMIR's imports."""
    for name, module in list(sys.modules.items()):
        is_stub = name in ("hf_olmo", "openai") and module.__spec__.loader is None
        if is_stub or name.partition(".")[0] == "mimir":
            del sys.modules[name]


@pytest.fixture
def fresh_registry():
    registry.load_registry.cache_clear()
    yield
    registry.load_registry.cache_clear()


@pytest.fixture
def tf32_backend():
    """Enable TF32 matrix multiplication, as training code may, and yield the backend."""
    backend = torch.backends.cuda.matmul
    previous_precision, backend.fp32_precision = backend.fp32_precision, "tf32"
    yield backend
    backend.fp32_precision = previous_precision


@pytest.fixture(
    scope="session",
    params=[pytest.param(objective, marks=pytest.mark.xdist_group(objective)) for objective in ("causal", "masked")],
)
def leak(request, tmp_path_factory):
    return LeakFixture(tmp_path_factory.mktemp(request.param), request.param)
