"""The page for several runs, rendered in a browser. The runs are synthetic."""

import pytest
from support.sweeps import write_sweep
from test_report import HTML_INJECTION_TEXT, open_page
from test_report import browser as browser

import mimir_dlm_plugin as dlm

pytestmark = pytest.mark.xdist_group("report")


@pytest.fixture(scope="module", params=[2, 50])
def sweep_page(request, tmp_path_factory):
    """The page of a sweep whose first checkpoint is within the gate, unlike the second, and its number of runs."""
    sources = [f"source{index}" for index in range(request.param // 2)]
    directory = tmp_path_factory.mktemp("sweep")
    write_sweep(directory, models=[HTML_INJECTION_TEXT], steps=(10, 20), sources=sources, gate="auc=0.7")
    (directory / "runs/01").rename(directory / "runs/#1 ?")
    (directory / "runs/#1 ?/report.html").write_text("<title>the run's page</title>")
    return dlm.write_report(directory, directory / "pages/sweep.html"), request.param


@pytest.mark.parametrize("width", [1280, 360])
def test_sweep_page_opens_with_the_selection_and_has_one_row_for_each_run(browser, sweep_page, width):
    path, run_count = sweep_page
    evaluate = open_page(browser, path, width)
    assert evaluate("document.documentElement.scrollWidth") <= width
    assert evaluate("document.querySelector('#selection').getBoundingClientRect().top") < 150
    assert f"{HTML_INJECTION_TEXT} at step 10" in evaluate("document.querySelector('#selection .title').innerText")
    assert evaluate("document.querySelectorAll('script, img[src=x]').length") == 0
    assert evaluate("[...document.querySelectorAll('.verdict')].filter(box => box.checkVisibility()).length") == 1
    assert evaluate("[...document.querySelectorAll('.trends img')].filter(image => image.naturalWidth).length") == 3
    assert evaluate("document.querySelectorAll('#runs tbody tr').length") == run_count
    assert evaluate("document.querySelectorAll('#tests .rise').length") == run_count // 2
    assert evaluate("document.querySelectorAll('#runs .selected tr').length") == run_count // 2


def test_sweep_page_prints_its_tables_and_links_to_the_details(browser, sweep_page):
    path, run_count = sweep_page
    evaluate = open_page(browser, path, 700)
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})
    is_visible = evaluate(
        "['#tests', '.attacks', '#details'].map(key => document.querySelector(key).checkVisibility())"
    )
    printed_width = evaluate("document.documentElement.scrollWidth")
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": ""})
    assert is_visible == [True, True, False]
    assert printed_width <= 700
    evaluate("document.querySelector('#runs tbody:last-child a').click()")
    assert evaluate("document.querySelector(':target').parentElement.open")
    assert "checkpoint-20" in evaluate("document.querySelector(':target').innerText")
    if run_count == 2:
        assert evaluate("document.querySelectorAll(':target img').length") > 3
    else:
        browser.get(evaluate("document.querySelector('.run-details .exports a').href"))
        assert browser.title == "the run's page"
