"""Real deployments: who can reach them, a request's ways through a pair, and `verify` on several workers."""

import asyncio
import json
import shlex
import stat
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.edits.deployment import DCP, DCP_FIX, PAIR, PP, TP, WINDOW_FIX
from benchmarks.edits.edit import write_edited_vllm
from harness.client.http import UNIX, Client
from harness.client.stream import Stream
from harness.config.grid import expand
from harness.core.cell import Cell
from harness.engine.command import serve_command
from harness.engine.deployment import serve
from harness.engine.server import Timeouts
from harness.engine.tracer_model import tracer_engine
from harness.tracer.model.oracle import tracer_of
from harness.tracer.sending import Sender
from harness.tracer.session import Session

pytestmark = pytest.mark.engine

HYBRID_PAIR = PAIR.replace("mha-32", "mamba-2").replace("block_size=16", "block_size=auto")
OWN_CONNECTOR = """
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import NixlConnector

class Mine(NixlConnector):
    pass
"""


def listening_addresses(deployment):
    addresses = set()
    for server in deployment.servers:
        for process in (server.process, *server.process.children(recursive=True)):
            addresses |= {each.laddr.ip for each in process.net_connections("tcp") if each.status == "LISTEN"}
    return addresses


async def through_every_transit(endpoint):
    """Returns the tokens of a delivered, a lost and a locally computed prompt, and the decode server's counts."""

    async def send(client, salt, transit="deliver"):
        body = {"model": endpoint.model, "prompt": list(range(100, 150)), "max_tokens": 8, "temperature": 0}
        body |= {"stream": True, "return_token_ids": True, "cache_salt": salt}
        stream = Stream(8, False)
        assert (await client.send(body, stream, transit=transit)).error is None
        return stream.token_ids

    async with Client(endpoint) as client, Client(replace(endpoint, prefill=None)) as decode_alone:
        before = await client.counters()
        await send(client, "a", "cancel")
        answers = [await send(client, "b"), await send(client, "c", "lose"), await send(decode_alone, "d")]
        after = await client.counters()
    return answers, {name: after[name] - before[name] for name in before}


def test_a_pair_is_private_and_survives_a_cancelled_and_a_failed_load(tiny_model, launchers, tmp_path):
    cell = Cell(str(tiny_model), "cpu", "gsm8k", "float32", block_size=16, kv_connector="NixlConnector")
    with serve(serve_command(cell), launchers, tmp_path / "server.log", Timeouts()) as deployment:
        for server in deployment.servers:
            folder = Path(server.endpoint.url.removeprefix(UNIX)).parent
            assert stat.S_IMODE(folder.stat().st_mode) == 0o700
            assert server.process.net_connections("tcp") == []
        assert listening_addresses(deployment) <= {"127.0.0.1", "::1"}
        assert [worker.role for worker in deployment.geometry().workers] == ["decode", "prefill"]
        (delivered, lost, local), counts = asyncio.run(through_every_transit(deployment.endpoint))
    assert len(local) == 8 and delivered == lost == local
    assert (counts["cancelled_loads"], counts["failed_loads"]) == (1, 1)
    assert counts["transferred_bytes"] == 2 * 4 * 16 * 512  # Two loads of four blocks, at 512 bytes a token.


def verify(cli, tmp_path, overrides, expected=0):
    folders = [f"runs_dir={tmp_path}/runs", f"reports_dir={tmp_path}/reports"]
    code, output, error = cli("verify", "platform=cpu", *folders, *shlex.split(overrides))
    assert code == expected, output + error


@pytest.mark.long
def test_a_small_pair_passes(cli, tmp_path):
    verify(cli, tmp_path, PAIR)


@pytest.mark.long
@pytest.mark.parametrize(
    "overrides",
    [TP, PP, f"{PAIR} prefill.tp=1 tp=2", f"{PAIR} prefill.tp=2", HYBRID_PAIR],
    ids=["tp", "pp", "wider decode", "wider prefill", "hybrid"],
)
def test_a_healthy_deployment_passes(cli, tmp_path, overrides):
    verify(cli, tmp_path, overrides)


@pytest.mark.long
@pytest.mark.parametrize("fix", [DCP_FIX, WINDOW_FIX], ids=["dcp", "windows"])
def test_a_bug_of_the_released_vllm_is_found_and_its_fix_passes(cli, tmp_path, fix):
    verify(cli, tmp_path, fix.overrides, expected=1)
    write_edited_vllm(fix, tmp_path / "fixed")
    verify(cli, tmp_path, f"{fix.overrides} engine.env.PYTHONPATH={tmp_path}/fixed")


@pytest.mark.long
@pytest.mark.parametrize("overrides", [TP, PP, DCP, PAIR], ids=["tp", "pp", "dcp", "pair"])
def test_ten_seeds_raise_no_alarm(launchers, tmp_path, overrides):
    lines = ["platform=cpu", *shlex.split(overrides)]
    if overrides == DCP:
        write_edited_vllm(DCP_FIX, tmp_path / "fixed")
        lines.append(f"engine.env.PYTHONPATH={tmp_path}/fixed")
    grid = expand(lines, verify=True)
    settings = grid.config.tracer
    engine = tracer_engine(serve_command(grid.entries[0].cell), settings.layers)
    engine.write_model()

    async def check(endpoint, geometry, seed):
        async with Client(endpoint) as client:
            sender = Sender(client, tracer_of(engine.spec), engine.limits(geometry), salt=f"seed-{seed}")
            return await Session(sender, geometry, seed, engine.effort.scaled(settings.effort)).run()

    with serve(engine.command, launchers, tmp_path / "server.log", Timeouts()) as deployment:
        assert listening_addresses(deployment) <= {"127.0.0.1", "::1"}
        for seed in range(10):
            trace = asyncio.run(check(deployment.endpoint, deployment.geometry(), seed))
            unmet = set(trace.coverage.required) & set(trace.coverage.missing)
            print(f"seed {seed}: {trace.steps} steps, {trace.largest_error / trace.bound:.0%} of the bound")
            assert (trace.wrong_steps, trace.false_hits, trace.failures, unmet) == (0, (), (), set())


@pytest.mark.long
def test_a_connector_of_your_own_passes(cli, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "mine.py").write_text(OWN_CONNECTOR)
    own = PAIR.replace("NixlConnector", "mine.Mine")
    verify(cli, tmp_path, f"{own} engine.env.PYTHONPATH={tmp_path}/code")


@pytest.mark.long
def test_questions_and_timings_go_through_a_pair(sweep, workspace):
    sweep("name=pair", "kv_connector=NixlConnector", "timing.concurrency=[2]", "timing.repeats=1")
    (cell,) = (workspace / "runs" / "pair" / "cells").glob("*Nixl*")
    result = json.loads((cell / "result.json").read_text())["result"]
    assert result["state"] == "measured", result["reason"]
    assert result["activity"]["transferred_bytes"] > 0
    (batch,) = map(json.loads, (cell / "timings.jsonl").read_text().splitlines())
    assert [request["error"] for request in batch["requests"]] == [None, None]
