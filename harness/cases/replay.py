#!/usr/bin/env python3
"""Starts the servers of case.json, sends its requests and judges the answers.

Exit code 1: the bug is there. 0: it is gone. 125: no answer could be had, which `git bisect run` skips.
The server is `$VLLM` if that is set, else `vllm` on PATH, else the Python that the bug was found with.
With a URL as its argument, it uses the server there. A tracer's case needs numpy and safetensors, which come with vLLM.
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
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

HERE = Path(__file__).resolve().parent
GONE, PRESENT, UNTESTABLE = 0, 1, 125
if __name__ == "__main__":
    sys.path.insert(0, str(HERE / "oracle.zip"))
    sys.excepthook = lambda *error: (traceback.print_exception(*error), os._exit(UNTESTABLE))

from harness.client.keys import api_key_for  # noqa: E402
from harness.core.trace import CALLS_AFTER_TOKENS  # noqa: E402

TIMEOUT_S = 1800
LAST_CALL_S = 30
CANCEL_AFTER_S = 0.02

Json = dict[str, Any]
Step = tuple[str, dict[str, Any], int | None]  # A token, the top logprobs, and its id if the server tells.


class ReplayServer:
    """Sends requests to a URL, or to the Unix socket at a path. It follows no proxy and no redirect."""

    def __init__(self, address: str | Path, model: str) -> None:
        self.address = address
        self.model = model

    @contextmanager
    def post(
        self, route: str, body: Json, timeout_s: float = TIMEOUT_S, method: str = "POST"
    ) -> Iterator[HTTPResponse]:
        headers = {"Content-Type": "application/json"}
        is_socket = isinstance(self.address, Path) or self.address.startswith("unix:")
        url = urlsplit("http://localhost" if is_socket else str(self.address))
        kind = HTTPSConnection if url.scheme == "https" else HTTPConnection
        with closing(kind(url.netloc, timeout=timeout_s)) as connection:
            if is_socket:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.settimeout(timeout_s)
                connection.sock.connect(str(self.address).removeprefix("unix:"))
            if isinstance(self.address, str) and (key := api_key_for(self.address)):
                headers["Authorization"] = f"Bearer {key}"
            connection.request(method, url.path.rstrip("/").removesuffix("/v1") + route, json.dumps(body), headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise OSError(f"{route} answered HTTP {response.status}: {response.read(500)!r}")
                yield response

    def call(self, route: str, body: Json | None = None, timeout_s: float = TIMEOUT_S) -> bytes:
        with self.post(route, body or {}, timeout_s) as response:
            return response.read()

    def vllm_version(self) -> str:
        untold = suppress(OSError, HTTPException, ValueError, LookupError, TypeError)
        with untold, self.post("/version", {}, LAST_CALL_S, "GET") as response:
            return f"vLLM {json.load(response)['version']!r}"
        return "an engine that tells no version"

    def completes_a_prompt(self, timeout_s: float) -> bool:
        with suppress(OSError, HTTPException):
            self.call("/v1/completions", {"model": self.model, "prompt": "Hello", "max_tokens": 1}, timeout_s)
            return True
        return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    for sign in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, sign)
            process.wait(10)


def _python_path(recorded: str) -> str:
    """Names the snapshot of a checkout if it will run, and leaves it out if `$VLLM` names other code."""
    folder = Path(recorded.partition(os.pathsep)[0])
    if folder.parts[-3:-1] != ("kvharness", "checkouts"):
        return recorded
    if os.getenv("VLLM"):
        return os.pathsep.join(filter(None, [recorded.partition(os.pathsep)[2], os.getenv("PYTHONPATH")]))
    if not folder.is_dir():
        raise OSError(f"the snapshot of the checkout, {folder}, is gone. Name a vLLM that has its code with $VLLM")
    print(f"Code: the snapshot of a checkout, {(folder / 'kvharness-snapshot.json').read_text()}, in {folder}")
    return recorded


def _launch(command: Json, server: ReplayServer) -> subprocess.Popen[bytes]:
    program = ["vllm"] if shutil.which("vllm") else [command["python"], "-m", "vllm.entrypoints.cli.main"]
    words = [*(shlex.split(os.getenv("VLLM", "")) or program), "serve", command["model"]]
    words += [word.replace('"{model}/', f'"{command["model"]}/') for word in command["args"]]
    words += ["--uds", str(server.address), "--served-model-name", server.model]
    env = {k: v for k, v in os.environ.items() if not k.startswith("KVHARNESS_") and k != "VLLM_API_KEY"}
    env |= {name: value.replace("{server}", server.model) for name, value in command["env"].items()}
    if "PYTHONPATH" in command["env"]:
        env["PYTHONPATH"] = _python_path(env["PYTHONPATH"])
    print(f"Program: {shutil.which(words[0])}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(listener.getsockname()[1])
    # The log stays outside the bundle, which gets passed on: nothing blanks its secrets.
    with tempfile.NamedTemporaryFile(prefix="replay-", suffix=".log", delete=False) as log:
        print(f"Server log: {log.name}", flush=True)
        return subprocess.Popen(words, env=env, stdout=log, stderr=log, start_new_session=True)


def start_servers(commands: list[Json], private_folder: Path, stack: ExitStack) -> list[ReplayServer]:
    name = f"replay-{uuid.uuid4().hex[:12]}"
    processes = {}
    for number, command in enumerate(commands):
        server = ReplayServer(private_folder / f"{number}.sock", name)
        processes[server] = _launch(command, server)
        stack.callback(_stop, processes[server])
    deadline = time.monotonic() + TIMEOUT_S
    for server, process in processes.items():
        while not server.completes_a_prompt(TIMEOUT_S):
            if process.poll() is not None or time.monotonic() > deadline:
                raise OSError("the server did not start")
            time.sleep(0.2)
    return list(processes)


def _is_whole(token: str) -> bool:
    return bool(token) and "\ufffd" not in token


def step_nats(expected: Step, actual: Step) -> float:
    """Repeats the rule of harness.verdict.distance with the standard library. A test holds the two equal."""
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
        if not same_token:  # After a near-tie, the two answers have different contexts.
            break
    return None


class Steps:
    """Collects an answer that is held against a recorded one, as a tracer's Reply collects its own."""

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.steps: list[Step] = []

    def add(self, message: Json) -> None:
        for choice in message.get("choices", ()):
            logprobs = choice.get("logprobs") or {}
            tokens = logprobs.get("tokens", ())
            ids = choice.get("token_ids") or [None] * len(tokens)
            self.steps += zip(tokens, logprobs.get("top_logprobs", ()), ids, strict=True)

    def generated(self) -> int:
        return len(self.steps)

    def shortfall(self) -> str | None:
        return "a stream was cut" if len(self.steps) < self.max_tokens else None


def _route_of(body: Json) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def _messages(response: HTTPResponse, is_streamed: bool) -> Iterator[Json]:
    if not is_streamed:
        yield json.load(response)
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line[5:])


class Replay:
    """Plays a case on its servers: the one that answers, and then its prefill server if it has one."""

    def __init__(self, case: Json, servers: list[ReplayServer], oracle: Any, salt: str) -> None:
        self.case = case
        self.servers = servers
        self.server = servers[0]
        self.oracle = oracle  # None if the answers were recorded.
        self.salt = salt
        self.recorded = {tuple(prompt): steps for prompt, steps in case.get("recorded", ())}

    def body(self, request: Json) -> Json:
        body: Json = {"model": self.server.model} | request.get("cue", {})
        if "request_id" in request and not request["options"].get("use_beam_search"):
            body["request_id"] = request["request_id"]
        if self.case["takes_salts"] and (self.salt or request["salt"]):
            body["cache_salt"] = self.salt + (request["salt"] or "")
        if self.oracle:
            body |= self.oracle.body(request, self.case["top_logprobs"], self.case["takes_token_ids"])
        else:
            body |= {name: request[name] for name in ("prompt", "max_tokens", "echo")}
            body |= {"temperature": 0, "logprobs": self.case["top_logprobs"], "stream": True}
            body |= {"ignore_eos": True, "return_token_ids": True, "repetition_penalty": 1.0}
        if self.case["symptom"] == "false prefix hit" and body["stream"]:
            body["stream_options"] = {"include_usage": True}
        return body

    def hand_over(self, body: Json, transit: str) -> Json:
        """Has the prefill server compute the prompt, and returns what tells the other where the cache is."""
        left_out = ("logprobs", "top_logprobs", "min_tokens", "stream_options")
        body = {name: value for name, value in body.items() if name not in left_out}
        body |= {"max_tokens": 1, "stream": False, "kv_transfer_params": {"do_remote_decode": True}}
        handover = json.loads(self.servers[1].call(_route_of(body), body)).get("kv_transfer_params") or {}
        if transit == "lose":
            handover["remote_engine_id"] = "no-such-engine"
        return handover

    def send(self, request: Json, on_tokens: Callable[[int], None], abandoned: threading.Event | None) -> Any:
        """Returns the reply. `on_tokens` is told how many tokens have come: 0 once the request is accepted."""
        body = self.body(request)
        if self.servers[1:] and not request["echo"]:
            body["kv_transfer_params"] = self.hand_over(body, request["transit"])
        reply = self.oracle.reply(request) if self.oracle else Steps(request["max_tokens"])
        with self.server.post(_route_of(body), body) as lines:
            on_tokens(0)
            if abandoned:
                abandoned.wait()
                return reply
            if request["transit"] == "cancel":
                time.sleep(CANCEL_AFTER_S)
                return reply
            for message in _messages(lines, body["stream"]):
                if details := (message.get("usage") or {}).get("prompt_tokens_details"):
                    request["cached_tokens"] = details["cached_tokens"]
                reply.add(message)
                on_tokens(reply.generated())
                if request["cancel_after"] and reply.generated() >= request["cancel_after"]:
                    return reply
        if shortfall := reply.shortfall():
            raise OSError(shortfall)
        return reply

    def cued(self, each_round: Json) -> Json:
        """Hands the timing of a round to the scheduler, where kvharness's plugin conducts it."""
        if not (self.case["follows_cues"] and (cues := self.oracle.cues(each_round, uuid.uuid4().hex))):
            return each_round
        for request, cue in zip(each_round["requests"], cues, strict=True):
            request.update(cue=cue, after_tokens=0)
        return each_round | {"together": False, "preempt_after": None}

    def play(self, each_round: Json) -> list[Any]:
        """Sends the first request, and each of the others once that one has `after_tokens` tokens."""
        requests = each_round["requests"]
        each_round = self.cued(each_round)
        waits = {request[key] or 0 for request in requests for key in ("after_tokens", "abandon_at")}
        reached = {
            tokens: threading.Event() for tokens in waits | {0, CALLS_AFTER_TOKENS, each_round["preempt_after"] or 0}
        }
        reached[0].set()
        accepted = [threading.Event() for _ in requests]
        running = [threading.Event() for _ in requests]

        def send(index: int) -> Any:
            def on_tokens(count: float) -> None:
                accepted[index].set()
                if count > 0:
                    running[index].set()
                for tokens, event in reached.items():
                    if index == 0 and tokens <= count:
                        event.set()

            request = requests[index]
            try:
                if index == 0:
                    return self.send(request, on_tokens, None)
                reached[request["after_tokens"]].wait()
                return self.send(request, on_tokens, reached.get(request["abandon_at"]))
            finally:
                on_tokens(math.inf)

        if each_round["reset_before"]:
            self.server.call("/reset_prefix_cache")
        time.sleep(each_round["idle_s"])
        if each_round["together"]:
            self.server.call("/pause?mode=keep&clear_cache=false")
        with ThreadPoolExecutor(len(requests)) as pool:
            answers = pool.map(send, range(len(requests)))
            if each_round["together"]:
                for event in accepted:
                    event.wait()
                self.server.call("/resume")
            for route in each_round["calls"]:
                reached[CALLS_AFTER_TOKENS].wait()
                self.server.call(route)
            if each_round["preempt_after"]:
                reached[each_round["preempt_after"]].wait()
                if self.servers[1:]:  # vLLM cannot preempt while a load is under way.
                    for event in running:
                        event.wait()
                self.server.call("/reset_prefix_cache?reset_running_requests=true")
            return list(answers)

    def recorded_steps(self) -> list[list[Json]]:
        """Returns each worker's steps since the last call. The first call starts the recording."""
        return json.loads(self.server.call("/collective_rpc", {"method": "kvharness_steps"}))["results"]

    def finding(self, each_round: Json) -> str | None:
        requests = each_round["requests"]
        name = uuid.uuid4().hex[:12]
        checks_drafts = self.case["symptom"] == "wrong draft"
        if checks_drafts:
            self.recorded_steps()
            for index, request in enumerate(requests):
                request["request_id"] = f"{name}x{index}"
        try:
            if self.oracle:
                self.oracle.load_adapters(requests, self.servers)
            answers = self.play(each_round)
        except (OSError, HTTPException):
            is_alive = all(server.completes_a_prompt(LAST_CALL_S) for server in self.servers)
            if self.case["symptom"] == "crash" and not is_alive:
                return "the engine has crashed"
            raise
        if self.oracle:
            finding = self.oracle.finding(requests, answers)
            if checks_drafts and not finding and not each_round["calls"]:
                return self.oracle.wrong_draft(each_round, self.recorded_steps(), name, self.case["block_tokens"])
            return finding
        for request, answer in zip(requests, answers, strict=True):
            if wrong := first_wrong(self.recorded[tuple(request["prompt"])], answer.steps, self.case["bound_nats"]):
                return wrong
        return None

    def run(self) -> int:
        """Plays the attempts in turn. The first is the smallest; a later one repeats it, or is the whole history."""
        print(f"Replaying on {self.server.vllm_version()}.", flush=True)
        for rounds in attempts_of(self.case):
            for each_round in rounds:
                if finding := self.finding(each_round):
                    print(f"The bug is there: {finding}.")
                    return PRESENT
            self.salt = uuid.uuid4().hex
            if self.oracle:
                self.oracle.sequences.clear()
        print("The bug is gone.")
        return GONE


def attempts_of(case: Json) -> list[list[Json]]:
    """Returns them with every prompt spelled out. One that comes again is stored as its number."""
    prompts: list[list[int]] = []
    for rounds in case["attempts"]:
        for each_round in rounds:
            for request in each_round["requests"]:
                if isinstance(request["prompt"], int):
                    request["prompt"] = prompts[request["prompt"]]
                else:
                    prompts.append(request["prompt"])
    return case["attempts"]


def main(case: Json, url: str | None) -> int:
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="replay-")))  # Only this user's.
        oracle = None
        if "tracer" in case:
            from harness.cases.replay_oracle import ReplayOracle

            oracle = ReplayOracle(case["tracer"], scratch)
        if url or "url" in case:
            server = ReplayServer(url or case["url"], case.get("served_model") or os.getenv("MODEL", ""))
            if not server.completes_a_prompt(TIMEOUT_S):
                raise OSError("the server completes no prompt")
            return Replay(case | {"follows_cues": False}, [server], oracle, uuid.uuid4().hex).run()

        commands = [case, case["prefill"]] if case["prefill"] else [case]
        if oracle:
            model = oracle.write_model()
            commands = [command | {"model": model} for command in commands]
        if case["symptom"] == "false prefix hit":
            commands[0] = commands[0] | {"args": [*case["args"], "--enable-prompt-tokens-details"]}
        salt = ""
        if any(word.startswith("--kv-transfer-config") for word in case["args"]):
            salt = uuid.uuid4().hex  # A connector may still hold what an earlier server stored.
        return Replay(case, start_servers(commands, scratch, stack), oracle, salt).run()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main(json.loads((HERE / "case.json").read_bytes()), sys.argv[1] if sys.argv[1:] else None))
    except (OSError, HTTPException) as error:
        print(f"Cannot tell: {error}")
        sys.exit(UNTESTABLE)
