"""What a reader learns of a tracer's cell: what failed, what was not tested, and on which deployment."""

import json
import re
import shlex
from dataclasses import replace
from html import unescape
from xml.etree import ElementTree

import pytest

from harness.config.grid import expand
from harness.core.cell import Activity, Result
from harness.core.evidence import GroupGeometry
from harness.core.trace import Coverage
from harness.report.axes import cell_names
from harness.report.markdown import summary_md
from harness.report.next_step import next_step
from harness.report.page import index_html
from harness.report.status import junit_xml, status_json
from harness.report.table import cells_csv
from harness.report.tracer import smallest_column
from tests.report.test_files import rows, terminal, with_evidence
from tests.report_data import (
    HOSTILE,
    WRONG_STEPS,
    baseline,
    deployed_run,
    groups_of,
    judged,
    refused,
    run_of,
    traced,
)


def visible_page(run):
    body = index_html(run).partition("<body>")[2]
    return unescape(re.sub(r"<[^>]*>", "", body))


FORMATS = {
    "terminal": lambda run: " ".join(terminal(run).split()),
    "page": visible_page,
    "markdown": lambda run: summary_md(run).replace("\\", ""),
    "junit": junit_xml,
    "csv": cells_csv,
    "json": status_json,
}
NO_PREEMPTION = Coverage(True, {"preemption": 0, "prefix hit": 9}, required=("preemption",))


def verify_run(*cells, command="kvharness verify"):
    return replace(run_of(*cells), command=command)


@pytest.mark.parametrize("show", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize(
    ("cell", "exit_code", "named"),
    [
        (traced(coverage=NO_PREEMPTION), 3, "preemption"),
        (traced(not_mirrored=("ALiBi",)), 0, "ALiBi"),
        (refused(backend="FLASHINFER"), 3, "backend=FLASHINFER"),
    ],
    ids=["condition", "not mirrored", "backend"],
)
def test_what_was_not_tested_reaches_every_format(show, cell, exit_code, named):
    run = verify_run(traced(block_size=48), cell, command="kvharness verify backend=sdpa,FLASHINFER")
    run = replace(run, command=run.command if cell.cell.backend == "FLASHINFER" else "kvharness verify")
    assert run.exit_code == exit_code
    assert named in show(run).replace(run.command, "")
    assert ElementTree.fromstring(junit_xml(run)).get("errors") == str(exit_code // 3)


def test_foreign_text_in_what_was_not_tested_stays_text():
    cell = traced(not_mirrored=(HOSTILE,), stand_ins=(HOSTILE,), in_flight=(HOSTILE,), smallest=HOSTILE, **WRONG_STEPS)
    lost = refused(backend=HOSTILE, reason=HOSTILE)
    run = verify_run(traced(block_size=48), cell, lost, command="kvharness verify backend=a,b")
    assert run.untested
    assert "<img" not in index_html(run) and "<img" not in summary_md(run).replace("\\<", "")
    assert "\x1b" not in terminal(run) and "[red]x[/bold]" in terminal(run)
    assert "<img" in "".join(ElementTree.fromstring(junit_xml(run).encode()).itertext())
    assert not any(field.startswith("=") for row in rows(run) for field in row.values())


def test_the_terminal_ends_with_each_distinct_failure_once_and_the_next_command_last():
    wrong = [traced(block_size=size, **WRONG_STEPS | {"wrong_steps": size}) for size in (32, 48)]
    unsupported = [refused(block_size=size, reason=f"no kernel for {size} tokens") for size in range(1, 7)]
    printed = terminal(verify_run(traced(not_mirrored=("ALiBi",)), *wrong, *unsupported))
    assert printed.count("best explanation") == printed.count("no kernel for") == 1
    assert "regression: block_size=32; block_size=48" in printed
    parts = ("error/bound", "regression: ", "unsupported: ", "Not tested: ALiBi", "Regression in 2", "Next: ")
    assert sorted(parts, key=printed.index) == list(parts)
    assert printed.splitlines()[-1].startswith("Next: kvharness diagnose ")
    assert max(map(len, printed.splitlines()[:-1])) <= 80


def test_the_reason_for_an_untested_backend_is_printed_once():
    printed = terminal(verify_run(traced(), refused(backend="FLASHINFER"), command="kvharness verify backend=a,b"))
    assert printed.count("it needs a GPU") == 1
    assert re.search("^Not tested: .*backend=FLASHINFER", printed, re.MULTILINE)


def test_different_mistakes_are_different_failures():
    elsewhere = replace(WRONG_STEPS["fault"], mistake="window edge", hypothesis="the window is one too long")
    run = verify_run(traced(**WRONG_STEPS), traced(block_size=48, **WRONG_STEPS | {"fault": elsewhere}))
    assert terminal(run).count("best explanation") == 2


def test_the_terminal_has_no_statistics():
    base = baseline()
    assert not re.search("Gumbel|alarm|detectable", terminal(run_of(base, judged(base))))


def test_each_gap_names_its_own_cells():
    gaps = [traced(block_size=size, coverage=Coverage(True, {name: 0})) for size, name in ((32, "a"), (48, "b"))]
    assert "a (in block_size=32); b (in block_size=48)" in FORMATS["terminal"](verify_run(traced(), *gaps))


@pytest.mark.parametrize(
    "cell",
    [traced(coverage=NO_PREEMPTION), traced(decode_steps=1)],
    ids=["condition", "steps"],
)
def test_the_next_command_of_verify_is_accepted(cell):
    _, command, *overrides = shlex.split(next_step(verify_run(cell)).command)
    assert command == "verify" and overrides != [*cell.overrides, "name=demo-rerun"]
    assert expand(["platform=cpu", *overrides], verify=True).entries


def test_a_crash_is_diagnosed_and_names_its_requests():
    cell = traced(failures=("connection lost",), in_flight=("a prompt of 300 tokens",), complete=False)
    died = Result("error", "the engine died", crashes=1, trace=cell.result.trace)
    run = verify_run(replace(cell, result=died, tracer=died))
    assert next_step(run).command.startswith("kvharness diagnose")
    assert "In flight at the crash: a prompt of 300 tokens" in terminal(run)


def test_a_tracer_alone_has_no_protocol_in_the_csv():
    (row,) = rows(verify_run(traced()))
    assert (row["dataset"], row["shots"], row["max_tokens"], row["tracer_steps"]) == ("tracer", "", "", "300")


def test_the_smallest_case_is_marked_in_its_column_of_the_map():
    trace = traced(**WRONG_STEPS).tracer.trace
    assert (smallest_column(trace, "prefill"), smallest_column(trace, "decode")) == (None, 1)
    assert smallest_column(replace(trace, smallest_step=("prefill", 16)), "prefill") == 0
    assert 'class="smallest">32</th>' in index_html(verify_run(traced(**WRONG_STEPS)))


@pytest.mark.parametrize("name", ["terminal", "page", "markdown", "junit"])
def test_emulation_the_rank_and_the_bytes_moved_are_said(name):
    text = FORMATS[name](deployed_run())
    for words in ("CUDA graphs were emulated", "Stand-ins: a copy for the swap", "rank 1", "moved 3 MiB"):
        assert words in text


def test_graphs_on_a_gpu_are_not_called_emulated():
    activity = Activity(graph_replays=5)
    run = verify_run(traced(platform="gpu", cuda_graphs="full", activity=activity))
    assert "emulated" not in terminal(run)
    assert json.loads(status_json(run))["cells"][0]["graphs_emulated"] is False


def test_the_prefill_side_is_an_axis_and_shared_parallelism_is_in_the_title():
    run = deployed_run()
    assert [name.label for name in cell_names(run).values()] == ["prefill.tp=1", "prefill.tp=2"]
    assert groups_of(run)[0].title.endswith("tp=2 cuda_graphs=full kv_connector=NixlConnector")
    columns = [(row["prefill.tp"], row["pp"], row["transferred_bytes"]) for row in rows(run)]
    assert columns == [("1", "1", "3145728"), ("2", "1", "3145728")]
    workers = index_html(run).partition("<h3>Workers</h3>")[2].partition("</table>")[0]
    assert re.findall(r'<tr><td>(\w+)<td class="n">(\d)', workers) == [
        ("prefill", "0"),
        ("decode", "0"),
        ("decode", "1"),
    ]


@pytest.mark.parametrize(
    ("strides", "is_flagged"),
    [((512, 256, 16, 2), True), ((512, 512 * 24, 16, 2), False), (None, True)],
    ids=["block-major", "head-major", "unknown"],
)
def test_a_stride_below_the_page_is_flagged_unless_heads_lie_apart(strides, is_flagged):
    group = GroupGeometry("FullAttentionSpec", 2, page_bytes=1024, page_stride_bytes=512, view_strides_bytes=strides)
    cell = traced()
    page = index_html(verify_run(with_evidence(cell, geometry=replace(cell.result.evidence.geometry, groups=(group,)))))
    assert ("smaller than the allocated page" in page) == is_flagged
    assert ("head-major" in page) != is_flagged
