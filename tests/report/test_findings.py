from dataclasses import replace
from itertools import product

import pytest

from harness.analysis.judging import Judge
from harness.analysis.totals import request_memory
from harness.core.cell import Result
from harness.core.evidence import Evidence, Geometry, GroupGeometry
from harness.report.axes import cell_names, label_of, separating
from harness.report.groups import heat_map, speed_ranking
from harness.report.page import parting
from harness.store.records import Entry as StoredEntry
from harness.store.records import Twin
from harness.store.run import RunFolder
from harness.verdict.records import Rules
from tests.report_data import baseline, broken_run, default_run, groups_of, judged, run_of, sample

GRID = [dict(zip(("backend", "size", "pad"), values, strict=True)) for values in product("ab", "123", "ny")]


@pytest.mark.parametrize(
    ("fails", "conditions"),
    [
        (lambda backend, size, pad: pad == "y", ["pad=y"]),
        (lambda backend, size, pad: backend == "b" and size != "1", ["backend=b and size=2,3"]),
        (lambda backend, size, pad: pad == "y" or backend + size == "a1", ["pad=y", "backend=a and size=1"]),
        (lambda backend, size, pad: (ord(backend) + int(size) + (pad == "y")) % 2, []),
    ],
)
def test_axis_values_that_separate_failing_cells(fails, conditions):
    failing = [cell for cell in GRID if fails(**cell)]
    assert separating(failing, [cell for cell in GRID if cell not in failing]) == conditions


def test_default_grid_has_backends_down_and_the_rest_across():
    run = default_run()
    grid = heat_map(groups_of(run)[0].swept, cell_names(run))
    assert grid.rows == [("sdpa",), ("paged",)]
    assert grid.headings(0) == [("16", 2), ("128", 2)]
    assert grid.slots[("paged",), ("128", "align")][0].verdict.status == "unsupported"


def test_a_label_among_many_axes_leaves_out_those_that_are_unset():
    cell = {"backend": "paged", "padding": "none", "window": "32", "window_layers": "all", "runner": "auto"}
    assert label_of(cell, list(cell)) == "paged window=32"
    assert label_of(cell, ["backend", "padding", "runner"]) == "paged padding=none runner=auto"


def test_each_baseline_keeps_its_cells_and_the_worst_come_first():
    first, second = baseline(model="first"), baseline(model="second")
    groups = groups_of(run_of(first, second, judged(first), judged(second, "regression", lost=1)))
    models = [[cell.cell.model for cell in group.members] for group in groups]
    assert models == [["second", "second"], ["first", "first"]]


def test_the_fastest_cell_has_passed_and_has_no_fault():
    run = broken_run()
    dormant = judged(run.cells[0], pace=3, fault="row-stride")
    run = run_of(*run.cells, dormant)
    assert speed_ranking(groups_of(run)[0], cell_names(run)) == (
        "Fastest passing cell: paged block_size=16 padding=none, "
        "1.20 (1.14-1.26) times the baseline's tokens/s at concurrency 8."
    )


def test_memory_counts_tail_and_padding_over_all_groups():
    attention = GroupGeometry("FullAttentionSpec", 2, block_tokens=512, page_bytes=512, padded_page_bytes=600)
    state = GroupGeometry("MambaSpec", 1, block_tokens=512, page_bytes=590, padded_page_bytes=600)
    samples = (sample(0, True), sample(1, True, error="HTTP 500"))
    memory = request_memory(Evidence(Geometry(groups=(attention, state)), samples))
    assert (memory.used_bytes, memory.tail_bytes, memory.padding_bytes) == (1280 + 590, 768, 352 + 610)


def test_flips_pair_only_answers_to_the_same_prompt():
    base = baseline(right=4)
    answers = (
        sample(5, False, "other words"),
        sample(4, True),
        sample(0, False),
        sample(1, False, error="HTTP 500"),
        replace(sample(2, False), prompt_hash="another"),
        sample(3, True),
    )
    cell = judged(base)
    cell = replace(cell, result=replace(cell.result, evidence=Evidence(samples=answers)))
    found = [(kind, answer.id) for kind, _, answer in cell.differences(base.result.evidence).first]
    assert found == [("lost", 0), ("gained", 4), ("reworded", 5)]


@pytest.mark.parametrize(
    ("text", "parts"),
    [("one twin, too", ("one", " twin", ", too")), ("one", ("one", "", "")), ("one two漢字", ("one two", "漢", "字"))],
)
def test_the_first_different_word_is_marked(text, parts):
    assert parting(text, "one two!") == parts


@pytest.mark.parametrize("against_passed", [True, False])
def test_a_crash_names_the_run_in_which_the_cell_passed(tmp_path, against_passed):
    twins = {"twin": Twin("last", against_passed, True), "anchor": Twin("first", True, True)}
    entry = StoredEntry("baseline", baseline().cell, "exam", **twins)
    verdict = Judge(RunFolder(tmp_path), Rules()).baseline(entry, Result("error", "died", crashes=2)).verdict
    reference = "'against' reference" if against_passed else "anchor run"
    assert verdict.reason.startswith(f"compared with the {reference}: it passed there")
