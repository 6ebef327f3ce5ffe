from dataclasses import replace
from xml.etree import ElementTree

import pytest

from harness.analysis.judging import judge_run
from harness.core.cell import Extension
from harness.report.grid import grid_of
from harness.report.overview import Overview
from harness.report.page import index_html
from harness.report.plots import plots_of
from harness.report.plotted import MAX_ROWS, plotted_cells
from harness.report.speed_plots import ratio_to_baseline
from harness.store.run import RunFolder
from harness.verdict.divergence import diverge
from harness.verdict.records import Rules
from tests.conftest import FIXTURES
from tests.report_data import baseline, crowded_run, judged, large_run, run_of, stopped_after_one_question


def only_group(run):
    (group,) = Overview(run).families
    return group


def test_many_cells_keep_all_failures_the_baseline_and_the_extremes():
    group = only_group(crowded_run())
    cells = plotted_cells(group)
    views = [cell.view for cell in cells]
    assert len(cells) == MAX_ROWS == len({(cell.colour, cell.marker) for cell in cells})
    assert [view.standing for view in views[:3]] == ["regression", "regression", "baseline"]
    rates = [view.output_tokens_per_s for view in group.cells if view.speed]
    assert {min(rates), max(rates)} <= {view.output_tokens_per_s for view in views}


def test_failures_are_not_cut_to_the_usual_rows():
    group = only_group(large_run(broken=lambda backend, size: backend == "CUSTOM"))
    assert sum(cell.view.troubled for cell in plotted_cells(group)) == 40


def test_backends_from_yaml_files_are_one_axis():
    base = baseline()
    names = [f"kernel{number}" for number in range(10)]
    cells = [judged(base, backend=name) for name in names]
    cells = [replace(one, cell=replace(one.cell, extensions=(Extension(one.cell.backend),))) for one in cells]
    group = only_group(run_of(base, *cells))
    grid = grid_of(group.swept)
    assert (grid.row_axes + grid.column_axes, len(grid.rows) * len(grid.columns)) == (["backend"], 10)
    assert [cell.label for cell in plotted_cells(group)] == ["baseline", *names]


def test_timings_are_multiples_of_the_baselines():
    base = baseline()
    group = only_group(run_of(base, judged(base, pace=2), replace(judged(base, pace=2, block_size=32), reused=True)))
    fast, reused = group.cells
    throughput = ratio_to_baseline(fast, group.baseline, "throughput", 8)
    assert (throughput.value, *throughput.interval) == pytest.approx((2, 2 / 1.05, 2 / 0.95))
    assert ratio_to_baseline(fast, group.baseline, "ttft", 1).value == pytest.approx(0.5)
    bare = ratio_to_baseline(reused, group.baseline, "throughput", 8)
    assert (bare.value, bare.compared, bare.interval) == (pytest.approx(2), False, ())


def test_one_question_is_not_drawn_as_a_test_with_power():
    base = baseline(1319, 1050)
    whole = judged(base, "regression", lost=900)
    for cell, dotted in ((whole, False), (stopped_after_one_question(whole), True)):
        svg = plots_of(only_group(run_of(base, cell)), Rules())[0].svg
        words = "".join(ElementTree.fromstring(svg).itertext())
        assert ("dasharray" in svg, "-100.0 (n=1)" in words) == (dotted, dotted)


def test_a_failure_caught_by_a_probe_is_shown_side_by_side():
    run = judge_run(RunFolder(FIXTURES / "format-1"))
    base, healthy = run.cells[:2]
    evidence = healthy.result.evidence
    batch = evidence.waves[0]
    answer = batch.completions[0]
    swapped = replace(answer.steps[1], token=" <wrong>", top={" <wrong>": 0.0})
    broken = replace(answer, steps=(answer.steps[0], swapped, *answer.steps[2:]), token_ids=())
    evidence = replace(evidence, waves=(replace(batch, completions=(broken, *batch.completions[1:])),))
    divergence = diverge(base.result.evidence, evidence, base.floor, run.rules)
    comparison = replace(healthy.verdict.comparisons[0], divergence=divergence)
    cell = replace(healthy, verdict=replace(healthy.verdict, comparisons=(comparison,)))
    page = index_html(Overview(replace(run, cells=(base, cell))))
    first, second, third = (step.token for step in answer.steps[:3])
    assert f"The prompt of probe {batch.wave.name}/0 ends" in page
    assert f"{first}<mark>{second}</mark>{third}" in page
    assert f"{first}<mark> &lt;wrong&gt;</mark>{third}" in page
