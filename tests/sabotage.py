"""Makes a real vLLM server misbehave in mid-run, as its `--middleware`.

The orders lie in the model's folder and are keyed by `--seed`, so that withdrawing them changes no configuration.
"""

import json
import os
import re
import signal
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ORDERS, REACHED = ".orders.json", ".reached"  # Hidden, or they would count as a change to the model.
HEALTHY_REQUESTS = 3
# Enough tokens for a pass without the probes.
SHORT = ("limit=12", "accuracy.min_tokens=12", "probes.enabled=false")


def cells(count):
    """An axis of this many cells that differ only in their seed. The baseline has seed 0."""
    args = ",".join(f"'--seed {seed} --middleware tests.sabotage.Saboteur'" for seed in range(1, count + 1))
    return (f"engine.args={args}", "baseline.engine.args=''", *SHORT)


@contextmanager
def orders(model, by_seed):
    (model / ORDERS).write_text(json.dumps(by_seed))
    try:
        yield
    finally:
        (model / ORDERS).unlink()
        (model / REACHED).unlink(missing_ok=True)


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def alive(processes):
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            running += [process] if process.is_running() and process.status() != psutil.STATUS_ZOMBIE else []
    return running


def _core():
    return next(child for child in psutil.Process().children() if "Engine" in child.name())


class Saboteur:
    def __init__(self, app):
        self.app, self.requests, self.model = app, 0, Path(sys.argv[sys.argv.index("serve") + 1])
        orders = json.loads((self.model / ORDERS).read_text()) if (self.model / ORDERS).exists() else {}
        self.order = orders.get(sys.argv[sys.argv.index("--seed") + 1])
        if self.order == "die at start":
            raise RuntimeError("sabotaged at start")

    async def __call__(self, scope, receive, send):
        self.requests += scope.get("path") == "/v1/completions"
        if scope.get("path") != "/v1/completions" or self.requests != HEALTHY_REQUESTS + 1 or not self.order:
            return await self.app(scope, receive, send)
        if self.order == "return 500":
            await send({"type": "http.response.start", "status": 500, "headers": []})
            return await send({"type": "http.response.body", "body": b"sabotaged"})
        if self.order in ("die", "hang", "wait"):
            os.kill(_core().pid, signal.SIGKILL if self.order == "die" else signal.SIGSTOP)
            (self.model / REACHED).write_text(str(os.getpid()))

        async def tampered(message):
            body = message.get("body", b"")
            if self.order == "cut a stream" and b'"finish_reason":"' in body:
                return
            if self.order == "send NaN":
                body = re.sub(rb'("top_logprobs":\[\{.*?":)-[\d.e-]+', rb"\1NaN", body)
            await send(message | {"body": body} if "body" in message else message)

        return await self.app(scope, receive, tampered)
