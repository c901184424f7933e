"""The manual's examples run, and its links, flags and glossary agree with the code."""

import json
import re
import runpy
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from support import manual
from support.manual import GUIDE_PAGES, REPOSITORY_ROOT, read_code_blocks
from support.model_factory import build_checkpoint, create_sentences

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.cli import main
from mimir_dlm_plugin.report.glossary import TERMS

PAGES = sorted(
    path.relative_to(REPOSITORY_ROOT).as_posix()
    for pattern in ("*.md", "docs/*.md")
    for path in REPOSITORY_ROOT.glob(pattern)
)
# test_callback.py and test_plugin_tutorial.py run the examples of these pages.
PAGES_TESTED_ELSEWHERE = ["docs/callback.md", "docs/plugins.md"]


@pytest.fixture
def run_page(tmp_path, monkeypatch, run_cli, skip_figures):
    """Return a function that follows a page in `tmp_path`, in this process, and returns its Python namespace."""
    monkeypatch.chdir(tmp_path)
    # Other tests cover these steps, which are slow whatever the size of the model.
    monkeypatch.setattr("mimir_dlm_plugin.report.charts.render_figure", lambda *_: b"<svg/>")
    monkeypatch.setattr("mimir_dlm_plugin.utils.key_derivation._COST", 2)

    def run_command(command):
        match command:
            case ["mimir-dlm", *arguments]:
                run_cli(*arguments, status=manual.get_expected_status(command))
            case ["python", script]:
                runpy.run_path(script)
            case _:
                pytest.fail(f"No test can run the command {command}.")

    def run(page, **namespace):
        for filename, language, source in read_code_blocks(page):
            if filename:
                Path(filename).write_text(source)
            elif language == "python":
                exec(source, namespace)
            elif language == "sh":
                for command in manual.split_commands(source):
                    run_command(command)
        return namespace

    return run


def read_json(path):
    return json.loads(Path(path).read_text())


def test_walkthrough_runs_with_trl(tmp_path, monkeypatch, run_page):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    manual.create_walkthrough_inputs(tmp_path)
    run_page("docs/walkthrough.md")
    summary = read_json("audit/summary.json")
    assert {"update", "update@prompt"} <= summary["attacks"].keys()
    assert summary["canaries"]["levels"] and summary["epsilon"] is not None
    assert summary["at_risk"]["audited_ids"] == summary["at_risk"]["audited_records"] > 0
    assert "number" in read_json("extracted/summary.json")["extraction"]["span_types"]
    assert len(read_json("checkpoints/summary.json")["selection"]["candidates"]) == 2
    assert Path("handover.html").exists()


def test_guide_examples_run(tmp_path, run_page, isolate_checkout):
    manual.create_guide_inputs(tmp_path)
    for page in GUIDE_PAGES:
        run_page(page)
    assert "shadow labels" in Path("handover.html").read_text()
    assert read_json("private/finetune.json")["privacy"]
    assert "rarity" in Path("paper/table.tex").read_text()
    assert "sama" in dlm.load_run("mimir_results/trial/tuned/orders").attacks


def test_python_examples_run(tmp_path, run_page):
    for seed, name in enumerate(("base", "tuned")):
        build_checkpoint("roberta", tmp_path / name, seed)
    namespace = run_page("docs/python.md", members=create_sentences(8, 0), nonmembers=create_sentences(8, 1))
    assert len(namespace["decision"].p_values) == 5
    assert "min_k" in Path("table.md").read_text()


def test_plugin_reference_examples_define_plugins(run_page):
    namespace = run_page("docs/plugin-reference.md")
    adapters = []
    namespace["register_adapters"](adapters.append)
    assert [plugin.name for plugin in (*adapters, namespace["FirstToken"]())] == ["mine", "first_token"]


def test_every_page_with_examples_is_tested():
    pages = {page for page in PAGES if {"sh", "python"} & {block.language for block in read_code_blocks(page)}}
    separate_pages = [f"docs/{name}.md" for name in ("walkthrough", "python", "plugin-reference")]
    assert pages == {*GUIDE_PAGES, *separate_pages, *PAGES_TESTED_ELSEWHERE}


def parse_page(path):
    return MarkdownIt().enable("table").parse(path.read_text())


def list_anchors(path):
    """Return the anchors that GitHub gives the headings of a page."""
    tokens = parse_page(path)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_relative_links(path):
    children = [child for token in parse_page(path) for child in token.children or ()]
    links = [child.attrs.get("href") or child.attrs.get("src") for child in children]
    return [link for link in links if link and not link.startswith("https://")]


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    path = REPOSITORY_ROOT / page
    for link in list_relative_links(path):
        filename, _, anchor = link.partition("#")
        target = path.parent / filename if filename else path
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link


def test_readme_links_to_every_page():
    assert set(PAGES) - set(list_relative_links(REPOSITORY_ROOT / "README.md")) == {"README.md"}


def test_glossary_has_the_definitions_of_the_report():
    rows = re.findall(r"^\| (.+?) \| (.+) \|$", (REPOSITORY_ROOT / "docs/glossary.md").read_text(), re.MULTILINE)
    assert {(name, term.definition) for name, term in TERMS.items()} <= set(rows)


def test_documented_flags_exist(capsys):
    for command in ("run", "sweep", "extract", "split", "finetune", "shadow", "report", "trace"):
        with pytest.raises(SystemExit):
            main([command, "--help"])
    flag_pattern = re.compile(r"(?<![\w-])--[a-z_]+\b")
    accepted_flags = {*flag_pattern.findall(capsys.readouterr().out), "--editable", "--specific_source"}
    # These pages have the flags of MIMIR and of the benchmarks.
    for page in set(PAGES) - {"docs/mimir.md", "docs/benchmarks.md"}:
        assert set(flag_pattern.findall((REPOSITORY_ROOT / page).read_text())) <= accepted_flags, page
