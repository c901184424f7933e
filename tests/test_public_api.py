"""The signatures, the stub for editors, the flags and the API reference describe the same API."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import pytest
from generate_stub import STUB_PATH, create_stub

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin import probes, readouts, testing
from mimir_dlm_plugin.cli.parser import parse_arguments

REFERENCE = (Path(__file__).parents[1] / "docs/python.md").read_text().partition("\n## API reference")[2]
DOCUMENTED_NAMES = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", REFERENCE))))
COMMAND_BY_FUNCTION = {
    name: name for name in ("score", "add", "sweep", "extract", "trace", "split", "finetune", "shadow")
}
COMMAND_BY_FUNCTION |= {"audit": "run"}


def normalize_stub(source):
    """Return the imported names and the other statements, without the formatting."""
    module = ast.parse(source)
    for node in ast.walk(module):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            node.value = " ".join(node.value.split())
    imports = [node for node in module.body if isinstance(node, ast.ImportFrom)]
    names = {(node.module, alias.name) for node in imports for alias in node.names}
    return names, [ast.unparse(node) for node in module.body if node not in imports]


def test_stub_is_current():
    is_current = normalize_stub(STUB_PATH.read_text()) == normalize_stub(create_stub())
    assert is_current, "The API has changed. Run: python tests/generate_stub.py"


@pytest.mark.parametrize(("function_name", "command"), COMMAND_BY_FUNCTION.items())
def test_signature_has_the_flags_of_the_command(function_name, command, capsys):
    with pytest.raises(SystemExit):
        parse_arguments([command, "--help"])
    flags = set(re.findall(r"^  --(\w+)", capsys.readouterr().out, re.MULTILINE))
    flags = {"attacks" if flag == "attack" else flag for flag in flags}
    flags -= {"config", "base_dir", "texts"} if command == "run" else set()
    assert set(inspect.signature(getattr(dlm, function_name)).parameters) - {"target_model", "run_directory"} == flags


def test_help_shows_the_defaults_and_the_descriptions():
    parameters = inspect.signature(dlm.shadow).parameters
    assert (parameters["batch_size"].default, parameters["max_length"].annotation) == (8, "int | None")
    assert "    epochs: passes over the texts" in textwrap.dedent(dlm.shadow.__doc__)


def list_public_members(cls):
    return [name for name in (*vars(cls), *inspect.get_annotations(cls)) if not name.startswith("_")]


def test_reference_has_every_public_name():
    names = [*dlm.__all__, *readouts.__all__, *testing.__all__, *dlm.Need.__members__]
    names += [name for name, value in vars(probes).items() if getattr(value, "__module__", "") == probes.__name__]
    result_classes = dlm.Run, dlm.Summary, dlm.ExtractionRun, dlm.ExtractionSummary, dlm.SweepSummary, dlm.Trace
    for cls in (dlm.Attack, dlm.CoveringAttack, dlm.Setup, *result_classes):
        names += list_public_members(cls)
    assert set(names) - DOCUMENTED_NAMES == set()


@pytest.mark.parametrize("name", [*COMMAND_BY_FUNCTION, "load_run", "write_report", "AuditCallback"])
def test_reference_has_the_parameters_of_each_function(name):
    value = getattr(dlm, name)
    code = (value.__init__ if inspect.isclass(value) else value).__code__
    parameters = [item for item in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if item != "self"]
    assert re.findall(r"\w+", re.search(rf"\| `{name}\((.*?)\)`", REFERENCE)[1]) == parameters
