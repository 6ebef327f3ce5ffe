#!/usr/bin/env python3
"""Starts the server in case.json, sends its requests and compares the answers. Needs only Python and vLLM.

Exit code 1: the bug is there. 0: it is gone. 125: no answer could be had, which `git bisect run` skips.
The server is `$VLLM` if that is set, else `vllm` on PATH, else the Python that the bug was found with.
"""

import json
import math
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

HERE = Path(__file__).resolve().parent
GONE, PRESENT, UNTESTABLE = 0, 1, 125
TIMEOUT_S = 1800

Step = tuple[str, dict[str, Any], int | None]  # A token, the top logprobs, and its id if the server tells.


class Server:
    def __init__(self, case: dict[str, Any]) -> None:
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            self.port = listener.getsockname()[1]
        self.name = f"replay-{uuid.uuid4().hex[:12]}"
        program = ["vllm"] if shutil.which("vllm") else [case["python"], "-m", "vllm.entrypoints.cli.main"]
        command = [*(shlex.split(os.getenv("VLLM", "")) or program), "serve", case["model"], *case["args"]]
        command += ["--host", "127.0.0.1", "--port", str(self.port), "--served-model-name", self.name]
        env = {k: v for k, v in os.environ.items() if not k.startswith("KVHARNESS_") and k != "VLLM_API_KEY"}
        env |= {name: value.replace("{server}", self.name) for name, value in case["env"].items()}
        # Outside the bundle, which gets passed on: nothing blanks secrets in this log.
        with tempfile.NamedTemporaryFile(prefix="replay-", suffix=".log", delete=False) as log:
            print(f"Server log: {log.name}")
            self.process = subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)

    def open(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = Request(f"http://127.0.0.1:{self.port}{path}", data, {"Content-Type": "application/json"})
        return build_opener(ProxyHandler({})).open(request, timeout=TIMEOUT_S)

    def wait(self) -> None:
        deadline = time.monotonic() + TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                if self.name in self.open("/v1/models").read().decode():
                    self.open("/v1/completions", {"model": self.name, "prompt": "Hello", "max_tokens": 1}).read()
                    return
            time.sleep(0.2)
        raise OSError("the server did not start")

    def stop(self) -> None:
        for sign in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(self.process.pid, sign)
                self.process.wait(10)


def play(server: Server, wave: dict[str, Any]) -> list[list[Step]]:
    """The first request goes ahead, and the others join once it has produced a token."""
    started = threading.Event()
    decoding = [threading.Event() for _ in wave["requests"]]

    def send(index: int) -> list[Step]:
        steps: list[Step] = []
        body = wave["requests"][index]["body"] | {"model": server.name, "stream": True, "return_token_ids": True}
        try:
            if index:
                started.wait()
            for line in server.open("/v1/completions", body):
                if line.startswith(b"data: {"):
                    choice = json.loads(line[5:])["choices"][0]
                    tokens, tops = choice["logprobs"]["tokens"], choice["logprobs"]["top_logprobs"]
                    steps += zip(tokens, tops, choice.get("token_ids") or [None] * len(tokens), strict=True)
                    started.set()
                    if len(steps) >= wave["preempt_after_tokens"]:
                        decoding[index].set()
        finally:
            started.set()
            decoding[index].set()
        if len(steps) < body["max_tokens"]:
            raise OSError("a stream was cut")
        return steps

    with ThreadPoolExecutor(len(decoding)) as pool:
        answers = pool.map(send, range(len(decoding)))
        if wave["preempt"]:
            for event in decoding:
                event.wait()
            server.open("/reset_prefix_cache?reset_running_requests=true", {})
        return list(answers)


def _is_whole(token: str) -> bool:
    return bool(token) and "\ufffd" not in token


def step_nats(expected: Step, actual: Step) -> float:
    """The rule of harness.verdict.distance, repeated because this file stands alone. A test holds the two equal."""
    want, wanted_top, _ = expected
    token, top, _ = actual
    named = [(name, value) for name, value in wanted_top.items() if _is_whole(name)]
    shift = sum(abs(value - top.get(name, min([value, *top.values()]))) for name, value in named) / max(len(named), 1)
    if not wanted_top or (top and not (_is_whole(want) and _is_whole(token))):
        return shift
    cutoff = min(wanted_top.values())
    return max(shift, (wanted_top.get(want, cutoff) - wanted_top.get(token, cutoff)) / 2)


def first_wrong(expected: list[Step], actual: list[Step], bound_nats: float) -> str | None:
    for number, (wanted, step) in enumerate(zip(expected, actual, strict=False), 1):
        want, _, wanted_id = wanted
        token, top, token_id = step
        if any(value is None or math.isnan(value) for value in top.values()):
            return f"token {number} has NaN logprobs"
        if (nats := step_nats(wanted, step)) > bound_nats:
            return f"at token {number} the logprobs are {nats:.2g} nats off (expected {want!r}, got {token!r})"
        same_token = want == token if None in (wanted_id, token_id) else wanted_id == token_id
        if not same_token:  # A near-tie: from here on the two answers have different contexts.
            break
    return None


def replay(case: dict[str, Any]) -> int:
    server = Server(case)
    try:
        server.wait()
        for wave in case["waves"]:
            for request, actual in zip(wave["requests"], play(server, wave), strict=True):
                if wrong := first_wrong(request["expected"], actual, case["bound_nats"]):
                    print(f"The bug is there: {wrong}")
                    return PRESENT
    finally:
        server.stop()
    print("The bug is gone.")
    return GONE


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(replay(json.loads((HERE / "case.json").read_text(encoding="utf-8-sig"))))
    except OSError as error:
        print(f"Cannot tell: {error}")
    except Exception:
        traceback.print_exc()
    sys.exit(UNTESTABLE)
