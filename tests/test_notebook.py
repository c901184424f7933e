"""The result objects in a notebook: reprs, HTML, data frames, figures and reports from memory."""

import io
import pickle
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support.plugin_modules import audit_fake_model
from support.sweeps import create_run

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.notebook.results import convert_run, convert_sweep
from mimir_dlm_plugin.results.sweep_analysis import analyze_sweep
from mimir_dlm_plugin.testing import fake_world
from mimir_dlm_plugin.utils import key_derivation

WORLD_OPTIONS = {"no_model_check": True, "quiet": True}


@pytest.fixture(scope="module")
def run():
    return audit_fake_model(["loss", "ref"], text_count=16)


@pytest.fixture(scope="module")
def score_run():
    world = fake_world(causal=True)
    return dlm.score(
        world.target, world.members[:3], world.nonmembers, attacks="loss", no_controls=True, **WORLD_OPTIONS
    )


@pytest.fixture(scope="module")
def extraction():
    world = fake_world(causal=True)
    options = WORLD_OPTIONS | {"pattern": r"w\d\d[05]", "method": "exposure:decoys=1", "show_texts": True}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(key_derivation, "_COST", 2)
        return dlm.extract(world.target, world.members[:4], world.nonmembers[:2], ref_model=world.reference, **options)


@pytest.fixture(scope="module")
def sweep():
    runs = {f"step-{step}": create_run(("lora", step, "wiki", 0), 0.4 + step / 10, 3 / step) for step in (1, 2, 3)}
    return convert_sweep(analyze_sweep(runs))


def test_reprs_are_short_and_no_display_has_text(run, score_run, extraction, sweep, tmp_path):
    large_run = sweep.points[0].summary.run
    results = [run, score_run, extraction, sweep, large_run, *(item.summary() for item in (run, extraction, large_run))]
    parts = [large_run.attacks["sama"], large_run.summary().primary_attack, score_run.summary().decision]
    parts += [extraction.summary().decoy_test, sweep.selection, sweep.selected, *sweep.series, *sweep.points]
    for value in (*results, *parts):
        assert len(repr(value)) < 200
    for result in results:
        assert "<table>" in result._repr_html_()
        assert not re.search(r"\b[wW]\d+\b", result._repr_html_() + repr(result))
    assert run.summary().verdict.headline in run._repr_html_()
    assert sweep.selection.headline in sweep._repr_html_()


def test_html_escapes_names():
    run = convert_run(create_run(("lora", 1, "wiki", 0), 0.9, 1, size=20))
    run.attacks["<script>"] = run.attacks.pop("update")
    assert "<script>" not in run._repr_html_()
    assert "&lt;script&gt;" in run._repr_html_()


def test_frames_agree_with_the_scores_and_with_scikit_learn(run, score_run, sweep):
    scores, table = run.to_frame(), run.summary().to_frame().set_index("attack")
    assert list(scores["sha256"]) == run.texts["sha256"]
    for key in run.attacks:
        assert table.loc[key, "auc"] == pytest.approx(roc_auc_score(scores["side"] == "member", scores[key]))
    np.testing.assert_array_equal(score_run.to_frame()["p_value"], score_run.summary().decision.p_values)
    assert list(sweep.to_frame().groupby("step")["auc"].max()) == [point.auc.value for point in sweep.points]


def test_extraction_frames_and_figure_agree_on_the_recovered_spans(extraction):
    member_spans = extraction.to_frame().query("side == 'member' and common == 0").drop_duplicates("value_index")
    (recovered_count,) = extraction.summary().to_frame()["target"]
    assert recovered_count == member_spans["target_recovered"].sum() > 0
    assert extraction.plot().axes[0].patches[0].get_width() == recovered_count / len(member_spans)


def test_key_may_omit_the_only_reference(run):
    summary = run.summary()
    np.testing.assert_array_equal(run.scores("ref"), run.scores("ref-fake-reference"))
    assert summary.attacks["ref"] is summary.attacks["ref-fake-reference"]
    with pytest.raises(KeyError, match="Did you mean 'loss'"):
        summary.attacks["los"]
    world = fake_world(causal=True)
    with pytest.raises(dlm.AuditError, match="Choices: ref-fake-shadow-1, ref-fake-shadow-2"):
        audit_fake_model("ref", text_count=1, ref_model=world.shadows[:2]).scores("ref")


def test_figures_show_the_data_and_display_without_pyplot(run, score_run, sweep):
    figure = run.plot()
    for line, metrics in zip(figure.axes[0].lines, run.summary().attacks.values(), strict=False):
        assert np.trapezoid(line.get_ydata(), line.get_xdata()) == pytest.approx(metrics.auc.value)
    assert ElementTree.parse(io.StringIO(figure._repr_svg_())).getroot().tag.endswith("svg")
    assert run.plot("log_roc").axes[0].get_xscale() == "log"
    assert [axes.get_title() for axes in score_run.plot().axes] == ["loss"]
    assert "TPR at 10% FPR" in run.plot("attacks", metric="tpr@10%").axes[0].get_xlabel()
    losses = [point.held_out_loss.value for point in sweep.points]
    assert list(sweep.plot().axes[0].lines[0].get_xdata()) == pytest.approx(losses)
    for result, kind, message in ((run, "rocc", "Did you mean 'roc'"), (score_run, "roc", "needs known members")):
        with pytest.raises(dlm.AuditError, match=message):
            result.plot(kind)


def test_report_from_memory_equals_the_report_from_a_directory(sweep, tmp_path):
    for point in sweep.points:
        point.summary.run.write(tmp_path / "runs" / point.name)
    stored_run = dlm.load_run(tmp_path / "runs/step-1")
    assert stored_run == sweep.points[0].summary.run == pickle.loads(pickle.dumps(stored_run))
    for memory_source, directory in ((sweep, "runs"), ({"step-1": stored_run}, "runs/step-1")):
        actual = dlm.write_report(memory_source, tmp_path / "memory.md").read_text()
        assert actual == dlm.write_report(tmp_path / directory, tmp_path / "directory.md").read_text()
    table = pd.read_csv(
        dlm.write_report([stored_run, stored_run.summary(), tmp_path / "runs/step-2"], tmp_path / "a.csv")
    )
    assert set(table["run"]) == {"step-2", "lora-step-1", "lora-step-1-2"}


def test_page_from_memory_has_the_verdicts(run, extraction, tmp_path):
    path = dlm.write_report([run, extraction], tmp_path / "report.html")
    assert all(result.summary().verdict.headline[:40] in path.read_text() for result in (run, extraction))
    assert path.stat().st_mode & 0o077 == 0


def test_invalid_use_of_a_run_in_memory_is_refused(run, extraction, tmp_path):
    dry_run = audit_fake_model("loss", dry_run=True)
    assert dry_run._repr_html_() is None
    assert "no results" in repr(dry_run) + repr(dry_run.summary())
    for call, message in (
        (dry_run.to_frame, "dry_run"),
        (lambda: dlm.write_report(dry_run, tmp_path / "a.md"), "dry_run"),
        (lambda: dlm.write_report(run), "needs --out"),
        (lambda: dlm.write_report(run, tmp_path / "a.html", show_texts=True), "has no texts"),
        (lambda: dlm.write_report(extraction, tmp_path / "a.csv"), "Only an .html"),
        (lambda: dlm.write_report(run.to_frame(), tmp_path / "a.csv"), "cannot include a DataFrame"),
    ):
        with pytest.raises(dlm.AuditError, match=message):
            call()
    assert not any(tmp_path.iterdir())
