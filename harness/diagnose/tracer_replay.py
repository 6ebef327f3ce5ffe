#!/usr/bin/env python3
"""Serves the tracer of case.json, sends its requests and holds the answers against the oracle in oracle.zip.

Exit code 1: the bug is there. 0: it is gone. 125: no answer could be had, which `git bisect run` skips.
The server is `$VLLM` if that is set, else `vllm` on PATH, else the Python that the bug was found with.
With a URL as its argument, it uses the server there. It needs numpy and safetensors, which come with vLLM.
"""

import json
import os
import signal
import sys
import tempfile
import threading
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

HERE = Path(__file__).resolve().parent
if __name__ == "__main__":
    sys.path.insert(0, str(HERE / "oracle.zip"))
    sys.excepthook = lambda *error: (traceback.print_exception(*error), os._exit(125))

from harness.diagnose.replay import GONE, PRESENT, TIMEOUT_S, Server
from harness.tracer.model.checkpoint import token_name, write_checkpoint
from harness.tracer.model.errors import Labels, measure_errors
from harness.tracer.model.oracle import Tracer
from harness.tracer.model.spec import spec_from_json

Step = tuple[str, dict[str, float] | None]


class Replay:
    def __init__(self, case: dict[str, Any], tracer: Tracer, url: str, model: str) -> None:
        self.case = case
        self.tracer = tracer
        self.url = url.rstrip("/").removesuffix("/v1")
        self.model = model
        self.labels = Labels(tracer.spec.tag)
        self.salt = ""

    def post(self, path: str, body: dict[str, Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        if key := os.getenv("OPENAI_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        request = Request(self.url + path, json.dumps(body).encode(), headers)
        return build_opener(ProxyHandler({})).open(request, timeout=TIMEOUT_S)

    def send(self, request: dict[str, Any], reached: dict[int, threading.Event]) -> list[Step]:
        body = {name: request[name] for name in ("prompt", "max_tokens", "echo")}
        body |= {"model": self.model, "temperature": 0, "logprobs": self.case["top_logprobs"], "stream": True}
        if not self.case["takes_token_ids"]:
            body["prompt"] = " ".join(token_name(self.tracer.spec.tag, token) for token in request["prompt"])
        if self.case["takes_salts"] and (self.salt or request["salt"]):
            body["cache_salt"] = self.salt + (request["salt"] or "")
        echoed = len(request["prompt"]) if request["echo"] else 0
        steps: list[Step] = []
        with self.post("/v1/completions", body) as lines:
            for line in lines:
                choices = json.loads(line[5:]).get("choices") if line.startswith(b"data: {") else None
                if choices and choices[0].get("logprobs"):
                    steps += zip(choices[0]["logprobs"]["tokens"], choices[0]["logprobs"]["top_logprobs"], strict=True)
                for tokens, event in reached.items():
                    if tokens <= len(steps) - echoed:
                        event.set()
                if len(steps) - echoed >= (request["cancel_after"] or request["max_tokens"]):
                    return steps
        raise OSError("a stream was cut")

    def play(self, requests: list[dict[str, Any]], preempt_after: int | None) -> list[list[Step]]:
        """The first request goes ahead, and each other joins when that has `after_tokens` tokens."""
        waits = {request["after_tokens"] for request in requests} | {preempt_after or 0}
        reached = {tokens: threading.Event() for tokens in waits}
        reached[0].set()

        def send(index: int) -> list[Step]:
            if index:
                reached[requests[index]["after_tokens"]].wait()
                return self.send(requests[index], {})
            try:
                return self.send(requests[0], reached)
            finally:
                for event in reached.values():
                    event.set()

        with ThreadPoolExecutor(len(requests)) as pool:
            answers = pool.map(send, range(len(requests)))
            if preempt_after:
                reached[preempt_after].wait()
                self.post("/reset_prefix_cache?reset_running_requests=true", {})
            return list(answers)

    def wrong_step(self, request: dict[str, Any], steps: list[Step]) -> str | None:
        prompt = request["prompt"]
        echoed = len(prompt) if request["echo"] else 0
        sequence = prompt + [self.labels[label] for label, _ in steps[echoed:]]
        tops = dict(enumerate((top for _, top in steps), len(prompt) - echoed - 1))
        tops.pop(-1, None)
        errors = measure_errors(self.tracer, self.labels, sequence, len(prompt), tops)
        worst = int(errors.by_step.argmax())
        times = errors.by_step[worst] / self.tracer.bound
        if times <= 1:
            return None
        return f"at a context of {errors.positions[worst] + 1}, the error is {times:.3g} times the bound"

    def run(self) -> int:
        """The first attempt has the fewest requests. A later one has what came before them, in case that matters."""
        for rounds in self.case["attempts"]:
            for each in rounds:
                answers = self.play(each["requests"], each["preempt_after"])
                for request, steps in zip(each["requests"], answers, strict=True):
                    if wrong := self.wrong_step(request, steps):
                        print(f"The bug is there: {wrong}.")
                        return PRESENT
            self.salt = uuid.uuid4().hex
        print("The bug is gone.")
        return GONE


def main(url: str | None) -> int:
    case = json.loads((HERE / "case.json").read_text(encoding="utf-8-sig"))
    tracer = Tracer(spec_from_json(json.dumps(case["tracer"])))
    if url or "url" in case:
        replay = Replay(case, tracer, url or case["url"], case.get("served_model") or os.getenv("MODEL", ""))
        replay.salt = uuid.uuid4().hex
        return replay.run()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tracer-"))
        write_checkpoint(tracer, Path(folder))
        server = Server(case | {"model": folder})
        stack.callback(server.stop)
        server.wait()
        return Replay(case, tracer, f"http://127.0.0.1:{server.port}", server.name).run()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main(sys.argv[1] if sys.argv[1:] else None))
