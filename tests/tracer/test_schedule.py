"""Reads steps as a scheduler that runs ahead, or that alternates batches in a pipeline, hands them out."""

from harness.core.evidence import Geometry, GroupGeometry
from harness.core.trace import Round, TracerRequest
from harness.tracer import conditions as c
from harness.tracer.limits import Limits
from harness.tracer.schedule import Schedule
from harness.tracer.tally import pieces_by_position

GEOMETRY = Geometry(blocks=100, groups=(GroupGeometry("FullAttentionSpec", 1, block_tokens=16),))
REQUEST = TracerRequest((5,) * 10, 20)


def step(*requests, computed, scheduled=1, admitted=False, drafts=0, sampled=1):
    rows = []
    for index in requests:
        rows.append([f"rx{index}", computed, scheduled, admitted, [[index + 1]] if admitted else [], drafts, None])
    return {"rows": rows, "graph": None, "sampled": {row[0]: sampled for row in rows}}


def pieces_of(*steps, requests=1):
    schedule = Schedule(Limits(64, block_tokens=(16,), is_ours=True), GEOMETRY)
    return schedule.read(steps, Round((REQUEST,) * requests), [(7,) * 20] * requests, "r")


def test_rejected_drafts_count_though_the_scheduler_ran_ahead_of_them():
    (pieces,) = pieces_of(
        step(0, computed=0, scheduled=10, admitted=True),
        step(0, computed=10, scheduled=4, drafts=3, sampled=1),
        step(0, computed=14, scheduled=4, drafts=3, sampled=3),
        step(0, computed=15, scheduled=4, drafts=3, sampled=4),
    )
    assert [(piece.start, piece.end) for piece in pieces] == [(0, 10), (10, 11), (11, 14), (14, 18)]
    assert c.ALL_REJECTED in pieces[1].conditions
    assert c.SOME_ACCEPTED in pieces[2].conditions
    assert {c.ALL_ACCEPTED, c.DRAFTS_AFTER_ACCEPTED, c.DRAFTS_ACROSS_BLOCKS} <= pieces[3].conditions


def test_a_step_that_a_preemption_dropped_gives_way_to_the_one_that_was_sent():
    (pieces,) = pieces_of(
        step(0, computed=0, scheduled=10, admitted=True),
        step(0, computed=10),
        step(0, computed=11),
        step(0, computed=0, scheduled=12, admitted=True),
    )
    preempted = [position for position, piece in pieces_by_position(pieces).items() if c.PREEMPTED in piece.conditions]
    assert preempted == [11]


def test_a_pipelines_alternating_batches_neither_grow_nor_shrink():
    by_request = pieces_of(
        step(0, 1, computed=0, scheduled=10, admitted=True),
        step(2, computed=0, scheduled=10, admitted=True),
        step(0, 1, computed=10),
        step(2, computed=10),
        step(0, computed=11),
        requests=3,
    )
    changes = [[piece.conditions & {c.GROWING, c.SHRINKING} for piece in pieces] for pieces in by_request]
    assert changes == [[set(), set(), {c.SHRINKING}], [set(), set()], [set(), set()]]
