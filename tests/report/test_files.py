import csv
import io
import json
import re
import shlex
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from harness.core.cell import Result
from harness.core.evidence import Geometry, GroupGeometry
from harness.report import overview
from harness.report.axes import cell_names
from harness.report.markdown import summary_md
from harness.report.page import index_html
from harness.report.status import junit_xml, status_json
from harness.report.table import cells_csv, cells_frame
from harness.report.terminal import print_summary
from harness.report.write import write_report
from harness.util.text import shell
from harness.verdict.records import Verdict
from tests.report_data import (
    BUILTIN,
    HOSTILE,
    baseline,
    broken_run,
    default_run,
    groups_of,
    hostile_run,
    judged,
    mixed_run,
    nightly_run,
    run_of,
    sample,
)


def rows(run):
    return list(csv.DictReader(io.StringIO(cells_csv(run))))


def terminal(run):
    console = Console(file=io.StringIO(), width=80)
    print_summary(run, console)
    return console.file.getvalue()


def with_evidence(cell, **changes):
    return replace(cell, result=replace(cell.result, evidence=replace(cell.result.evidence, **changes)))


def test_csv_has_requested_and_real_values():
    base, *cells = rows(default_run())
    assert (base["baseline"], base["block_size"], base["effective_block_size"]) == ("true", "auto", "16")
    expected = {
        "baseline": "false",
        "dataset": BUILTIN,
        "n": "16",
        "exact_match_strict": "0.0625",
        "exact_match_flexible": "0.0625",
        "page_bytes": "24576",
        "page_stride_bytes": "28672",
        "vllm_version": "0.30.0",
    }
    assert expected.items() <= cells[1].items()
    assert (cells[6]["effective_block_size"], cells[6]["kernel_block_size"]) == ("128", "16")
    assert (float(base["ttft_p50_ms"]), float(base["output_tokens_per_s"])) == (100, 80)


def test_the_frame_has_real_dtypes_and_leaves_text_as_it_is():
    frame = cells_frame(broken_run())
    dtypes = frame.dtypes[["baseline", "n", "page_bytes", "drop", "ttft_p50_ms", "status"]]
    assert [dtype.name for dtype in dtypes] == ["boolean", "Int64", "Int64", "Float64", "Float64", "string"]
    assert frame[frame.status == "regression"]["drop"].tolist() == [0.75]
    assert frame[frame.status == "error"].n.isna().all()
    assert cells_frame(hostile_run()).reason.iloc[-1] == HOSTILE


def test_a_cell_without_a_measurement_shows_no_figures():
    unmeasured = [row for row in rows(broken_run()) if row["status"] in ("error", "unsupported")]
    assert len(unmeasured) == 2
    for row in unmeasured:
        assert {row[name] for name in ("n", "exact_match_strict", "ttft_p50_ms", "drop")} == {""}
        assert row["reason"]


def test_failed_requests_are_not_wrong_answers():
    answers = (
        sample(0, True),
        sample(1, False, error="HTTP 500"),
        sample(2, False, " \n"),
        sample(3, True, finish_reason="length"),
        sample(4, True),
    )
    (row,) = rows(run_of(with_evidence(baseline(), samples=answers)))
    assert [row[name] for name in ("n", "failed", "empty", "cut")] == ["4", "1", "1", "1"]
    assert row["exact_match_strict"] == "0.75"
    assert "1 empty answer" in terminal(run_of(with_evidence(baseline(), samples=answers)))


def test_filters_of_other_tasks_are_shown():
    run = run_of(with_evidence(baseline(), samples=(sample(0, True, filters=("get-answer",)),)))
    (row,) = rows(run)
    assert (row["score_get-answer"], row["exact_match_strict"]) == ("1.0", "")
    assert "100.0%" in summary_md(run) and "100.0%" in terminal(run)
    assert "get-answer" in index_html(run)


@pytest.mark.parametrize(
    ("statuses", "status", "exit_code"),
    [
        (["pass", "unsupported"], "pass", 0),
        (["regression", "error"], "regression", 1),
        (["pass", "error"], "error", 3),
        (["pass", "inconclusive"], "inconclusive", 3),
        (["unsupported"], "inconclusive", 3),
        ([], "inconclusive", 3),
    ],
)
def test_status_and_junit_agree_with_the_exit_code(statuses, status, exit_code):
    base = baseline()
    run = run_of(base, *(judged(base, s, block_size=16 << at) for at, s in enumerate(statuses)))
    written = json.loads(status_json(run))
    assert (written["format"], written["status"], written["exit_code"]) == (1, status, exit_code)
    assert [cell["status"] for cell in written["cells"][1:]] == statuses
    assert sum(written["counts"].values()) == len(statuses) + 1
    totals = ElementTree.fromstring(junit_xml(run)).attrib
    assert (totals["failures"] == totals["errors"] == "0") == (exit_code == 0)
    assert int(totals["skipped"]) == statuses.count("unsupported")


def test_every_format_marks_a_fault_and_names_the_dataset():
    run = broken_run()
    for text in (summary_md(run), junit_xml(run), terminal(run)):
        assert "injected fault: kernel-block-size" in text
        assert "accuracy untested" in text or "Not tested: accuracy" in text
        assert BUILTIN in text


def test_expected_failures_are_named_everywhere_and_leave_the_run_green():
    run = nightly_run()
    status = json.loads(status_json(run))
    assert (status["status"], status["counts"]["expected"], status["anchor"]) == ("pass", 2, "runs/first-night")
    marked = [(cell["status"], cell["expected"], cell["canary"]) for cell in status["cells"][2:]]
    assert marked == [("regression", True, False), ("pass", False, False), ("regression", True, True)]
    assert status["cells"][2]["known_failure"]["link"] == "https://example.org/1"
    assert [row["expected"] for row in rows(run)[2:]] == ["true", "false", "true"]
    junit = ElementTree.fromstring(junit_xml(run))
    assert [junit.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["5", "0", "0", "1"]
    assert junit.find(".//skipped").get("message") == "Padded pages are misread (https://example.org/1)"
    assert "anchor runs/first-night" in summary_md(run)
    for text in (summary_md(run), " ".join(terminal(run).split())):
        assert "canary, caught" in text
        assert text.index("passes again: Slow") < text.index("still fails: Padded")


def test_one_missed_canary_among_caught_ones_is_no_pass():
    run = nightly_run()
    missed = replace(judged(run.cells[0], "inconclusive", fault="early-free"), canary=True)
    with_missed = run_of(*run.cells, missed)
    assert json.loads(status_json(with_missed))["exit_code"] == 3
    assert ElementTree.fromstring(junit_xml(with_missed)).get("errors") == "1"
    assert "canary, NOT caught" in summary_md(with_missed)
    assert "No verdict" in overview.headline(run_of(run.cells[0], run.cells[-1]))


def test_hardware_and_versions_are_named_where_they_differ_and_only_there():
    run = mixed_run()
    summary, printed, status = summary_md(run), terminal(run), json.loads(status_json(run))
    assert status["hardware"] == "A100; H100" and "Run demo · A100; H100 ·" in summary
    assert [group.title.rpartition(" · ")[2] for group in groups_of(run)] == ["H100", "A100"]
    assert (
        overview.failing_condition(run, cell_names(run))
        == "python=/opt/next/bin/python (vLLM 0.35.0) and hardware=H100"
    )
    cases = ElementTree.fromstring(junit_xml(run)).findall(".//system-out")
    for cell, written, case in zip(run.cells, status["cells"], cases, strict=True):
        version = "0.35.0" if cell.cell.python else "0.30.0"
        assert f"| {cell.id} ({cell.hardware} · vLLM {version}) |" in summary
        assert f"{cell.hardware} · vLLM {version}" in case.text
        assert written["vllm_version"] == (None if written["status"] == "error" else version)
    assert re.search(r"^sdpa python=/opt/next/bin/python +regression .*\n +vLLM 0.35.0", printed, re.MULTILINE)
    assert printed.count("\n  vLLM 0.30.0") == 6
    plain = broken_run()
    assert summary_md(plain).count("vLLM 0.") == 1 and "cores" not in groups_of(plain)[0].title


def test_foreign_text_stays_text():
    run = hostile_run()
    assert rows(run)[2]["reason"].startswith("'=1+1 </pre>")
    failure = ElementTree.fromstring(junit_xml(run).encode()).find(".//failure")
    assert "]]>" in failure.text and r"\x00\x1b[2J\ud800\u202e" in failure.text
    printed = terminal(run)
    assert "[red]x[/bold]" in printed and "\x1b" not in printed

    blocks = MarkdownIt().enable("table").parse(summary_md(run))
    inline = [child for block in blocks for child in block.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert not any("@someone" in child.content for child in inline)
    kinds = [block.type for block in blocks]
    assert [kinds.count(kind) for kind in ("heading_open", "fence", "tr_open", "html_block")] == [1, 1, 4, 0]


def test_commands_survive_the_shell():
    words = ["engine.args=[--a,'b c']", "$(echo x)", "back\\slash'\x1b\r1"]
    assert shell(words[:2]) == shlex.join(words[:2])
    echoed = subprocess.run(["bash", "-c", f"printf '%s\\0' {shell(words)}"], capture_output=True, check=True)
    assert echoed.stdout.decode().split("\0")[:-1] == words


def test_terminal_fits_80_columns_and_gives_reasons():
    printed = terminal(default_run())
    assert max(map(len, printed.splitlines())) <= 80
    assert re.search(r"^paged block_size=128 padding=none +pass +16 ", printed, re.MULTILINE)
    assert "3fa2c1" not in printed and "allocator" not in printed
    assert "a padded page cannot be split" in printed and "gsm8k could not be reached" in printed


def test_a_run_with_next_to_no_evidence_is_still_reported(tmp_path):
    base = baseline()
    crashed = replace(base, result=Result("error", "died"), verdict=Verdict("error", "died"))
    vague = with_evidence(judged(base), geometry=Geometry(groups=(GroupGeometry("Spec", 2),)), timings=())
    blind = with_evidence(judged(base, block_size=32), geometry=None, samples=(sample(0, False, error="500"),))
    write_report(run_of(crashed, vague, blind), tmp_path)
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"index.html", "summary.md", "junit.xml", "status.json", "cells.csv"}
    assert "No verdict on 1 cell" in (tmp_path / "index.html").read_text()


def test_a_crash_is_a_regression_without_figures():
    base = baseline()
    crashed = replace(judged(base, "error"), verdict=Verdict("regression", "crashed twice", ("crash",)))
    row = rows(run_of(base, crashed))[1]
    assert (row["status"], row["detectors"], row["exact_match_flexible"]) == ("regression", "crash", "")
