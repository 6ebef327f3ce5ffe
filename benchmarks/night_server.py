"""Stands in for a GPU server: it batches, pages and caches requests, and takes its logits from a function.

It has no model and no KV cache, so it shows what the workload reaches and costs, and nothing about vLLM.
"""

import asyncio
import json
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from aiohttp import web

from harness.core.evidence import Geometry
from harness.kinds.tokens import BANK_SIZE, next_bank
from harness.tracer.model.checkpoint import token_name

# From a sequence and some of its positions to the next bank's logits after each.
Logits = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(eq=False)
class Request:
    name: str
    tokens: list[int]
    length: int  # With its whole answer.
    echo: bool
    salt: str | None
    events: asyncio.Queue[dict[str, Any]] = field(default_factory=asyncio.Queue)
    blocks: list[int] = field(default_factory=list)
    hashes: list[int] = field(default_factory=list)
    computed: int = 0


class StandInServer:
    """Hands out the ids in `free`, least recently used first. A request gets all of its blocks when admitted."""

    def __init__(self, geometry: Geometry, free: Sequence[int], tag: str, logits: Logits) -> None:
        self.geometry = geometry
        self.block = geometry.block_tokens or 16
        self.tag = tag
        self.logits = logits
        self.free = OrderedDict.fromkeys(free)
        self.usable_blocks = len(self.free)
        self.readers: Counter[int] = Counter()
        self.block_of: dict[int, int] = {}
        self.hash_of: dict[int, int] = {}
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.steps: list[dict[str, Any]] = []
        self.paused = False
        self.has_work = asyncio.Event()

    def app(self) -> web.Application:
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/v1/completions", self.complete)
        app.router.add_post("/{route}", self.control)
        return app

    async def complete(self, http: web.Request) -> web.StreamResponse:
        body = await http.json()
        length = len(body["prompt"]) + body["max_tokens"]
        request = Request(body["request_id"], body["prompt"], length, body["echo"], body.get("cache_salt"))
        self.waiting.append(request)
        self.has_work.set()
        response = web.StreamResponse()
        try:
            await response.prepare(http)
            while True:
                choice = await request.events.get()
                await response.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
                if choice["finish_reason"]:
                    return response
        except ConnectionError:
            return response
        finally:
            self.release(request)

    async def control(self, http: web.Request) -> web.Response:
        route = http.match_info["route"]
        results = []
        if route in ("pause", "resume"):
            self.paused = route == "pause"
        elif route == "reset_prefix_cache":
            self.reset(preempt=http.query.get("reset_running_requests") == "true")
        elif route == "collective_rpc" and (await http.json())["method"] == "kvharness_steps":
            results = self.take_steps()
        self.has_work.set()
        return web.json_response({"results": results, "success": len(self.free) == self.usable_blocks})

    def take_steps(self) -> list[Any]:
        steps = self.steps
        self.steps = []
        return [steps]

    def reset(self, preempt: bool) -> None:
        while preempt and self.running:
            request = self.running[-1]
            self.release(request)
            self.waiting.appendleft(request)
        self.block_of.clear()
        self.hash_of.clear()

    def release(self, request: Request) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
        if request in self.running:
            self.running.remove(request)
        for block in reversed(request.blocks):
            self.readers[block] -= 1
            if not self.readers[block]:
                self.free[block] = None
                self.free.move_to_end(block, last=block in self.hash_of)
        request.blocks = []

    def block_hash(self, parent: object, tokens: list[int]) -> int:
        return hash((parent, *tokens))

    def hashes(self, request: Request, tokens: int) -> list[int]:
        """Returns the hashes of the whole blocks among the request's first tokens."""
        for start in range(len(request.hashes) * self.block, tokens - self.block + 1, self.block):
            parent = request.hashes[-1] if request.hashes else request.salt
            request.hashes.append(self.block_hash(parent, request.tokens[start : start + self.block]))
        return request.hashes[: tokens // self.block]

    def admit(self, request: Request) -> bool:
        needed = -(-request.length // self.block)
        hits = []
        for block_hash in self.hashes(request, len(request.tokens) - 1):
            if request.echo or block_hash not in self.block_of:
                break
            hits.append(self.block_of[block_hash])
        if needed - len(hits) > len(self.free) - sum(block in self.free for block in hits):
            return False
        for block in hits:
            self.free.pop(block, None)
        fresh = [self.free.popitem(last=False)[0] for _ in range(needed - len(hits))]
        for block in self.hash_of.keys() & fresh:
            del self.block_of[self.hash_of.pop(block)]
        request.blocks = hits + fresh
        request.computed = len(hits) * self.block
        self.readers.update(request.blocks)
        self.running.append(self.waiting.popleft())
        return True

    def schedule(self) -> list[tuple[Request, int, bool]]:
        """Returns each request of the next step, with its count of tokens and whether it was just admitted."""
        budget = self.geometry.chunk_tokens or 2048
        batch: list[tuple[Request, int, bool]] = []
        while budget and len(batch) < (self.geometry.max_requests or 1):
            is_new = len(batch) == len(self.running)
            if is_new and not (self.waiting and self.admit(self.waiting[0])):
                break
            request = self.running[len(batch)]
            tokens = min(len(request.tokens) - request.computed, budget)
            batch.append((request, tokens, is_new))
            budget -= tokens
        return batch

    def graph(self, tokens: int, width: int) -> tuple[str, int]:
        mode = self.geometry.cuda_graphs
        size = min((size for size in self.geometry.graph_sizes if size >= tokens), default=0)
        if size and (mode == "full" or (tokens == width and mode != "piecewise")):
            return "full", size
        if size and mode != "full_decode_only":
            return "piecewise", size
        return "none", tokens

    def step(self, batch: list[tuple[Request, int, bool]]) -> None:
        rows = []
        sampled = {}
        for request, tokens, is_new in batch:
            rows.append([request.name, request.computed, tokens, is_new, [request.blocks] * is_new, 0, None])
            first_block = request.computed // self.block
            request.computed += tokens
            filled = zip(request.blocks, self.hashes(request, request.computed), strict=False)
            for block, block_hash in list(filled)[first_block:]:
                if self.geometry.prefix_caching and block_hash not in self.block_of:
                    self.block_of[block_hash] = block
                    self.hash_of[block] = block_hash
            if request.computed == len(request.tokens):
                sampled[request.name] = 1
                self.sample(request)
        graph = self.graph(sum(tokens for _, tokens, _ in batch), len(batch))
        self.steps.append({"rows": rows, "graph": graph, "sampled": sampled})

    def sample(self, request: Request) -> None:
        sequence = np.array(request.tokens)
        first = 0 if request.echo else len(sequence) - 1
        logits = self.logits(sequence, np.arange(first, len(sequence)))
        bank_starts = (next_bank(sequence[first:]) * BANK_SIZE).tolist()
        tops: list[dict[str, float] | None] = [None] * request.echo
        for start, row in zip(bank_starts, (logits - np.pi).tolist(), strict=True):
            tops.append({token_name(self.tag, start + slot): logit for slot, logit in enumerate(row)})
        request.tokens.append(bank_starts[-1] + int(logits[-1].argmax()))
        request.echo = False
        labels = [token_name(self.tag, token) for token in request.tokens[-len(tops) :]]
        choice = {"text": "-", "logprobs": {"tokens": labels, "top_logprobs": tops}, "finish_reason": None}
        if len(request.tokens) == request.length:
            choice["finish_reason"] = "length"
            self.release(request)
        request.events.put_nowait(choice)

    async def run(self) -> None:
        while True:
            batch = [] if self.paused else self.schedule()
            if batch:
                self.step(batch)
                await asyncio.sleep(0.001)  # About one step of a tracer on a GPU.
            else:
                self.has_work.clear()
                await self.has_work.wait()

    async def start(self, socket_path: str) -> web.AppRunner:
        runner = web.AppRunner(self.app(), handler_cancellation=True)
        await runner.setup()
        await web.UnixSite(runner, socket_path, backlog=1024).start()
        return runner
