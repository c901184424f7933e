"""The tables and figures that compare runs, and `report` on a parent directory. The runs are synthetic."""

import csv
import html
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt
from sklearn.metrics import roc_auc_score, roc_curve
from support.scores import create_result, create_summary
from support.sweeps import ATTACKS, create_run, write_sweep

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.report import charts, comparison_charts, paper_table
from mimir_dlm_plugin.report.comparison import Comparison
from mimir_dlm_plugin.results.metric_selection import Metric
from mimir_dlm_plugin.runs.discovery import find_runs

pytestmark = pytest.mark.xdist_group("paper tables")
STEPS, SOURCES, SEEDS = (20, 100), ("code", "wiki"), (0, 1, 2)
SPECIAL_NAMES = ["[a] *b* _c_ `d` --e", r"=\end{tabular} 5% & #1 $x^2$ ~", "_<b>|</b> Zoë ε"]


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    directory = write_sweep(tmp_path_factory.mktemp("sweep"), steps=STEPS, sources=SOURCES, seeds=SEEDS, size=100)
    assert dlm.write_report(directory) == directory / "report.html"
    return directory


def create_comparison(*runs, metric="auc"):
    return Comparison({f"run{index}": run.summary() for index, run in enumerate(runs)}, Metric.parse(metric))


def parse_markdown_rows(text):
    """Return the HTML of each table cell, as a Markdown renderer reads `text`."""
    rendered = MarkdownIt().enable("table").render(text)
    return [re.findall(r"<t[dh]>(.*?)</t[dh]>", row) for row in re.findall(r"<tr>(.*?)</tr>", rendered, re.DOTALL)]


def format_rows(comparison):
    return parse_markdown_rows(paper_table.format_markdown(paper_table.build_paper_table(comparison)))


def compute_tpr_at_5_percent(labels, scores):
    fpr, tpr, _ = roc_curve(labels, scores, drop_intermediate=False)
    return tpr[fpr <= 0.05].max()


@pytest.mark.parametrize(("metric", "oracle"), [(None, roc_auc_score), ("tpr@5%", compute_tpr_at_5_percent)])
def test_cells_are_the_mean_and_deviation_over_seeds_with_the_best_in_bold(sweep_directory, tmp_path, metric, oracle):
    dlm.write_report(sweep_directory, tmp_path / "table.md", metric=metric)
    header, *rows = parse_markdown_rows((tmp_path / "table.md").read_text())
    assert header == ["Model", "Attack", "Passes", "Access", *SOURCES]
    assert [row[0] for row in rows] == ["lora at step 20"] * 3 + ["lora at step 100"] * 3
    assert rows[4][1:4] == ["sama", "16 + 16", "logits"]
    runs = {run.identity[1:]: run for run in map(dlm.load_run, find_runs(sweep_directory))}
    labels, cells = np.repeat([1, 0], 100), {(row[0], row[1]): dict(zip(header, row, strict=True)) for row in rows}
    for step in STEPS:
        for source in SOURCES:
            values = {
                key: [oracle(labels, runs[step, source, seed].attacks[key].scores) for seed in SEEDS] for key in ATTACKS
            }
            means = {key: f"{np.mean(seed_values):.3f}" for key, seed_values in values.items()}
            for key, mean in means.items():
                expected = f"<strong>{mean}</strong>" if mean == max(means.values()) else mean
                assert cells[f"lora at step {step}", key][source] == f"{expected} ± {np.std(values[key], ddof=1):.3f}"


def test_csv_has_one_row_for_each_run_and_attack(sweep_directory, tmp_path, run_cli):
    run_cli("report", sweep_directory, "--metric", "tpr@5%", "--out", tmp_path / "tidy.csv")
    rows = list(csv.DictReader((tmp_path / "tidy.csv").read_text().splitlines()))
    assert len({tuple(row[key] for key in ("model", "step", "source", "seed", "attack")) for row in rows}) == 36
    row = rows[-1]
    run = dlm.load_run(sweep_directory / "runs" / row["run"])
    assert [row[key] for key in ("model", "step", "source", "seed")] == ["lora", "100", "wiki", "2"]
    assert float(row["held_out_loss"]) == pytest.approx(np.mean(run.held_out_loss["target"][100:]))
    expected = compute_tpr_at_5_percent(np.repeat([1, 0], 100), run.attacks[row["attack"]].scores)
    assert float(row["tpr_at_0.05"]) == pytest.approx(expected)


def test_missing_seeds_unsupported_rates_and_differences_are_marked():
    runs = [create_run(("lora", step, "wiki", seed), 0.7, 2, size=50) for step in STEPS for seed in SEEDS]
    del runs[0].attacks["sama"]
    runs[1].settings["max_length"], runs[3].data["fingerprint"] = 64, "other"
    for run in runs[3:]:
        del run.attacks["min_k++"]
    comparison = create_comparison(*runs, metric="tpr@1%")
    rows = {row[0]: row for row in format_rows(comparison)}
    assert rows["Attack"][3:] == ["step 20", "step 100"]
    assert (rows["sama"][3][-7:], rows["sama"][4][-2:], rows["min_k++"][4]) == ("* (n=2)", " *", "-")
    latex = paper_table.format_latex(paper_table.build_paper_table(comparison))
    assert "\nThe runs on 'wiki' did not all score the same texts" in latex
    assert r"The seeds of lora at step 20 on wiki also differ in their max\_length" in latex


def test_runs_that_repeat_a_seed_are_not_averaged():
    runs = [create_run(("lora", None, "wiki", 0), auc, 2, size=50) for auc in (0.6, 0.9)]
    header, *rows = format_rows(create_comparison(*runs))
    assert header[3:] == ["lora (run0)", "lora (run1)"]
    assert "±" not in str(rows)


def test_numbers_in_model_names_are_ordered_by_value():
    runs = [create_run((name, None, "wiki", 0), 0.7, 2, size=5) for name in ("rank16", "rank8", "full")]
    assert create_comparison(*runs).checkpoints == ["full", "rank8", "rank16"]


def test_epsilon_and_the_metrics_of_score_equal_those_of_the_summary():
    scores = np.random.default_rng(0).normal([[3], [0]], size=(2, 200))
    labelled = create_summary(200, fail_above="epsilon=9", update=create_result(*scores))
    unlabelled = create_summary(200, side="unknown", update=create_result(*scores))
    for metric, expected in (
        ("epsilon", [labelled.epsilon, None]),
        ("auc_low", [labelled.attacks["update"].auc.low, None]),
        ("flagged", [None, unlabelled.decision.flagged_count]),
        ("share", [None, unlabelled.decision.share.value]),
    ):
        comparison = create_comparison(labelled.run, unlabelled.run, metric=metric)
        attacks = map(comparison.get_strongest_attack, comparison.runs)
        assert [attack and attack.estimate.value for attack in attacks] == expected


def test_names_stay_text_in_markdown_and_figures():
    runs = [create_run((name, 1, "wiki", 0), 0.7, 2, size=20) for name in SPECIAL_NAMES]
    comparison = create_comparison(*runs)
    assert format_rows(comparison)[0][3:] == [html.escape(f"{name} at step 1") for name in sorted(SPECIAL_NAMES)]
    figure = comparison_charts.plot_trends(comparison, ())["leakage_against_loss"]
    svg = ElementTree.fromstring(charts.render_figure(figure, "svg"))
    assert set(SPECIAL_NAMES) <= set(svg.itertext())


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on the PATH")
def test_latex_compiles(tmp_path):
    latin_letters = "".join(map(chr, range(0xC0, 0x180)))
    sources = [*SPECIAL_NAMES, "中文\x01", "a", "b", "c"]
    for index, source in enumerate(sources * 2):
        run = create_run((SPECIAL_NAMES[index % 2], 1, source, index), 0.7, 2, size=20)
        run.attacks["*first"], run.data["fingerprint"] = run.attacks.pop("sama"), index
        run.write(tmp_path / "runs" / str(index))
    create_run(("lora", 1, "wiki", 0), 0.7, 2, size=20).write(tmp_path / latin_letters[:96] / latin_letters[96:])
    dlm.write_report(tmp_path / "runs", tmp_path / "paper.tex", metric="tpr@1%")
    dlm.write_report([tmp_path / "runs/0", tmp_path / latin_letters[:96] / latin_letters[96:]], tmp_path / "flat.tex")
    for packages in ("booktabs", "booktabs,graphicx"):
        (tmp_path / "main.tex").write_text(
            rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
            r"\begin{table}\centering\input{paper}\end{table}\clearpage\input{flat}\end{document}"
        )
        process = subprocess.run(["pdflatex", "-halt-on-error", "main"], cwd=tmp_path, input=b"", capture_output=True)
        assert process.returncode == 0, process.stdout.decode(errors="replace")
        assert (b"Overfull" in process.stdout.partition(b"flat.tex")[0]) == ("graphicx" not in packages)


def test_trend_shows_the_strongest_attack_the_selection_and_the_gate():
    runs = [create_run(("lora", step, "wiki", 0), 0.6 + step / 500, 3 - step / 100, gate="auc=0.7") for step in STEPS]
    figures = comparison_charts.plot_trends(create_comparison(*runs), ["run0"])
    aucs = [roc_auc_score(np.repeat([1, 0], 300), run.attacks["update"].scores) for run in runs]
    losses = [np.mean(run.held_out_loss["target"][300:]) for run in runs]
    for name, x_values in (("leakage_against_step", STEPS), ("leakage_against_loss", losses)):
        series, selected, gate, _ = figures[name].axes[0].lines
        np.testing.assert_allclose(series.get_xydata().T, [x_values, aucs])
        np.testing.assert_allclose(selected.get_xydata(), [[x_values[0], aucs[0]]])
        assert gate.get_ydata()[0] == 0.7


def test_directory_report_replaces_only_its_own_files(sweep_directory, tmp_path):
    figures = {path.name: path.read_bytes() for path in (sweep_directory / "figures").iterdir()}
    assert len(figures) == 10
    for name, content in figures.items():
        assert (
            b"/FontFile2" in content if name.endswith(".pdf") else ElementTree.fromstring(content).tag.endswith("svg")
        )
    shutil.copytree(sweep_directory, tmp_path / "paper", ignore=shutil.ignore_patterns("runs"))
    dlm.write_report(sweep_directory / "runs/00", tmp_path / "paper")
    assert {path.stem for path in (tmp_path / "paper/figures").iterdir()} == {"attacks", "roc"}
    (tmp_path / "paper/figures/roc.pdf").write_text("user content")
    page = (tmp_path / "paper/report.html").read_text()
    with pytest.raises(dlm.AuditError, match=r"roc\.pdf exists and is not a report"):
        dlm.write_report(sweep_directory, tmp_path / "paper")
    assert (tmp_path / "paper/report.html").read_text() == page


def test_search_skips_superseded_hidden_and_repeated_directories(tmp_path, caplog):
    run = create_run(("lora", 1, "wiki", 0), 0.7, 2, size=5)
    for name in ("parent/a/b", "parent/a/b/format-1", "parent/.trash/c", "elsewhere"):
        run.write(tmp_path / name)
    (tmp_path / "parent/interrupted/queries").mkdir(parents=True)
    (tmp_path / "parent/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "parent/a/cycle").symlink_to(tmp_path / "parent")
    assert find_runs(tmp_path / "parent") == [tmp_path / "parent/a/b", tmp_path / "parent/link"]
    assert "interrupted has a query cache but no run.json" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([".", "--metric", "accuracy"], "is not one of auc"),
        ([".", "--metric", "tpr@100%"], "an FPR below 1"),
        ([".", "--metric", "epsilon"], "None of these runs has the metric"),
        ([".", "--out", "plot.png"], "must be a directory or end in"),
        ([".", "--out", "runs/00"], "holds a run"),
        (["runs/00"], "needs --out"),
        (["figures"], "is not a finished run"),
        (["missing"], "No such file"),
    ],
)
def test_invalid_arguments_are_refused(sweep_directory, monkeypatch, run_cli, arguments, message):
    monkeypatch.chdir(sweep_directory)
    assert message in run_cli("report", *arguments, status=2)
