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
from contextlib import ExitStack, suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

HERE = Path(__file__).resolve().parent
if __name__ == "__main__":
    sys.path.insert(0, str(HERE / "oracle.zip"))
    sys.excepthook = lambda *error: (traceback.print_exception(*error), os._exit(125))

from harness.cases.replay import GONE, PRESENT, TIMEOUT_S, Server
from harness.tracer.model.adapter import LOAD_ROUTE, UNLOAD_ROUTE, adapted, adapter_files, served_name
from harness.tracer.model.checkpoint import token_name, write_checkpoint
from harness.tracer.model.errors import Labels, measure_errors
from harness.tracer.model.oracle import Tracer
from harness.tracer.model.spec import spec_from_json

WRONG = "wrong logits"
FALSE_HIT = "false prefix hit"
CRASH = "crash"

Step = tuple[str, dict[str, float] | None]


class Replay:
    def __init__(self, case: dict[str, Any], tracer: Tracer, url: str, model: str) -> None:
        self.case = case
        self.tracer = tracer
        self.url = url.rstrip("/").removesuffix("/v1")
        self.model = model
        self.labels = Labels(tracer.spec.tag)
        self.symptom = case.get("symptom", WRONG)
        self.salt = ""
        self.sequences: list[tuple[dict[str, Any], list[int]]] = []  # Of this attempt's requests.
        self.loaded_adapters: dict[str, str] = {}  # By the names that the server knows.
        self.scratch = tempfile.TemporaryDirectory(prefix="adapters-")

    def post(self, path: str, body: dict[str, Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        if key := os.getenv("OPENAI_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        request = Request(self.url + path, json.dumps(body).encode(), headers)
        return build_opener(ProxyHandler({})).open(request, timeout=TIMEOUT_S)

    def load_adapter(self, adapter: str) -> None:
        name = served_name(adapter)
        if self.loaded_adapters.get(name) == adapter:
            return
        folder = Path(self.scratch.name, adapter)
        folder.mkdir(exist_ok=True)
        for file, content in adapter_files(self.tracer, adapter).items():
            (folder / file).write_bytes(content)
        with suppress(HTTPError):
            self.post(UNLOAD_ROUTE, {"lora_name": name})
        self.post(LOAD_ROUTE, {"lora_name": name, "lora_path": str(folder)})
        self.loaded_adapters[name] = adapter

    def prepare(self, each_round: dict[str, Any]) -> None:
        for request in each_round["requests"]:
            if request["adapter"]:
                self.load_adapter(request["adapter"])
        if each_round["reset_before"]:
            self.post("/reset_prefix_cache", {})

    def send(
        self, request: dict[str, Any], reached: dict[int, threading.Event], abandoned: threading.Event | None = None
    ) -> list[Step]:
        body = {name: request[name] for name in ("prompt", "max_tokens", "echo")}
        body |= {"model": self.model, "temperature": 0, "logprobs": self.case["top_logprobs"], "stream": True}
        if request["adapter"]:
            body["model"] = served_name(request["adapter"])
        if not self.case["takes_token_ids"]:
            body["prompt"] = " ".join(token_name(self.tracer.spec.tag, token) for token in request["prompt"])
        if self.case["takes_salts"] and (self.salt or request["salt"]):
            body["cache_salt"] = self.salt + (request["salt"] or "")
        if self.symptom == FALSE_HIT:
            body["stream_options"] = {"include_usage": True}
        echoed = len(request["prompt"]) if request["echo"] else 0
        steps: list[Step] = []
        with self.post("/v1/completions", body) as lines:
            if abandoned:
                abandoned.wait()
                return []
            for line in lines:
                message = json.loads(line[5:]) if line.startswith(b"data: {") else {}
                if details := (message.get("usage") or {}).get("prompt_tokens_details"):
                    request["cached_tokens"] = details["cached_tokens"]
                choices = message.get("choices")
                if choices and choices[0].get("logprobs"):
                    steps += zip(choices[0]["logprobs"]["tokens"], choices[0]["logprobs"]["top_logprobs"], strict=True)
                for tokens, event in reached.items():
                    if tokens <= len(steps) - echoed:
                        event.set()
                if request["cancel_after"] and len(steps) - echoed >= request["cancel_after"]:
                    return steps
        if len(steps) - echoed < request["max_tokens"]:
            raise OSError("a stream was cut")
        return steps

    def play(self, requests: list[dict[str, Any]], preempt_after: int | None) -> list[list[Step]]:
        """The first request goes ahead, and each other joins when that has `after_tokens` tokens."""
        waits = {request[key] or 0 for request in requests for key in ("after_tokens", "abandon_at")}
        waits.add(preempt_after or 0)
        reached = {tokens: threading.Event() for tokens in waits}
        reached[0].set()

        def send(index: int) -> list[Step]:
            if index:
                reached[requests[index]["after_tokens"]].wait()
                return self.send(requests[index], {}, reached.get(requests[index]["abandon_at"]))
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
        self.sequences.append((request, sequence))
        if not steps:  # It was abandoned.
            return None
        tops = dict(enumerate((top for _, top in steps), len(prompt) - echoed - 1))
        tops.pop(-1, None)
        errors = measure_errors(adapted(self.tracer, request["adapter"]), self.labels, sequence, len(prompt), tops)
        worst = int(errors.by_step.argmax())
        times = errors.by_step[worst] / self.tracer.bound
        if times <= 1:
            return None
        return f"at a context of {errors.positions[worst] + 1}, the error is {times:.3g} times the bound"

    def false_hit(self, request: dict[str, Any]) -> str | None:
        """The tracer's logits can be right after one, so the server's own count of cached tokens is checked."""
        hit = request["prompt"][: request.get("cached_tokens") or 0]
        for other, sequence in self.sequences:
            is_alike = other["salt"] == request["salt"] and other["adapter"] == request["adapter"]
            if other is not request and is_alike and sequence[: len(hit)] == hit:
                return None
        return f"{len(hit)} tokens came from the cache that no request had put there" if hit else None

    def has_crashed(self) -> bool:
        try:
            self.post("/v1/completions", {"model": self.model, "prompt": [0], "max_tokens": 1}).read()
        except (OSError, HTTPException):
            return True
        return False

    def finding(self, requests: list[dict[str, Any]], preempt_after: int | None) -> str | None:
        try:
            answers = self.play(requests, preempt_after)
        except (OSError, HTTPException):
            if self.symptom == CRASH and self.has_crashed():
                return "the engine has crashed"
            raise
        findings = list(map(self.wrong_step, requests, answers))
        if self.symptom == FALSE_HIT:
            findings += map(self.false_hit, requests)
        return next(filter(None, findings), None)

    def run(self) -> int:
        """The first attempt has the fewest requests. A later one repeats them, or has what came before them."""
        for rounds in self.case["attempts"]:
            for each in rounds:
                self.prepare(each)
                if finding := self.finding(each["requests"], each["preempt_after"]):
                    print(f"The bug is there: {finding}.")
                    return PRESENT
            self.salt = uuid.uuid4().hex
            self.sequences = []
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
        flags = ["--enable-prompt-tokens-details"] if case.get("symptom") == FALSE_HIT else []
        server = Server(case | {"model": folder, "args": case["args"] + flags})
        stack.callback(server.stop)
        server.wait()
        replay = Replay(case, tracer, f"http://127.0.0.1:{server.port}", server.name)
        if any(word.startswith("--kv-transfer-config") for word in case["args"]):
            replay.salt = uuid.uuid4().hex  # A connector may still hold what an earlier server stored.
        return replay.run()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main(sys.argv[1] if sys.argv[1:] else None))
