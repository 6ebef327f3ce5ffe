import json
import shlex
from dataclasses import replace

import pytest

from harness.analysis.judging import judge_run
from harness.config.grid import expand
from harness.core.evidence import GroupGeometry
from harness.report.axes import cell_names
from harness.report.figures import figures_of
from harness.report.groups import speed_ranking
from harness.report.markdown import summary_md
from harness.report.next_step import rerun_command, rerun_name
from harness.report.page import index_html
from harness.report.policies import policy_tables
from harness.report.status import status_json
from harness.store.run import RunFolder
from tests.report.test_files import rows, terminal, with_evidence
from tests.report_data import BUSY, baseline, groups_of, judged, run_of, timings

BASE = baseline()
SLOW = judged(BASE, pace=1.1)
FAST = judged(BASE, pace=2, backend="paged")
SPOILERS = {
    "disturbed": lambda cell: with_evidence(cell, timings=timings(2 if cell is FAST else 1, BUSY)),
    "reused": lambda cell: replace(cell, reused=True),
}


def ranking(*cells):
    run = run_of(*cells)
    return speed_ranking(groups_of(run)[0], cell_names(run))


def with_speed(cell, **fields):
    (comparison,) = cell.verdict.comparisons
    speed = tuple(replace(change, **fields) for change in comparison.speed)
    return replace(cell, verdict=replace(cell.verdict, comparisons=(replace(comparison, speed=speed),)))


def test_every_file_leads_with_the_ratio_and_its_interval():
    run = run_of(BASE, judged(BASE, pace=0.8))
    assert all(figure in terminal(run) for figure in ("0.80x", "0.76-0.84", "1.25x", "1.19-1.31"))
    for text in (summary_md(run), index_html(run)):
        assert "0.80 (0.76-0.84)" in text and "1.25 (1.19-1.31)" in text
    assert "slower in throughput, slower in TTFT" in summary_md(run)
    columns = [f"{name}_ratio{end}" for name in ("throughput", "ttft") for end in ("_low", "", "_high")]
    base, cell = rows(run)
    assert [float(cell[name]) for name in columns] == pytest.approx([0.762, 0.8, 0.842, 1.188, 1.25, 1.313], abs=1e-3)
    assert not any(base[name] for name in columns)


@pytest.mark.parametrize("mark", SPOILERS)
def test_a_spoiled_timing_is_marked_everywhere_and_ranked_only_if_undisturbed(mark):
    run = run_of(BASE, SLOW, SPOILERS[mark](FAST))
    page = index_html(run)
    for text in (terminal(run), summary_md(run), page):
        assert f"timing {mark}" in text
        assert ("Fastest" in text) == (mark == "reused")
    assert page.count(f">{mark}</span>") == 3  # The tile, and both figures in the table.
    assert [row["timing"] for row in rows(run)] == ["quiet", "quiet", mark]
    assert [cell["timing"] for cell in json.loads(status_json(run))["cells"]] == ["quiet", "quiet", mark]


def test_timings_that_were_taken_apart_say_so_and_rank_nothing():
    cells = [with_speed(cell, paired=False) for cell in (SLOW, FAST)]
    run = run_of(BASE, *cells)
    assert "not every passing cell was timed together" in ranking(BASE, *cells)
    assert index_html(run).count("The two were timed apart") == 2
    assert {row["throughput_ratio"] for row in rows(run)} == {""}
    for spoil in SPOILERS.values():
        assert "95% interval</tr>" not in index_html(run_of(spoil(BASE), *cells))


@pytest.mark.parametrize("mark", SPOILERS)
def test_a_spoiled_timing_is_no_point_in_history(mark):
    figures = figures_of(run_of(BASE, SLOW, SPOILERS[mark](FAST)))
    assert (figures[FAST.id].ttft_p50_ms, figures[FAST.id].output_tokens_per_s) == (None, None)
    assert figures[FAST.id].accuracy is not None
    assert figures[SLOW.id].output_tokens_per_s == pytest.approx(88)


@pytest.mark.parametrize("mark", SPOILERS)
def test_the_policy_table_marks_a_spoiled_timing(mark):
    def hybrid(cell):
        geometry = cell.result.evidence.geometry
        state = GroupGeometry("MambaSpec", 30, block_tokens=2048, page_bytes=20_000, padded_page_bytes=24_576)
        return with_evidence(cell, geometry=replace(geometry, groups=(*geometry.groups, state)))

    cell = SPOILERS[mark](judged(BASE, block_policy="manual"))
    run = run_of(hybrid(BASE), hybrid(cell))
    (table,) = policy_tables(groups_of(run), cell_names(run))
    assert [row[-1].endswith("†") for row in table.rows] == [False] * 3 + [True] * 3
    assert f"† Timing {mark}" in table.caption


def test_the_fastest_cell_has_an_interval_above_every_other():
    assert ranking(BASE, SLOW, FAST).startswith("Fastest passing cell: paged")
    noisy = with_speed(SLOW, interval=(0.5, 1.6))
    once = with_speed(SLOW, interval=None)
    equal = judged(BASE, pace=2)
    for rival in (noisy, once, equal):
        assert "do not separate the cells" in ranking(BASE, judged(BASE, block_size=32), rival, FAST)
    assert ranking(BASE, FAST) == ""


def test_timings_of_format_1_are_shown_as_unchecked(stored_run):
    old = with_evidence(FAST, timings=timings(2, None))
    assert ranking(BASE, SLOW, old).endswith("(unchecked for other work on the machine).")
    assert {row["timing"] for row in rows(judge_run(RunFolder(stored_run)))} == {"unchecked", ""}


def test_a_rerun_measures_again_under_another_name():
    cell = replace(SLOW, overrides=("name=demo", "++NAME=x", "backend=sdpa", "remeasure=false"))
    command = rerun_command(cell, replace(run_of(BASE, cell), name="my night+1"))
    assert shlex.split(command)[2:] == ["backend=sdpa", "name=my night+1-rerun", "remeasure=true"]


@pytest.mark.parametrize("name", ["night 1.10", "x" * 100, "x" * 94 + "-rerun", "rerun"])
def test_reruns_of_reruns_have_new_and_legal_names(name):
    names = [name]
    for _ in range(11):
        names.append(rerun_name(names[-1]))
    assert len(set(names)) == len(names)
    assert max(map(len, names)) <= 100
    assert expand([f"name={names[-1]}"]).config.name == names[-1]
