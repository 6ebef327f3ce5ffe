"""A pass shows that what was asked for has happened."""

from dataclasses import replace

import pytest

from harness.analysis.judging import judge_run
from harness.core.cell import Activity
from harness.store.records import Gate
from harness.store.run import RunFolder
from tests.analysis.stored import ENTRY, REFUSED, RIGHT, store, swept, verified

WORKER = replace(RIGHT.evidence.geometry, pp=1, dcp=1)
PAIR = [{"role": "decode"}, {"role": "prefill"}]


def served(*workers, **counts):
    """Gives a right tracer whose workers differ so from a single plain one."""
    first, *peers = (replace(WORKER, **worker) for worker in workers or [{}])
    evidence = replace(RIGHT.evidence, geometry=replace(first, peers=tuple(peers)))
    return replace(RIGHT, evidence=evidence, activity=Activity(**counts))


def ranks(count, **axes):
    return [{"rank": rank, **axes} for rank in range(count)]


def lacking(*what):
    return replace(RIGHT, trace=replace(RIGHT.trace, not_mirrored=what))


NIXL = {"kv_connector": "NixlConnector"}
OWN_CONNECTOR = {"kv_connector": "mine.Connector"}
ASYNC_TP = {"tp": 2, "async_scheduling": "on"}


@pytest.mark.parametrize(
    ("axes", "tracer", "code", "words"),
    [
        ({"tp": 2}, served(*ranks(2, tp=2)), 0, "tp=2: every worker confirmed it"),
        ({"tp": 2}, served({"tp": 2}), 3, "1 of 2 workers reported"),
        ({"pp": 2}, served(*ranks(2, pp=2)), 0, "pp=2"),
        ({"pp": 2}, served(*ranks(2, tp=2)), 3, "ran with tp=2"),
        ({"tp": 2, "dcp": 2}, served(*ranks(2, tp=2)), 3, "ran with dcp=1"),
        (ASYNC_TP, served({"tp": 2, "async_scheduling": True}, {"tp": 2, "rank": 1}), 3, "rank 1 ran without async"),
        ({"cuda_graphs": "full"}, served(graph_replays=9), 0, "9 graphs were replayed (emulated"),
        ({"cuda_graphs": "full"}, served(graph_replays=0), 3, "0 graphs were replayed"),
        (NIXL, served(*PAIR, external_hit_tokens=32, transferred_bytes=4096), 0, "4,096 bytes"),
        (NIXL, served(*PAIR, external_hit_tokens=32, transferred_bytes=0), 3, "0 bytes"),
        (NIXL, served(*PAIR, external_hit_tokens=32), 3, "counted no bytes"),
        (NIXL, served(external_hit_tokens=32, transferred_bytes=4096), 3, "on the prefill server, 0 of 1"),
        (OWN_CONNECTOR, served(*PAIR, external_hit_tokens=32), 0, "counted no bytes"),
        (OWN_CONNECTOR, served(*PAIR, external_hit_tokens=0), 3, "0 tokens came from the connector"),
        ({"speculation": "mtp"}, lacking("speculation=mtp"), 3, "the tracer ran without it"),
        ({"flags": (("x", "1"),)}, lacking("flags.x=1"), 3, "the tracer ran without it"),
        ({}, lacking("ALiBi"), 0, "not tested: ALiBi"),
    ],
)
def test_a_setting_has_to_take_effect(tmp_path, axes, tracer, code, words):
    run = judge_run(store(tmp_path, verified(tracer, **axes)))
    assert (run.exit_code, words in run.cells[0].verdict.reason) == (code, True), run.cells[0].verdict


def test_an_older_run_with_two_workers_keeps_its_pass(tmp_path):
    geometry = replace(RIGHT.evidence.geometry, tp=2)
    tracer = replace(RIGHT, evidence=replace(RIGHT.evidence, geometry=geometry))
    assert judge_run(store(tmp_path, verified(tracer, tp=2))).exit_code == 0


def test_a_tracer_that_lacks_something_is_not_credited_in_a_sweep(tmp_path):
    cells = judge_run(store(tmp_path, swept(), swept(tracer=lacking("ALiBi")))).cells
    assert [cell.verdict.status for cell in cells] == ["pass", "pass", "inconclusive"]


@pytest.mark.parametrize(("has_probes", "status"), [(True, "pass"), (False, "inconclusive")])
def test_such_a_cell_passes_on_its_probes_and_says_what_its_tracer_lacked(stored_run, has_probes, status):
    run = RunFolder(stored_run)
    baseline, entry, *_ = run.manifest().entries
    entry = replace(entry, traced=True)
    run.tracer(entry).save(lacking("ALiBi"))
    result = run.cell(entry.id).load()
    if not has_probes:
        run.cell(entry.id).save(replace(result, evidence=replace(result.evidence, waves=(), conditions=())))
    verdict = judge_run(run, replace(run.manifest(), entries=(baseline, entry))).cells[1].verdict
    assert (verdict.status, verdict.reason.endswith("not tested by the tracer: ALiBi")) == (status, has_probes)


@pytest.mark.parametrize(
    ("typed", "refused", "code"),
    [
        ("backend=sdpa,paged", {"backend": "paged"}, 3),
        ("experiment=mine", {"backend": "paged"}, 3),
        ("'model=a b,c'", {"model": "c"}, 3),
        ("backend=sdpa block_size=16,48", {"block_size": 48}, 0),
        ("block_size=128 baseline.backend=sdpa", {"backend": "paged"}, 0),
    ],
)
def test_a_named_backend_has_to_run_but_a_refused_combination_is_harmless(tmp_path, typed, refused, code):
    run = judge_run(store(tmp_path, verified(), verified(REFUSED, **refused), command=f"kvharness verify {typed}"))
    assert (run.exit_code, run.cells[1].verdict.status) == (code, "unsupported")
    assert [REFUSED.reason in sentence for sentence in run.untested] == [True] * (code == 3)


@pytest.mark.parametrize(("minimum", "departures", "code"), [(0, (), 0), (0.9, (), 1), (0.9, ("limit",), 0)])
def test_a_failed_threshold_is_a_regression(tmp_path, cli, minimum, departures, code):
    gate = Gate("model.yaml", ENTRY.cell.model, {"strict-match": minimum}, departures)
    run = store(tmp_path / "run", swept(), gate=gate)
    assert cli("report", run.path, "--out", tmp_path / "report")[0] == code
    cell = judge_run(run).cells[1]
    assert ("threshold" in cell.verdict.detectors, cell.verdict.comparisons[0].status) == (code == 1, "pass")
