import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from harness.report.write import write_report
from tests.report_data import BUILTIN, broken_run, default_run, hostile_run, large_run, mixed_run, nightly_run

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def show(browser, tmp_path_factory):
    """Opens a run's page, and fails the test if the page raises an error or loads anything else."""
    page = browser.new_page(viewport={"width": 1280, "height": 720}, offline=True)
    errors, requests = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))

    def open_page(build):
        directory = tmp_path_factory.getbasetemp() / build.__name__
        if not directory.exists():
            write_report(build(), directory)
        page.goto((directory / "index.html").as_uri())
        return page

    yield open_page
    page.close()
    assert not errors
    assert len([url for url in requests if not url.startswith("data:")]) == 1


def test_first_screen_holds_the_verdict_and_the_whole_grid(show):
    page = show(default_run)
    expect(page.locator("h1")).to_contain_text("No regression in 7 measured cells")
    expect(page.locator(".verdict")).to_contain_text("the passes: logprobs agree (7 cells). Accuracy untested")
    expect(page.locator(".verdict")).not_to_contain_text("beyond the window")
    expect(page.get_by_text("A cell is one engine configuration.")).to_be_in_viewport()
    expect(page.locator(".family")).to_contain_text(BUILTIN)
    expect(page.locator(".family")).to_contain_text("5-shot (shared shots), answers of 8 to 48 tokens")
    expect(page.locator(".heatmap")).to_be_in_viewport(ratio=0.99)
    assert page.locator(".tile .badge").all_inner_texts() == ["✓ pass"] * 7 + ["∅ unsupported"]
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 6


def test_a_click_opens_the_evidence_and_escape_closes_it(show):
    page = show(broken_run)
    expect(page.locator(".verdict pre")).to_contain_text("kvharness diagnose runs/demo/cells/paged-b128")
    page.locator(".tile.regression").click()
    sheet = page.get_by_role("dialog")
    assert sheet.locator(".flip").first.locator("mark").all_inner_texts() == [" 4", " 5"]
    for text in (
        "injected fault",
        "kvharness sweep backend=paged",
        "name=demo-rerun remeasure=true",
        "8 kernel blocks of 16 tokens",
        "last line",
    ):
        expect(sheet).to_contain_text(text)
    page.keyboard.press("Escape")
    expect(sheet).to_have_count(0)
    expect(page.locator(".tile.regression")).to_be_focused()
    page.locator(".tile.error").click()
    expect(sheet).to_contain_text("the engine used 16")
    expect(sheet).not_to_contain_text("strict")


def test_the_table_sorts_and_filters(show):
    page = show(broken_run)
    rows = page.locator("#cells tbody tr:visible")
    heading = page.get_by_role("button", name="tokens/s")
    heading.click()
    expect(rows.nth(5)).to_contain_text("regression")
    heading.click()
    expect(rows.first).to_contain_text("regression")
    page.get_by_label("Filter cells").fill("backend=paged")
    expect(rows).to_have_count(3)
    page.get_by_label("Status").select_option("pass")
    expect(rows).to_have_count(1)


def test_a_narrow_window_does_not_scroll_sideways(show):
    page = show(broken_run)
    page.set_viewport_size({"width": 375, "height": 700})
    expect(page.locator(".verdict pre")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    page.locator(".tile.regression").click()
    assert page.get_by_role("dialog").evaluate("sheet => sheet.scrollWidth") <= 375


def test_expected_cells_say_why_and_the_canary_is_no_axis(show):
    page = show(nightly_run)
    expect(page.locator(".verdict")).to_contain_text("Take what passes again off the list")
    assert page.locator(".tile .mark").all_inner_texts() == ["known failure", "known failure, passes again"]
    expect(page.locator(".heatmap")).not_to_contain_text("fault")
    page.locator(".family p", has_text="canary, caught").get_by_role("link").click()
    expect(page.get_by_role("dialog")).to_contain_text("Its status is ✖ regression, as expected of a fault")


def test_the_heat_map_names_hardware_versions_and_the_anchor_even_in_a_narrow_window(show):
    page = show(mixed_run)
    page.set_viewport_size({"width": 375, "height": 700})
    expect(page.locator("main > .aside").first).to_contain_text("A100; H100 · anchor runs/first-night")
    expect(page.locator(".family h2")).to_contain_text(["H100", "A100"])
    expect(page.locator(".tile")).to_contain_text(["vLLM 0.30.0", "vLLM 0.35.0"] * 4, use_inner_text=True)
    expect(page.locator(".tile.regression")).to_contain_text("reference: anchor", use_inner_text=True)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_model_output_is_shown_as_text(show):
    page = show(hostile_run)
    page.locator(".tile.regression").click()
    answer = page.get_by_role("dialog").locator(".pair pre").nth(1)
    expect(answer).to_contain_text("</pre></script><img src=x")
    expect(answer).to_contain_text(r"\x00\x1b[2J\ud800\u202e 漢字")
    assert page.title() != "ran"
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 6


def test_200_broken_cells_fit_the_size_limits(tmp_path):
    write_report(large_run(wrong_text='<"&' * 1000, broken=lambda backend, size: True), tmp_path)
    assert (tmp_path / "index.html").stat().st_size < 10_000_000
    assert (tmp_path / "summary.md").stat().st_size < 65_536
    assert len((tmp_path / "cells.csv").read_text().splitlines()) == 202
