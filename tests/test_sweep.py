"""`sweep`, from its flags, its Python keywords and MIMIR configs."""

import json
import shutil
from pathlib import Path, PurePath

import pytest
from support.assertions import assert_same_scores
from support.model_factory import write_jsonl

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.runs.rendering_selection import RenderingSelector
from mimir_dlm_plugin.runs.sweep_targets import expand_targets, shorten_paths
from mimir_dlm_plugin.settings import ModelSettings


@pytest.fixture
def training_directory(causal_fixture, tmp_path, monkeypatch):
    """checkpoint-9 is untuned, and checkpoint-10 has memorised the members."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(causal_fixture.reference, "lora/checkpoint-9")
    shutil.copytree(causal_fixture.target, "lora/checkpoint-10")
    for name, selection in (("wiki", slice(12)), ("news", slice(12, None))):
        write_jsonl(Path(name, "members.jsonl"), causal_fixture.members[selection])
        write_jsonl(Path(name, "nonmembers.jsonl"), causal_fixture.nonmembers[selection])
    return Path("lora")


def build_data_flags(*names):
    return [f"--{side}={name}/{side}.jsonl" for name in names for side in ("members", "nonmembers")]


def test_sweep_writes_each_run_and_the_parent_and_resumes(training_directory, causal_fixture, run_cli, request):
    arguments = ["sweep", "--target_model=lora", *build_data_flags("wiki"), "--attack=ref", "--no_controls"]
    arguments += ["--ref_model", causal_fixture.reference, "--out=out"]
    output = run_cli(*arguments)
    names = [f"lora_step-{step}_wiki_seed-0" for step in (9, 10)]
    summary = json.loads(Path("out/summary.json").read_text())
    assert list(summary["runs"]) == names
    assert (summary["verdict"]["kind"], summary["selection"]["selected"]) == ("leak", None)
    assert summary["neighbour_tests"][0]["auc_change"]["value"] == pytest.approx(0.5, abs=0.1)
    assert all(text in output for text in ("9 to 10", "No checkpoint is selected", "No gate was given"))
    assert all(name in Path("out/report.html").read_text() for name in names)
    run_summary = json.loads(Path("out", names[1], "summary.json").read_text())
    assert run_summary["identity"] == {"model": "lora", "step": 10, "source": "wiki", "seed": 0}
    assert run_summary["held_out_loss"] == summary["runs"][names[1]]["held_out_loss"]
    request.getfixturevalue("forbid_weight_loading")
    shutil.rmtree(Path("out", names[0]))
    assert f"{names[1]}: auc is 1" in run_cli(*arguments, "--fail_above=auc=0.9", status=3)


def test_runs_of_all_sources_and_seeds_equal_separate_audits(training_directory, causal_fixture):
    files = [[f"{name}/{side}.jsonl" for name in ("wiki", "news")] for side in ("members", "nonmembers")]
    options = {"ref_model": causal_fixture.reference, "attacks": ["rarity", "bow"], "no_controls": True}
    with pytest.raises(dlm.GateError) as failure:
        dlm.sweep(training_directory, *files, random_seed=[0, 7], fail_above="auc=0.6", **options)
    points = failure.value.run.points
    assert [point.identity for point in points] == [
        ("lora", step, source, seed) for source in ("news", "wiki") for seed in (0, 7) for step in (9, 10)
    ]
    expected = dlm.audit("lora/checkpoint-10", files[0][1], files[1][1], random_seed=7, **options)
    assert_same_scores(points[3].summary.run, expected)
    assert sorted(path.name for path in Path().iterdir()) == ["lora", "news", "wiki"]


def test_rendering_is_inferred_once_from_the_last_checkpoint(training_directory, causal_fixture, monkeypatch):
    target_names, select_plan = [], RenderingSelector.select_plan

    def record_and_select(selector, models, executor):
        target_names.append(Path(models["target"].name).name)
        return select_plan(selector, models, executor)

    monkeypatch.setattr(RenderingSelector, "select_plan", record_and_select)
    monkeypatch.setattr(RenderingSelector, "has_open_choice", True)
    dlm.sweep("lora", causal_fixture.members[:2], causal_fixture.nonmembers[:2], attacks="loss", random_seed=[0, 1])
    assert target_names == ["checkpoint-10"]


def test_config_supplies_the_model_and_data_of_each_source(causal_fixture, tmp_path, run_cli, forbid_weight_loading):
    flags = ["--specific_source=arxiv", "--specific_source", "github", "--random_seed=4", "--dry_run"]
    output = run_cli("sweep", "--config", causal_fixture.write_config(tmp_path), *flags, "--n_samples", 10)
    rows = [line.split() for line in output.splitlines() if line.startswith("tuned_")]
    assert rows == [[f"tuned_step-final_{source}_seed-4", "40"] for source in ("arxiv", "github")]


def test_config_run_records_its_own_target_and_seed(training_directory, causal_fixture, tmp_path):
    sweep = dlm.sweep("lora/checkpoint-9", config=causal_fixture.write_config(tmp_path), random_seed=4, out="out")
    config = json.loads(Path("out", sweep.points[0].name, "config.json").read_text())
    assert (config["base_model"], config["random_seed"]) == ("lora/checkpoint-9", 4)
    assert sweep.points[0].identity == ("lora", 9, "Tiny-Set", 4)


@pytest.mark.parametrize(
    ("flags", "damaged_file", "message"),
    [
        (["--members=news/members.jsonl"], None, "one --nonmembers for each --members"),
        (build_data_flags("./missing"), None, "missing/members.jsonl"),
        (build_data_flags("wiki"), None, "Give each data set its own name"),
        (["--source=a", "--source=b"], None, "2 names for 1 data sets"),
        (["--random_seed=0", "--random_seed=x"], None, "--random_seed"),
        (["--fail_above=flagged=0"], None, "is a metric of `score`"),
        ([], "lora/checkpoint-9/model.safetensors", "checkpoint-9"),
        ([], "out/summary.json", "is not from a sweep"),
        ([], "out/report.html", "is not a report"),
        ([], "out/lora_step-9_wiki_seed-0/scores.csv", "not from this run"),
    ],
)
def test_invalid_input_is_rejected_before_any_model_loads(
    flags, damaged_file, message, training_directory, run_cli, forbid_weight_loading
):
    if damaged_file:
        write_jsonl(Path(damaged_file), ["private"])
    arguments = ["sweep", "--target_model=lora", *build_data_flags("wiki"), "--attack=loss", "--out=out"]
    assert message in run_cli(*arguments, *flags, status=2)


def test_final_model_is_a_target_unless_it_is_a_copy_of_a_checkpoint(training_directory, causal_fixture):
    def list_steps():
        return [target.step for target in expand_targets(["lora", "lora/checkpoint-9"], ModelSettings())]

    shutil.copytree("lora/checkpoint-9", "lora", dirs_exist_ok=True)
    assert list_steps() == [9, 10]
    shutil.copy(Path(causal_fixture.target).parent / "untrained/model.safetensors", "lora")
    assert list_steps() == [9, 10, None]


def test_names_keep_the_components_that_tell_them_apart():
    paths = [PurePath(name) for name in ("/runs/a/out", "/runs/b/out", "/runs/c", "org/model")]
    assert list(shorten_paths(paths).values()) == ["a/out", "b/out", "c", "model"]
