"""The HTML report, rendered in a browser, and exported tables."""

import csv
import os
import shutil

import pytest
from support.environment import skip_or_fail
from support.model_factory import write_jsonl

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.report.tables import to_csv

HTML_INJECTION_TEXT = "<script>document.title='run'</script> <img src=x> w1 & w2"
pytestmark = pytest.mark.xdist_group("report")


@pytest.fixture(scope="module")
def runs_directory(masked_fixture, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    attacks = ["rarity", "trajectory:masks=2,classifier=logistic", *(f"min_k:k={step / 20}" for step in range(18))]
    masked_fixture.audit(attacks, out=directory / "twenty", no_controls=False)
    members = write_jsonl(directory / "members.jsonl", [HTML_INJECTION_TEXT, *masked_fixture.members[:5]])
    masked_fixture.audit(
        ["ref", "loss"], members=members, nonmembers=masked_fixture.nonmember_file, out=directory / "=two<b>"
    )
    return directory


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    browser_path, driver_path = (
        shutil.which("chromium") or shutil.which("chromium-browser"),
        shutil.which("chromedriver"),
    )
    if not (browser_path and driver_path):
        skip_or_fail("chromium and chromedriver are not on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = browser_path
    for flag in (
        "headless",
        "disable-gpu",
        "disable-quic",
        "no-first-run",
        "disable-background-networking",
        "disable-component-update",
        "disable-sync",
    ):
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as session:
        yield session


def open_page(browser, path, width):
    """Load `path` at a viewport of `width` pixels. Return a function that evaluates JavaScript in the page."""
    browser.execute_cdp_cmd(
        "Emulation.setDeviceMetricsOverride", {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    )
    browser.get(path.as_uri())
    return lambda expression: browser.execute_script(f"return {expression}")


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize(("name", "attack_count", "image_count"), [("=two<b>", 2, 5), ("twenty", 20, 35)])
def test_page_fits_the_viewport_and_loads_no_external_resource(
    browser, runs_directory, name, attack_count, image_count, width
):
    evaluate = open_page(browser, runs_directory / name / "report.html", width)
    assert evaluate("document.documentElement.scrollWidth") <= width
    assert evaluate("document.querySelector('.verdict').getBoundingClientRect().top") < 150
    assert evaluate("document.querySelector('tbody').rows.length") == attack_count
    assert evaluate("[...document.images].filter(image => image.naturalWidth > 0).length") == image_count
    assert evaluate("performance.getEntriesByType('resource').length") == 0


def test_overview_fits_the_first_screen_and_print_hides_nothing(browser, runs_directory):
    evaluate = open_page(browser, runs_directory / "twenty/report.html", 1280)
    assert evaluate("document.querySelector('.overview').getBoundingClientRect().bottom") < 900
    assert evaluate("document.querySelector('time').dateTime") == dlm.load_run(runs_directory / "twenty").date
    assert not evaluate("document.querySelector('details table').checkVisibility()")
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})
    try:
        # The width of A4 paper within the margins.
        evaluate = open_page(browser, runs_directory / "twenty/report.html", 680)
        assert evaluate("document.querySelector('details table').checkVisibility()")
        assert evaluate("document.documentElement.scrollWidth") <= 680
    finally:
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": ""})


def test_texts_are_hidden_by_default_and_html_escaped_when_shown(browser, runs_directory, run_cli):
    assert (
        "w1" not in open_page(browser, runs_directory / "=two<b>/report.html", 1280)("document.body.innerText").split()
    )
    run_cli("report", runs_directory / "=two<b>", "--out", runs_directory / "shown.html", "--show_texts")
    evaluate = open_page(browser, runs_directory / "shown.html", 360)
    assert HTML_INJECTION_TEXT in evaluate("document.body.innerText")
    assert evaluate("document.documentElement.scrollWidth") <= 360
    assert evaluate("document.querySelectorAll('script, b, img[src=x]').length") == 0
    assert evaluate("document.querySelectorAll('mark').length") > 5
    assert (runs_directory / "shown.html").stat().st_mode & 0o077 == 0


def test_combined_report_warns_only_if_text_sets_differ(runs_directory, masked_fixture, run_cli, tmp_path):
    masked_fixture.audit("loss", out=tmp_path / "same")
    for other_run, expects_warning in ((runs_directory / "=two<b>", True), (tmp_path / "same", False)):
        run_cli("report", runs_directory / "twenty", other_run, "--out", tmp_path / "joined.html")
        assert ("did not all score the same texts" in (tmp_path / "joined.html").read_text()) == expects_warning


def test_tables_are_exported_with_escaped_names(runs_directory, tmp_path):
    for suffix in ("csv", "md", "tex"):
        dlm.write_report([runs_directory / "=two<b>", runs_directory / "twenty"], tmp_path / f"table.{suffix}")
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert len(rows) == 22
    assert rows[0]["run"] == "'=two<b>"
    assert float(rows[0]["auc"]) == dlm.load_run(runs_directory / "=two<b>").summary().primary_attack.auc.value
    assert r"| =two\<b\>" in (tmp_path / "table.md").read_text()
    assert r"min\_k\_k-0.05" in (tmp_path / "table.tex").read_text()


def test_csv_cells_are_escaped_against_formula_injection():
    assert to_csv([["=1+1", " @x", "-a", -1.5, "plain"]]) == "'=1+1,' @x,'-a,-1.5,plain\n"
