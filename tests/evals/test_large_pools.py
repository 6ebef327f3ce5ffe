"""The probes at the size of a GPU's pool, and with cache groups of several block sizes."""

import asyncio
from types import SimpleNamespace

from aiohttp import web
from aiohttp.test_utils import TestServer

from harness.client.http import Client, Endpoint
from harness.core.evidence import Probe, ProbeBatch
from harness.evals.probes import MAX_OPEN_REQUESTS, send_batch
from harness.plugin.counters import Counters

ANSWER = 'data: {"choices": [{"text": "a", "finish_reason": "length"}]}\n\ndata: [DONE]\n\n'


def test_an_audit_stays_under_the_limit_on_open_files():
    open_requests = set()
    widths = []

    async def complete(request):
        open_requests.add(id(request))
        widths.append(len(open_requests))
        await asyncio.sleep(0.3)
        open_requests.remove(id(request))
        return web.Response(text=ANSWER)

    async def audit():
        app = web.Application()
        app.router.add_post("/v1/completions", complete)
        wave = ProbeBatch("audit", (Probe("a", 1, scored=False),) * (MAX_OPEN_REQUESTS + 100))
        async with TestServer(app) as server, Client(Endpoint(f"http://127.0.0.1:{server.port}", "any")) as client:
            return await send_batch(client, wave)

    result = asyncio.run(audit())
    assert {completion.error for completion in result.completions} == {None}
    assert len(widths) == MAX_OPEN_REQUESTS + 100 and 1 < max(widths) <= MAX_OPEN_REQUESTS


def test_each_group_is_counted_in_its_own_blocks():
    counters = Counters(blocks=9, block_tokens=4, window_tokens=None, group_block_tokens=[4, 16])
    request = SimpleNamespace(req_id="a", prompt_token_ids=[0] * 12, block_ids=([1, 2, 3], [8]), num_computed_tokens=0)
    cached = SimpleNamespace(req_ids=[], new_block_ids=[], num_computed_tokens=[])
    step = SimpleNamespace(
        finished_req_ids=(), scheduled_new_reqs=[request], scheduled_cached_reqs=cached, num_scheduled_tokens={"a": 12}
    )
    counters.observe(step)
    counts = counters.snapshot()
    assert (counts["filled_blocks"], counts["last_block_fills"], counts["highest_filled_block"]) == (3, 0, 3)
