"""Stored results and cached readouts of a plugin are reused only while its code is unchanged."""

import hashlib
import importlib
import json
import sys
from dataclasses import replace

import numpy as np
import pytest
from support.plugin_modules import audit_fake_model

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.registry.description import describe_plugin
from mimir_dlm_plugin.runs.specs import parse_specs

pytestmark = pytest.mark.usefixtures("skip_figures")
SOURCE = """
from dataclasses import dataclass
from mimir_dlm_plugin import CoveringAttack
from mimir_dlm_plugin.readouts import TokenReadout, at_tokens
{imports}
__version__ = "0.3"
calls = []

@dataclass(frozen=True)
class Shifted(TokenReadout):
    cache_name = "LogProb"
    def read(self, log_probs, tokens):
        return at_tokens(log_probs, tokens) + SHIFT

@dataclass(frozen=True)
class Mine(CoveringAttack):
    name = "mine"
    def measure(self, doc):
        calls.append(doc)
        return (yield from self.per_token(doc, Shifted())).mean()
"""


def measure_shift(attack="mine:Mine"):
    run = audit_fake_model(["loss", attack], out="out")
    (shift,) = set(np.round(run.attacks["mine"].values - run.attacks["loss"].values, 3))
    return shift


def test_edit_of_an_imported_constant_recomputes_the_result_and_the_readout(plugin_directory, caplog):
    plugin_directory.write("mine.py", SOURCE.format(imports="from constants import SHIFT"))
    plugin_directory.write("constants.py", "SHIFT = 1")
    assert measure_shift() == 1
    audit_fake_model("mine:Mine:masks=2", out="out")
    description = json.loads((plugin_directory.path / "out/run.json").read_text())["attacks"]["mine"]["plugin"]
    assert (description["class_path"], description["version"]) == ("mine:Mine", "0.3")

    plugin_directory.unload_modules()
    plugin_directory.write("unrelated.py", "SHIFT = 5")
    assert measure_shift() == 1
    assert sys.modules["mine"].calls == []

    plugin_directory.unload_modules()
    plugin_directory.write("constants.py", "SHIFT = 2")
    assert measure_shift() == 2
    assert "mine_masks-2 may be from an earlier version" in caplog.text
    results = dlm.load_run("out").attacks
    assert results["mine"].plugin["code_sha256"] != description["code_sha256"]
    assert results["loss"].plugin is None


def test_results_of_code_that_was_edited_but_not_reloaded_are_never_reused(plugin_directory, caplog):
    plugin_directory.write("mine.py", SOURCE.format(imports="from constants import SHIFT"))
    plugin_directory.write("constants.py", "SHIFT = 1")
    parse_specs(["mine:Mine"])
    plugin_directory.write("constants.py", "SHIFT = 2")
    importlib.reload(sys.modules["mine"])
    assert measure_shift() == 1
    assert "edited after it was imported" in caplog.text
    plugin_directory.unload_modules()
    assert measure_shift() == 2


def test_class_with_no_source_file_is_recomputed_in_every_audit(plugin_directory):
    namespace = {"SHIFT": 1}
    exec(SOURCE.format(imports=""), namespace)
    assert measure_shift(namespace["Mine"]) == 1
    namespace["SHIFT"] = 2
    assert measure_shift(namespace["Mine"]) == 2


def test_stored_result_on_truncated_texts_is_recomputed_too(plugin_directory):
    namespace = {"SHIFT": 1}
    exec(SOURCE.format(imports=""), namespace)
    run = audit_fake_model(namespace["Mine"], out="out")
    run.attacks["mine@first8"] = replace(run.attacks["mine"], window="first8")
    run.write(plugin_directory.path / "out")
    namespace["SHIFT"] = 2
    actual = audit_fake_model(namespace["Mine"], out="out").attacks["mine@first8"].values
    np.testing.assert_allclose(actual, audit_fake_model("loss", max_length=8).attacks["loss"].values + 2, atol=1e-4)


def describe_module(plugin_directory, module_name):
    plugin_directory.unload_modules()
    return describe_plugin(type(parse_specs([f"{module_name}:Mine"])[0].attack))


@pytest.mark.parametrize(
    "imports", ["from . import first", "import package.first as f", "def f():\n    from .first import SHIFT"]
)
def test_hash_covers_indirect_imports_and_no_other_module(plugin_directory, imports):
    sources = {"__init__": "", "mine": SOURCE.format(imports=imports), "first": "lazy from .second import SHIFT"}
    sources |= {"second": "SHIFT = 1", "unrelated": ""}
    for name, source in sources.items():
        plugin_directory.write(f"package/{name}.py", source)
    description = describe_module(plugin_directory, "package.mine")
    for name, source in sources.items():
        plugin_directory.write(f"package/{name}.py", f"{source}\nEDITED = True")
        previous_description, description = description, describe_module(plugin_directory, "package.mine")
        assert (description == previous_description) == (name == "unrelated")


def test_installed_plugin_has_its_version_and_covers_only_its_distribution(plugin_directory):
    plugin_directory.write("mine.py", SOURCE.format(imports="import helpers, library"))
    plugin_directory.write("my_plugin-1.2.dist-info/METADATA", "Name: my-plugin\nVersion: 1.2\n")
    plugin_directory.write("my_plugin-1.2.dist-info/RECORD", "mine.py,,\nhelpers.py,,\n")
    descriptions = []
    for plugin_source, library_source in (("", ""), ("", "EDITED = True"), ("EDITED = True", "")):
        plugin_directory.write("helpers.py", plugin_source)
        plugin_directory.write("library.py", library_source)
        descriptions.append(describe_module(plugin_directory, "mine"))
    assert (descriptions[0]["distribution"], descriptions[0]["version"]) == ("my-plugin", "1.2")
    assert descriptions[0] == descriptions[1] != descriptions[2]


def test_cache_key_of_a_readout_in_a_single_module_is_unchanged(plugin_directory):
    plugin_directory.write("mine.py", source := SOURCE.format(imports=""))
    parse_specs(["mine:Mine"])
    source_hash = hashlib.sha256(f"mine.Shifted\n{source}".encode()).hexdigest()
    assert sys.modules["mine"].Shifted().cache_key == f"{source_hash!r}, Shifted()"
