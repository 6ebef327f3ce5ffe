"""An engine for tests of the search. It serves a tracer one request at a time, and goes wrong where it is told to."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from harness.client.http import Endpoint
from harness.core.evidence import Geometry, GroupGeometry
from harness.core.serve_command import ServeCommand, flag_value, settings_of
from harness.kinds.tokens import BANK_SIZE
from harness.tracer.folder import read_folder
from harness.tracer.model.adapter import LOAD_ROUTE, adapted
from harness.tracer.model.checkpoint import token_name
from tests.mock_server import event, mock_server
from tests.tracer.server import with_mistake

BLOCK_TOKENS = 16
POOL_BLOCKS = 40
CONTROL_ROUTES = (
    "/reset_prefix_cache",
    "/reset_prefix_cache?reset_running_requests=true",
    "/pause?mode=keep&clear_cache=false",
    "/resume",
)


class Crash(Exception):
    pass


@dataclass(frozen=True)
class Step:
    """It computes the tokens from `start` up to `end`."""

    command: ServeCommand
    start: int
    end: int
    is_on_recycled_blocks: bool
    taken_blocks: int
    body: dict


def flatten_a_head(scores, positions, age):
    scores[2:] *= 0.25


def tokenize(body):
    """A text prompt is a row of token ids."""
    return 200, json.dumps({"tokens": list(map(int, body["prompt"].split()))})


class ScriptedEngine:
    def __init__(self, command, is_wrong):
        def number(flag, default):
            return int(flag_value(settings_of(command), flag) or default)

        self.command = command
        self.is_wrong = is_wrong
        self.right = read_folder(Path(command.model))
        self.wrong = with_mistake(self.right.spec, 1, flatten_a_head)
        self.geometry = Geometry(
            blocks=number("--num-gpu-blocks-override", POOL_BLOCKS),
            chunk_tokens=number("--max-num-batched-tokens", 2048),
            max_model_tokens=number("--max-model-len", 2048),
            max_requests=number("--max-num-seqs", 2),
            prefix_caching=False,
            cuda_graphs="off" if "--enforce-eager" in command.args else "full",
            async_scheduling="--async-scheduling" in command.args,
            tp=number("--tensor-parallel-size", 1),
            pp=number("--pipeline-parallel-size", 1),
            dcp=number("--decode-context-parallel-size", 1),
            kv_connector="Mine" if "--kv-transfer-config" in command.args else "off",
            groups=(GroupGeometry("FullAttentionSpec", 4, block_tokens=BLOCK_TOKENS),),
        )
        self.free_blocks = cycle(range(1, self.geometry.blocks))
        self.taken_blocks = 0
        self.steps = []
        self.adapters = {}
        self.has_crashed = False
        self.lock = threading.Lock()

    def _step(self, body, sequence, start, end, positions):
        """The top logprobs after each of `positions`."""
        count = len(range(0, end, BLOCK_TOKENS)) - len(range(0, start, BLOCK_TOKENS))
        self.taken_blocks += count
        new_blocks = list(islice(self.free_blocks, count))
        row = (body.get("request_id", ""), start, end - start, start == 0, [new_blocks], 0, None)
        self.steps.append({"rows": [row], "graph": None, "sampled": {}})
        step = Step(self.command, start, end, self.taken_blocks >= self.geometry.blocks, self.taken_blocks, body)
        tracer = self.wrong if self.is_wrong(step) else adapted(self.right, self.adapters.get(body["model"]))
        if not positions:
            return []
        exact = tracer.exact(np.array(sequence), np.array(positions))
        return [
            {int(bank * BANK_SIZE + slot): logits[slot] - 20 for slot in np.argsort(-logits)}
            for bank, logits in zip(exact.banks, exact.logits, strict=True)
        ]

    def _event(self, token, top, finish_reason=None):
        tag = self.right.spec.tag
        named_top = top and {token_name(tag, each): logprob for each, logprob in top.items()}
        logprobs = {"tokens": [token_name(tag, token)], "top_logprobs": [named_top]}
        text = token_name(tag, token)
        return {"choices": [{"text": text, "logprobs": logprobs, "token_ids": [token], "finish_reason": finish_reason}]}

    def _events(self, body):
        sequence = list(body["prompt"])
        first_reported = 0 if body.get("echo") else len(sequence) - 1
        tops = []
        for start in range(0, len(sequence), self.geometry.chunk_tokens):
            end = min(start + self.geometry.chunk_tokens, len(sequence))
            tops += self._step(body, sequence, start, end, range(max(start, first_reported), end))
        if body.get("echo"):
            yield from map(self._event, sequence, [None, *tops])
        for tokens_left in reversed(range(body["max_tokens"])):
            sequence.append(next(iter(tops[-1])))
            yield self._event(sequence[-1], tops[-1], None if tokens_left else "length")
            if tokens_left:
                tops = self._step(body, sequence, len(sequence) - 1, len(sequence), [len(sequence) - 1])

    def complete(self, body, _):
        if body["prompt"] == "Hello":
            return (500, "dead") if self.has_crashed else [event("x", "length", usage={"completion_tokens": 1})]
        with self.lock:
            try:
                return (500, "dead") if self.has_crashed else list(self._events(body))
            except Crash:
                self.has_crashed = True
                return 500, "dead"

    def load_adapter(self, body):
        """A replay script names an adapter's folder after it."""
        self.adapters[body["lora_name"]] = Path(body["lora_path"]).name
        return 200, ""

    def call_worker(self, body):
        with self.lock:
            if self.has_crashed:
                return 500, "dead"
            result = {}
            if body["method"] == "kvharness_steps":
                result, self.steps = self.steps, []
            return 200, json.dumps({"results": [result]})


@contextmanager
def scripted_engine(command, is_wrong):
    """`is_wrong(step)` may also raise Crash."""
    engine = ScriptedEngine(command, is_wrong)
    routes = {"/collective_rpc": engine.call_worker, LOAD_ROUTE: engine.load_adapter, "/tokenize": tokenize}
    routes |= dict.fromkeys(CONTROL_ROUTES, lambda _: (200, "{}"))
    with mock_server(engine.complete, other_routes=routes) as url:
        yield Endpoint(url, "mock"), engine.geometry
