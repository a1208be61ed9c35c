"""The HTML pages, in Chromium."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

SUITE = """
    def train(profiler, rows):
        model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))
        optimizer = torch.optim.Adam(model.parameters())
        profiler(lambda: (model(torch.ones(rows, 256)).sum().backward(), optimizer.step()), steps=5)

    @pytest.mark.gpu_budget(mb=10, rerun=False)
    @pytest.mark.parametrize("rows", [8, 4096], ids=["<script>alert(1)</script>" + "w" * 400, None])
    def test_it(profiler, rows):
        profiler.extra_info["note"] = "</details><h1>mine"
        train(profiler, rows)
"""


@pytest.fixture(scope="module")
def browser():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("Chromium and its driver are not installed")
    options = webdriver.ChromeOptions()
    for argument in ("--headless=new", "--disable-background-networking"):
        options.add_argument(argument)
    if os.name == "posix" and os.geteuid() == 0:  # Chromium refuses to start as root otherwise.
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as it:
        it.set_network_conditions(offline=True, latency=0, throughput=0)
        yield it


def find(where, selector):
    return where.find_elements(By.CSS_SELECTOR, selector)


def assert_self_contained_and_tidy(browser):
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == [] and not find(browser, "script")
    assert len(find(browser, "h1")) == 1
    for width in (1300, 500):
        browser.set_window_size(width, 900)
        page = "document.documentElement"
        assert browser.execute_script(f"return {page}.scrollWidth <= {page}.clientWidth")


def test_the_report_shows_failures_first_and_draws_what_was_measured(suite, browser):
    suite.write(SUITE)
    result = suite.check("--gpu-budget-report=page.html", "--gpu-budget-level=detailed")
    browser.get((suite.path / "page.html").as_uri())
    assert_self_contained_and_tidy(browser)
    browser.set_window_size(1300, 900)
    failed, passed = find(browser, "details")
    assert "FAILED (budget) test_it.py::test_it[4096]" in failed.text
    assert all(part in failed.text for part in ("Phases", "Sequential.0", "halve the batch"))
    assert "<script>alert(1)</script>" in passed.text and "</details><h1>mine" in passed.text

    over, under = find(browser, ".overview .track")
    peaks = [test.peak for test in result.tests.values()]
    assert find(under, ".fill")[0].rect["width"] / under.rect["width"] == pytest.approx(
        peaks[0] / 10, abs=0.01
    )
    mark = find(over, ".mark")[0].rect["x"] - over.rect["x"]
    assert mark / over.rect["width"] == pytest.approx(10 / peaks[1], abs=0.02)

    areas, (limit,) = find(failed, "polygon"), find(failed, ".limit")
    bottom = areas[0].rect["y"] + areas[0].rect["height"]
    height = bottom - min(area.rect["y"] for area in areas)
    assert height / (bottom - limit.rect["y"]) == pytest.approx(peaks[1] / 10, rel=0.03)
    assert len({area.value_of_css_property("fill") for area in areas}) == len(areas) >= 4


def test_the_history_plots_each_figure_and_marks_its_steps(suite, browser, gpubudget):
    suite.write("@pytest.mark.gpu_budget(mb=99)\ndef test_it(): mib(knob('SIZE', 0))")
    for number, size in enumerate((4, 4, 8)):
        suite.check(f"--gpu-budget-report=runs/{number}.json", SIZE=size)
    assert gpubudget("history", "runs", "-o", "history.html")[0] == 0
    browser.get((suite.path / "history.html").as_uri())
    assert_self_contained_and_tidy(browser)
    first, second, third = find(browser, "circle")
    assert first.rect["y"] == second.rect["y"] > third.rect["y"]
    assert find(browser, "circle.marked") == [third]
