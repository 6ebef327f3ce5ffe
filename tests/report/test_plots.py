from dataclasses import replace
from xml.etree import ElementTree

from harness.analysis.judging import judge_run
from harness.core.cell import Extension
from harness.report.axes import cell_names
from harness.report.cells import shown_status, timing_summary
from harness.report.groups import heat_map
from harness.report.page import index_html
from harness.report.plots import MAX_ROWS, plots_of, plotted_cells
from harness.store.run import RunFolder
from harness.verdict.divergence import Thresholds, diverge
from tests.conftest import FIXTURES
from tests.report.test_timings import with_speed
from tests.report_data import baseline, crowded_run, groups_of, judged, run_of, stopped_after_one_question


def plots(run):
    (group,) = groups_of(run)
    return {plot.title: plot.svg for plot in plots_of(group, cell_names(run), run.rules)}


def words(svg):
    return "|".join(text.strip() for text in ElementTree.fromstring(svg).itertext())


def test_many_cells_keep_all_failures_the_baseline_and_the_extremes():
    (group,) = groups_of(crowded_run())
    cells = plotted_cells(group)
    assert len(cells) == MAX_ROWS
    assert list(map(shown_status, cells[:3])) == ["regression", "regression", "baseline"]
    rates = [timing.tokens_per_s for timing in map(timing_summary, group.swept) if timing]
    assert {min(rates), max(rates)} <= {timing.tokens_per_s for timing in map(timing_summary, cells) if timing}


def test_failures_are_not_cut_to_the_usual_rows():
    base = baseline()
    (group,) = groups_of(run_of(base, *(judged(base, "regression", block_size=size) for size in range(1, 41))))
    assert len(plotted_cells(group)) == 41


def test_backends_from_yaml_files_are_one_axis():
    base = baseline()
    backends = [f"kernel{number}" for number in range(10)]
    cells = [judged(base, backend=name) for name in backends]
    cells = [replace(one, cell=replace(one.cell, extensions=(Extension(one.cell.backend),))) for one in cells]
    names = cell_names(run_of(base, *cells))
    grid = heat_map(cells, names)
    assert (grid.row_axes + grid.column_axes, len(grid.rows) * len(grid.columns)) == (["backend"], 10)
    assert [name.label for name in names.values()] == ["baseline", *backends]


def test_a_speed_is_the_same_ratio_in_plot_and_panel_and_never_lacks_its_interval():
    base = baseline()
    apart = with_speed(judged(base, pace=2, block_size=32), paired=False)
    run = run_of(base, judged(base, pace=0.88), replace(apart, reused=True))
    drawn = plots(run)
    assert "at 8: 0.88 (0.84-0.93)" in words(drawn["Throughput"])
    assert "at 1: 1.14 (1.08-1.19)" in words(drawn["Time to first token"])
    assert "timing reused: not compared" in words(drawn["Throughput"]) and "2.00" not in words(drawn["Throughput"])
    assert 'throughput (higher is faster)<td class="n">8<td class="n">0.88<td class="n">0.84 to 0.93' in index_html(run)


def test_one_question_is_not_drawn_as_a_test_with_power():
    base = baseline(1319, 1050)
    whole = judged(base, "regression", lost=900)
    for cell, dotted in ((whole, False), (stopped_after_one_question(whole), True)):
        svg = plots(run_of(base, cell))["Accuracy against the baseline"]
        assert ("dasharray" in svg, "-100.0 (n=1)" in words(svg)) == (dotted, dotted)


def test_a_failure_caught_by_a_probe_is_shown_side_by_side():
    run = judge_run(RunFolder(FIXTURES / "format-1"))
    base, healthy = run.cells[:2]
    folder = RunFolder(FIXTURES / "format-1")
    reference, evidence = (folder.cell(cell.id).load().evidence for cell in (base, healthy))
    batch = evidence.waves[0]
    answer = batch.completions[0]
    swapped = replace(answer.steps[1], token=" <wrong>", top={" <wrong>": 0.0})
    broken = replace(answer, steps=(answer.steps[0], swapped, *answer.steps[2:]), token_ids=())
    evidence = replace(evidence, waves=(replace(batch, completions=(broken, *batch.completions[1:])),))
    divergence = diverge(Thresholds(reference, base.floor, run.rules), evidence, base.floor, run.rules)
    comparison = replace(healthy.verdict.comparisons[0], divergence=divergence)
    cell = replace(healthy, verdict=replace(healthy.verdict, comparisons=(comparison,)))
    page = index_html(replace(run, cells=(base, cell)))
    first, second, third = (step.token for step in answer.steps[:3])
    assert f"The prompt of probe {batch.wave.name}/0 ends" in page
    assert f"{first}<mark>{second}</mark>{third}" in page
    assert f"{first}<mark> &lt;wrong&gt;</mark>{third}" in page
