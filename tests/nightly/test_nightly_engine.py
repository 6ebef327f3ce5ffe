"""Three nights of the CPU preset's steps on the real engine, with a regression in the second."""

import io
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect, sync_playwright
from rich.console import Console

from harness.analysis.judging import judge_run
from harness.config.grid import literal
from harness.nightly import notice
from harness.nightly.main import Request, run_night
from harness.store.run import RunFolder

pytestmark = [pytest.mark.engine, pytest.mark.long]  # CI runs a real night in a job of its own.

# With this the engine normalises wrongly. The harness is not told.
MISCOMPUTING = literal("engine.args", """--hf-overrides '{"rms_norm_eps": 0.01}'""")
ONE_CELL = ("backend=paged", "block_size=128", "padding=none", "allocator=integrated", "baseline.engine.args=[]")


def test_three_nights_with_a_regression_in_the_second(launchers, tiny_model, tmp_path, monkeypatch):
    report, job, known = tmp_path / "reports" / "nightly", tmp_path / "job.md", tmp_path / "known.yaml"
    monkeypatch.setattr(notice, "_append", lambda _, content: job.write_bytes(content))  # A variable costs a launcher.
    known.write_text("- {cell: {backend: paged}, reason: it drifted, link: 'https://example.org/1'}")

    def night(*overrides):
        folders = [literal(f"{name}_dir", tmp_path / name) for name in ("runs", "reports")]
        quick = [literal("model", tiny_model), "accuracy.max_tokens=12", "timing.concurrency=[]", *ONE_CELL]
        quick += ["parts=[]", "tracer.enabled=false"]
        request = Request(("experiment=nightly-cpu", *folders, *quick, *overrides))
        code = run_night(request, Console(file=io.StringIO()), launchers)
        status = json.loads((report / "status.json").read_text())
        failures = ElementTree.parse(report / "junit.xml").findall(".//failure")
        assert (status["exit_code"], len(failures)) == (code, code), status["night"]["reason"]
        assert [cell["status"] for cell in status["cells"] if cell["canary"]] == ["regression"]
        run = judge_run(RunFolder(Path(status["night"]["run"])))
        (cell,) = (cell for cell in run.cells if not (cell.canary or cell.is_baseline))
        return status, run, {found.reference: found.status for found in cell.verdict.comparisons}

    first, first_run, verdicts = night()
    assert (first["night"]["outcome"], first["night"]["anchor"], verdicts) == ("good", True, {"baseline": "pass"})

    second, _, verdicts = night(MISCOMPUTING)
    assert second["night"]["outcome"] == "regression" and job.read_text().startswith("# Nightly: REGRESSION")
    assert verdicts == dict.fromkeys(("against", "anchor", "baseline"), "regression")

    third, third_run, verdicts = night(literal("known_failures", known))
    assert third["night"]["outcome"] == "good" and third["against"] == third["anchor"] == first["night"]["run"]
    assert verdicts == dict.fromkeys(("against", "anchor", "baseline"), "pass")
    assert "Known failure passes again" in job.read_text()
    assert min(cell.result.finished_at for cell in third_run.cells) > first_run.cells[-1].result.finished_at
    assert third["night"]["name"] in (report / "history" / "index.html").read_text()
    assert 'href="history/index.html"' in (report / "index.html").read_text()
    follow_history_to_the_cell(report / "history" / "index.html", second)


def follow_history_to_the_cell(page, night):
    (cell_id,) = (cell["cell"] for cell in night["cells"] if not (cell["canary"] or cell["baseline"]))
    assert f"#cell-{cell_id}" in page.read_text()
    if not (chromium := shutil.which("chromium")):
        return
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        tab = browser.new_page(offline=True)
        tab.goto(page.as_uri())
        event = tab.locator(".event", has_text="Recovered: status").first
        event.locator("summary").first.click()
        expect(event).to_contain_text("engine.args")
        expect(event).not_to_contain_text("code")
        event.get_by_role("link", name="first bad run").click()
        expect(tab.get_by_role("dialog")).to_contain_text(cell_id)
        expect(tab.get_by_role("dialog").locator("h2")).to_contain_text("regression")
