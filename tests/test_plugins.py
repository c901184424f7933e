"""Discovery and use of installed plugins."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.model_factory import build_checkpoint, create_sentences, edit_config
from support.processes import run_hosted

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.testing import check_adapter, check_attack


@pytest.fixture(scope="module")
def example_site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("example")
    source = shutil.copytree(Path(__file__).parents[1] / "examples/my_attack", directory / "source")
    pip_install_command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip_install_command, "--target", directory / "site", source], check=True, capture_output=True)
    return directory / "site"


def test_installed_example_plugin_is_listed_and_detects_the_leak(
    example_site, masked_fixture, tmp_path, run_cli, monkeypatch, fresh_registry
):
    monkeypatch.syspath_prepend(example_site)
    assert "top prediction. [my-attack]" in run_cli("list")
    check_attack("margin")
    run_cli("run", *masked_fixture.build_arguments(tmp_path), "--attack", "margin:clip=1", "--no_controls")
    assert dlm.load_run(tmp_path).summary().attacks["margin_clip-1.0"].auc.value > 0.7


def test_example_plugin_gives_the_same_scores_when_hosted(
    mimir_checkout, example_site, masked_fixture, tmp_path, monkeypatch, fresh_registry
):
    run_hosted(
        mimir_checkout / "run.py",
        "--config",
        masked_fixture.write_config(tmp_path),
        "--attack",
        "margin",
        "--no_controls",
        env=os.environ | {"PYTHONPATH": str(example_site)},
    )
    result = json.loads((masked_fixture.get_results_directory(tmp_path) / "margin_results.json").read_text())
    monkeypatch.syspath_prepend(example_site)
    member_scores, nonmember_scores = masked_fixture.audit("margin").scores("margin")
    # MIMIR's files use the opposite sign: a lower score means member.
    np.testing.assert_allclose(result["predictions"]["member"], -member_scores, atol=1e-4)
    np.testing.assert_allclose(result["predictions"]["nonmember"], -nonmember_scores, atol=1e-4)


@pytest.fixture
def install_plugin(tmp_path, monkeypatch, fresh_registry):
    def write_distribution(name, entry_point, code):
        metadata_directory = tmp_path / "site" / f"{name}-1.0.dist-info"
        metadata_directory.mkdir(parents=True)
        (metadata_directory / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        (metadata_directory / "entry_points.txt").write_text(f"[mimir_dlm]\n{entry_point}\n")
        (metadata_directory.parent / f"{name}.py").write_text(code)
        monkeypatch.syspath_prepend(metadata_directory.parent)
        return metadata_directory.parent

    return write_distribution


def test_duplicate_attack_name_error_lists_both_distributions(install_plugin, run_cli):
    install_plugin("duplicate", "sama = duplicate:Sama", "from mimir_dlm_plugin.attacks.sama import Sama")
    output = run_cli("list", status=2)
    assert "duplicate" in output
    assert "mimir-dlm-plugin" in output


def test_plugin_import_error_fails_only_runs_that_request_the_plugin(install_plugin, masked_fixture, run_cli):
    install_plugin("broken", "broken = broken", "import no_such_module")
    assert "broken (broken): ModuleNotFoundError" in run_cli("list")
    assert list(masked_fixture.audit("loss").attacks) == ["loss"]
    with pytest.raises(dlm.AuditError, match="no_such_module"):
        masked_fixture.audit("broken")


ADAPTER_SOURCE = """
from mimir_dlm_plugin import hookimpl
from mimir_dlm_plugin.stock import StockAdapter
class Custom(StockAdapter):
    name, model_types, shifted = "custom", {"custom": "qwen3"}, True
@hookimpl
def register_adapters(register):
    register(Custom)
"""


def test_adapter_plugin_is_discovered_through_its_entry_point(install_plugin, tmp_path):
    install_plugin("family", "family = family", ADAPTER_SOURCE)
    edit_config(build_checkpoint("qwen3", tmp_path / "model"), model_type="custom")
    check_adapter(tmp_path / "model", create_sentences(3, 0))
    assert dlm.audit(tmp_path / "model", ["w1 w2"], ["w3"], attacks="loss").target["family"] == "custom"


MIMIR_ATTACK_SOURCE = """
class LegacyAttack:
    def __init__(self, config, target_model):
        self.model, self.seed = target_model, config.random_seed
    def attack(self, document, probs, **kwargs):
        assert kwargs["all_probs"].shape[0] == len(probs)
        return (kwargs["loss"] + self.model.get_ll(document)) / 2
"""


def test_class_with_the_mimir_interface_runs_on_causal_models_only(install_plugin, masked_fixture, causal_fixture):
    install_plugin("legacy_plugin", "legacy = legacy_plugin:LegacyAttack", MIMIR_ATTACK_SOURCE)
    run = causal_fixture.audit(["legacy", "loss"])
    np.testing.assert_allclose(run.attacks["legacy"].scores, run.attacks["loss"].scores, atol=1e-5)
    with pytest.raises(dlm.AuditError, match="for left-to-right models"):
        masked_fixture.audit("legacy")


def test_native_mimir_attack_class_can_be_registered(mimir_checkout, install_plugin, causal_fixture, tmp_path):
    site = install_plugin(
        "reexport",
        "native = reexport:NativeAttack",
        "from mimir.attacks.min_k_plus_plus import MinKPlusPlusAttack as NativeAttack",
    )
    config = causal_fixture.write_config(tmp_path, blackbox_attacks=["native", "min_k++"])
    run_hosted(
        mimir_checkout / "run.py", "--config", config, "--no_controls", env=os.environ | {"PYTHONPATH": str(site)}
    )
    expected, actual = (
        json.loads((causal_fixture.get_results_directory(tmp_path) / f"{key}_results.json").read_text())
        for key in ("native", "min_k++")
    )
    assert expected["predictions"]["member"] == pytest.approx(actual["predictions"]["member"], abs=1e-3)


@pytest.mark.parametrize("header", ["", "from __future__ import annotations"])
def test_options_are_converted_with_or_without_postponed_annotations(header, tmp_path, monkeypatch):
    name = f"style_{len(header)}"
    (tmp_path / f"{name}.py").write_text(f"""{header}
from dataclasses import dataclass
from mimir_dlm_plugin import option, prepared
from mimir_dlm_plugin.attacks.min_k import MinK

@dataclass(frozen=True)
class Custom(MinK):
    depth: int | None = option(None)
    table: TypeCheckingOnlyName | None = prepared()
""")
    monkeypatch.syspath_prepend(tmp_path)
    attack = importlib.import_module(name).Custom(depth="3", k="0.5")
    assert (attack.depth, attack.k) == (3, 0.5)
