"""What the plugin adds to a tracer's engine: a schedule that repeats, and poison in free blocks."""

import asyncio

import pytest

from benchmarks.edits.catalogue import EDITS
from benchmarks.edits.edit import write_edited_vllm
from harness.client.http import Client
from harness.config.grid import expand
from harness.core.trace import Round, TracerRequest
from harness.engine.command import serve_command
from harness.engine.deployment import serve
from harness.engine.server import Timeouts
from harness.engine.tracer_model import tracer_engine
from harness.tracer import clients, scenarios
from harness.tracer import conditions as c
from harness.tracer.model.oracle import tracer_of
from harness.tracer.protocol import cue_of
from harness.tracer.sending import Sender
from harness.tracer.session import Session

pytestmark = pytest.mark.engine


def test_a_seed_repeats_its_schedule_and_a_use_after_free_fails_every_time(launchers, tmp_path):
    edit = EDITS["window-frees-a-block-one-token-early"]
    write_edited_vllm(edit, tmp_path)
    lines = ["platform=cpu", *edit.overrides.split(), "engine.max_model_len=256", f"engine.env.PYTHONPATH={tmp_path}"]
    engine = tracer_engine(serve_command(expand(lines, verify=True).entries[0].cell), layers=2)
    engine.write_model()

    async def play(deployment, seed, *chosen):
        async with Client(deployment.endpoint) as client:
            await client.reset_prefix_cache()
            sender = Sender(client, tracer_of(engine.spec), engine.limits(geometry))
            session = Session(sender, geometry, seed, engine.effort)
            await session.begin()
            schedule = []
            for scenario in chosen:
                for drawn in scenario(session.draws):
                    for each in await session.play(drawn):
                        schedule.append([(piece.start, piece.end, piece.width) for piece in each.pieces])
            return schedule, session.trace()

    async def send_twice(deployment):
        async with Client(deployment.endpoint) as client:
            sender = Sender(client, tracer_of(engine.spec), engine.limits(geometry))
            request = TracerRequest((1, 2), 2)
            drawn = Round((request, request))
            await sender.play(drawn)
            body = sender.body(request, "again") | cue_of(drawn, 1, request, sender.round_name)
            return await client.fetch("/v1/completions", body)

    with serve(engine.command, launchers, tmp_path / "server.log", Timeouts()) as deployment:
        geometry = deployment.geometry()
        for seed in range(5):
            _, trace = asyncio.run(play(deployment, seed, scenarios.leaving_blocks_behind))
            assert trace.fault.contexts[0] == 47
        timed = (scenarios.preemption, clients.out_of_blocks)
        (first, trace), (second, _) = (asyncio.run(play(deployment, 0, *timed)) for _ in range(2))
        assert asyncio.run(send_twice(deployment)), "a request of a round that has begun must not be held"
    assert first == second
    assert trace.coverage.counts[c.OUT_OF_BLOCKS] and trace.coverage.counts[c.AFTER_CANCEL]
