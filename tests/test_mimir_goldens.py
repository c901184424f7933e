"""MIMIR's recorded output on distilgpt2 is the oracle. The first run downloads distilgpt2 and gpt2."""

import json
import shutil

import numpy as np
import pytest

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.mimir_io.config import read_config
from mimir_dlm_plugin.mimir_io.datasets import load_texts

RUN_PATH = "distilbert_distilgpt2/pubmed_abstracts"
pytestmark = pytest.mark.xdist_group("goldens")


@pytest.fixture
def golden_directory(shared_directory, tmp_path, monkeypatch):
    directory = shutil.copytree(shared_directory / "goldens/mimir", tmp_path / "mimir", copy_function=shutil.copyfile)
    for path in [directory, *directory.rglob("*")]:
        path.chmod(0o755)
    # With cache_dir unset, all tests share the models in the default Hugging Face cache.
    for path in directory.rglob("config.json"):
        path.write_text(path.read_text().replace('"cache_dir": "cache"', '"cache_dir": null'))
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture(scope="module")
def query_cache(tmp_path_factory):
    """Shared, so that both models score the texts once for this module."""
    return str(tmp_path_factory.mktemp("queries"))


def read_json(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    ("attacks", "sample_count"),
    [(["loss", "ref", "zlib", "min_k", "min_k++"], 24), (["loss", "recall", "gradnorm"], 4)],
)
def test_scores_and_result_files_match_mimir(attacks, sample_count, golden_directory, run_cli, query_cache):
    """The two expensive attacks score only the first texts."""
    changes, config_path = (
        {"blackbox_attacks": attacks, "n_samples": sample_count},
        golden_directory / "inputs/config.json",
    )
    config_path.write_text(json.dumps(read_json(config_path) | changes))
    run_cli("run", "--config", config_path, "--no_controls", "--query_cache", query_cache)
    actual_directory, expected_directory = (
        golden_directory / "results/golden" / RUN_PATH,
        golden_directory / "results/compat" / RUN_PATH,
    )
    paths = list(actual_directory.glob("*_results.json"))
    assert len(paths) == len(attacks)
    for path in paths:
        actual, expected = read_json(path), read_json(expected_directory / path.name)
        sign, skipped_count = -1 if "gradnorm" in path.name else 1, int("recall" in path.name)
        for side, rows in (("member", slice(sample_count)), ("nonmember", slice(skipped_count, sample_count))):
            np.testing.assert_allclose(
                actual["predictions"][side], sign * np.array(expected["predictions"][side][rows]), atol=1e-4
            )
            assert actual["raw_results"][side] == expected["raw_results"][side][rows]
        assert list(actual) == list(expected)
        for section in ("metrics", "pr_metrics"):
            assert list(actual[section]) == list(expected[section])
        if sample_count == len(expected["predictions"]["member"]):
            for name in ("roc_auc", "fpr", "tpr"):
                assert actual["metrics"][name] == pytest.approx(expected["metrics"][name])
            assert read_json(actual_directory / "raw_data.json") == read_json(expected_directory / "raw_data.json")
    expected_config = read_json(expected_directory / "config.json") | changes | {"experiment_name": "golden"}
    assert read_json(actual_directory / "config.json") == expected_config


def test_mimir_data_cache_contains_the_same_records_as_the_source_files(golden_directory):
    flags = ["--load_from_cache", "true", "--cache_dir", "cache"]
    assert (
        load_texts(read_config(golden_directory / "inputs/config.json", flags)).records
        == load_texts(read_config(golden_directory / "inputs/config.json")).records
    )


def test_adding_to_a_mimir_directory_excludes_its_corrupted_ref_and_modifies_no_existing_file(
    golden_directory, run_cli, query_cache
):
    directory = golden_directory / "results/stock" / RUN_PATH
    original_contents = {path: path.read_bytes() for path in directory.iterdir()}
    output = run_cli(
        "add", directory, "--attack", "loss", "--attack", "ht", "--no_controls", "--query_cache", query_cache
    )
    assert "AllAttacks.REFERENCE_BASED-gpt2_results.json is not shown" in output
    run = dlm.load_run(directory)
    assert set(run.attacks) == {"loss", "zlib", "min_k", "min_k++", "recall", "ht"}
    assert [key for key, result in run.attacks.items() if result.origin == "mimir-dlm"] == ["ht"]
    assert all(path.read_bytes() == content for path, content in original_contents.items())
    repaired = dlm.add(directory, "ref", query_cache=query_cache)
    assert repaired.passes_run == 0
    assert repaired.summary().attacks["ref-gpt2"].auc.value == pytest.approx(0.5174, abs=1e-4)


def test_report_of_a_mimir_directory_uses_corrected_scores(golden_directory, run_cli):
    summary = dlm.load_run(golden_directory / "results/compat" / RUN_PATH).summary()
    aucs = {key: summary.attacks[key].auc.value for key in ("loss", "ref-gpt2", "gradnorm", "recall")}
    assert aucs == pytest.approx(
        {"loss": 0.4306, "ref-gpt2": 0.5174, "gradnorm": 1 - 0.5295, "recall": 0.4819}, abs=1e-4
    )
    run_cli(
        "report",
        golden_directory / "results/compat" / RUN_PATH,
        golden_directory / "results/stock" / RUN_PATH,
        "--out",
        "both.html",
    )
    assert "is not shown" in (golden_directory / "both.html").read_text()
    assert summary.run.get_identity()[:3] == ("distilgpt2", None, "PubMed Abstracts")
