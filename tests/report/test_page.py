import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from harness.report.write import write_report
from tests.report_data import (
    BUILTIN,
    broken_run,
    crowded_run,
    default_run,
    eighteen_cells,
    hostile_run,
    large_run,
    mixed_run,
    nightly_run,
)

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

    def open_page(build, fragment=""):
        directory = tmp_path_factory.getbasetemp() / build.__name__
        if not directory.exists():
            write_report(build(), directory)
        page.goto((directory / "index.html").as_uri() + fragment)
        return page

    yield open_page
    page.close()
    assert not errors
    assert len({url.partition("#")[0] for url in requests}) == 1


def test_first_screen_holds_the_verdict_and_the_whole_grid(show):
    page = show(default_run)
    expect(page.locator("h1")).to_contain_text("No regression in 7 measured cells")
    expect(page.locator(".verdict")).to_contain_text("In 7 passing cells: logprobs agree.")
    expect(page.locator(".verdict")).not_to_contain_text("beyond the window")
    expect(page.get_by_text("A cell is one engine configuration.")).to_be_in_viewport()
    expect(page.locator(".group")).to_contain_text(BUILTIN)
    expect(page.locator(".group")).to_contain_text("5-shot (shared shots), answers of 8 to 48 tokens")
    expect(page.locator(".heatmap")).to_be_in_viewport(ratio=0.99)
    assert page.locator(".tile .badge").all_inner_texts() == ["✓ pass"] * 7 + ["∅ unsupported"]
    assert page.locator(".plots svg").count() == 6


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


def test_the_filter_reads_the_pages_own_wording_and_no_hidden_value(show):
    page = show(crowded_run)
    where = page.locator(".verdict dd b").first.inner_text().partition(" has ")[2]
    for words, rows in {
        where: 2,
        "backend=FLASHINFER and block_size=128": 2,
        "Block_Size = 48, 128": 16,
        "block_size=12": 0,
        "status=regression": 2,
        "padding=align; or backend=FLASHINFER and block_size=16": 21,
        "FLASHINFER block_size=128 padding=align": 1,
        "backend=FLASHINFER stopped early": 1,
        "FLASH_ATTN-b32-none-integrated-3fa2c1": 1,
        "stock": 0,
        "allocator=stock": 1,
        "(": 40,
        "size=16": 0,
        "backend=FLASHINFER, padding=align": 5,
        "backend=FLASHINFER,FLASH_ATTN,padding=align": 10,
        "block_size!=16": 33,
        "block_size != 16,32 and status!=pass,baseline": 2,
        "3fa": 0,
        "21": 0,
        "FLASH_ATTN 48": 2,
    }.items():
        page.get_by_label("Filter cells").fill(words)
        assert page.locator("#cells tbody tr:visible").count() == rows, words
    for words, hint in {
        "backend=FLASHINFER, kernel=16": "0 of 41 cells. No key is called kernel",
        "block_size>16": "Use = or !=",
        "block_size=12": "block_size has ",
    }.items():
        page.get_by_label("Filter cells").fill(words)
        expect(page.locator("output")).to_contain_text(hint)


def test_the_filter_reads_values_that_hold_spaces(show):
    page = show(mixed_run)
    page.get_by_role("link", name="All cells with those values").click()
    expect(page.get_by_label("Filter cells")).to_have_value(
        "python=/opt/next/bin/python (vLLM 0.35.0) and hardware=H100"
    )
    expect(page.locator("output")).to_have_text("2 of 10 cells")
    page.get_by_label("Filter cells").fill("sdpa python=/opt/next/bin/python")
    expect(page.locator("output")).to_have_text("2 of 10 cells")


def test_the_link_to_cells_in_trouble_replaces_the_filter_and_back_restores_it(show):
    page = show(broken_run)
    rows = page.locator("#cells tbody tr:visible")
    page.get_by_label("Filter cells").fill("backend=paged")
    page.get_by_label("Status").select_option("pass")
    page.get_by_role("link", name="All 3 cells in trouble").click()
    expect(rows).to_have_count(3)
    expect(rows.first).to_be_in_viewport()
    page.go_back()
    expect(rows).to_have_count(1)
    page.goto("about:blank")
    page.go_back()
    expect(page.get_by_label("Filter cells")).to_have_value("backend=paged")
    expect(rows).to_have_count(1)


def test_a_link_to_an_unknown_cell_says_so_and_offers_its_namesake(show):
    page = show(crowded_run, "#cell-FLASH_ATTN-b32-none-integrated-00000000")
    notice = page.get_by_role("alert")
    expect(notice).to_contain_text("no cell FLASH_ATTN-b32-none-integrated-00000000")
    notice.get_by_role("link", name="FLASH_ATTN block_size=32 padding=none").click()
    expect(notice).to_have_count(0)
    sheet = page.get_by_role("dialog")
    expect(sheet).to_contain_text("Measure this cell again")
    sheet.get_by_role("button", name="Copy").first.click()
    expect(sheet.get_by_role("button").first).to_have_text(re.compile("Copied|Selected"))


def test_failing_cells_are_in_every_plot_and_on_screen_at_both_widths(show):
    page = show(crowded_run)
    expect(page.locator(".tile.regression").first).to_contain_text(re.compile("stopped early.*-100.0 points n=1", re.S))
    for plot in page.locator(".plots figure", has_not_text="Accuracy against throughput").all():
        expect(plot).to_contain_text("FLASHINFER block_size=128 padding=align")
        expect(plot).to_contain_text("regression: FLEX_ATTENTION block_size=128 padding=align")
    overflowing = (
        "[...document.querySelectorAll('main .scroll')].filter(box => box.scrollWidth > box.clientWidth).length"
    )
    assert page.evaluate(overflowing) == 0
    page.set_viewport_size({"width": 390, "height": 800})
    rightmost = "parts => Math.max(...parts.map(part => part.getBoundingClientRect().right))"
    assert page.locator(".tile, .plots text, .plots use").evaluate_all(rightmost) <= 390
    page.locator(".plots a").first.click()
    expect(page.get_by_role("dialog")).to_contain_text("1 of 16 answered, then stopped early")


def test_the_dark_theme_reaches_the_plots(show):
    page = show(broken_run)
    fills = "texts => texts.map(text => Math.max(...getComputedStyle(text).fill.match(/\\d+/g)))"
    light = page.locator(".plots text").evaluate_all(fills)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 24, 29)")
    dark = page.locator(".plots text").evaluate_all(fills)
    assert max(light) <= 180 < min(dark)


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
    page.locator(".group p", has_text="canary, caught").get_by_role("link").click()
    expect(page.get_by_role("dialog")).to_contain_text("Its status is ✖ regression, as expected of a fault")


def test_the_heat_map_names_hardware_versions_and_the_anchor_even_in_a_narrow_window(show):
    page = show(mixed_run)
    page.set_viewport_size({"width": 375, "height": 700})
    expect(page.locator("main > .aside").first).to_contain_text("A100; H100 · anchor runs/first-night")
    expect(page.locator(".group h2")).to_contain_text(["H100", "A100"])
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
    assert page.locator("img").count() == 0
    expect(page.locator(".plots svg").first).to_contain_text("</pre></script>")


def test_200_broken_cells_fit_the_size_limits(tmp_path):
    write_report(large_run(wrong_text='<"&' * 1000, broken=lambda backend, size: True), tmp_path)
    assert (tmp_path / "index.html").stat().st_size < 10_000_000
    assert (tmp_path / "summary.md").stat().st_size < 65_536
    assert len((tmp_path / "cells.csv").read_text().splitlines()) == 202


def test_the_explanation_and_the_worst_of_18_cells_are_on_a_laptops_first_screen(show):
    page = show(eighteen_cells)
    expect(page.locator(".cause")).to_contain_text("best explanation: tokens 16-31 are another request's")
    expect(page.locator(".cause")).to_be_in_viewport(ratio=1)
    expect(page.locator(".tile.regression")).to_be_in_viewport(ratio=0.99)
    page.locator(".tile.regression").click()
    for words in ("A tracer is", "A step is", "The bound is", "Largest error in decode", "context length", "KV head"):
        expect(page.get_by_role("dialog").get_by_text(words).first).to_be_in_viewport()


def test_a_phone_keeps_the_names_while_the_table_scrolls(show):
    page = show(broken_run)
    page.set_viewport_size({"width": 375, "height": 700})
    page.get_by_role("button", name="kernel block").scroll_into_view_if_needed()
    assert page.locator("#all .scroll").evaluate("box => box.scrollLeft") > 100
    assert page.locator("#cells tbody a").first.bounding_box()["x"] >= 0
