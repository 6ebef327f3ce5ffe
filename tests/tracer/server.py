"""Serves a tracer with the limits and the mistakes that a real server will not show on demand."""

import json
import threading
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from harness.kinds.tokens import BANK_SIZE
from harness.tracer.model.checkpoint import token_name
from harness.tracer.model.oracle import Tracer
from tests.tracer.sampler import choices_for


def with_mistake(spec, layer, change):
    """`change(scores, positions, age)` edits that layer's scores in place: [query head, step, token]."""
    tracer = Tracer(spec)
    mixer = tracer.mixers[layer]
    softmax = mixer.softmax

    def mistaken(scores, age):
        change(scores, age[:, :1] - age, age)
        return softmax(scores, age)

    mixer.softmax = mistaken
    return tracer


@dataclass
class Server:
    """Has a field for each way in which it may differ from a sound server. It keeps the requests that it got."""

    tracer: Tracer
    wrong: Tracer | None = None  # Answers in its place past `wrong_over` tokens, and the first `wrong_first` times.
    wrong_over: int = 10**6
    wrong_first: int = 0
    top_logprobs: int = 20
    states: int | None = None
    max_tokens: int = 10**6
    stops_at: int = 10**6  # Answers end there as if they were complete.
    prompt_refused_from: int = 10**6  # By an error event under HTTP 200.
    token_ids: bool = True
    echo_status: int = 200
    ignores_echo: bool = False
    fails_from: int = 10**6
    hangs_up: bool = False
    rounded: Callable | None = None
    pool_blocks: int | None = None  # With these, it says that it is vLLM.
    preempts: bool = False
    preemptions: int = 0
    samples: bool = False  # It follows a request's options, but for the fields that it `ignores` or `refuses`.
    listed_fields: tuple = ()
    ignores: str = ""
    refuses: str = ""
    wrong_without_logprobs: bool = False
    nan_with: str = ""  # A request with this field gets vLLM's error for an answer that JSON cannot hold.
    bodies: list = field(default_factory=list)
    keys: set = field(default_factory=set)

    def status_for(self, body, sequence):
        too_long = len(sequence) + body["max_tokens"] > self.max_tokens
        wrong_form = not (self.token_ids or isinstance(body["prompt"], str))
        if too_long or wrong_form or self.refuses in body or body.get("logprobs", 1) > self.top_logprobs:
            return 400
        if len(sequence) >= self.fails_from:
            return 500
        return self.echo_status if body.get("echo") else 200

    def name(self, token):
        return token_name(self.tracer.spec.tag, int(token))

    def tops(self, sequence, positions, count):
        is_wrong = len(sequence) > self.wrong_over or len(self.bodies) <= self.wrong_first
        exact = (self.wrong if is_wrong else self.tracer).exact(np.array(sequence), np.array(positions))
        for bank, logits in zip(exact.banks, exact.logits, strict=True):
            logprobs = logits - np.log(np.exp(logits).sum())
            shown = self.rounded(logprobs) if self.rounded else logprobs
            yield {self.name(bank * BANK_SIZE + slot): float(shown[slot]) for slot in np.argsort(-logits)[:count]}

    def events(self, body, sequence):
        if len(sequence) >= self.prompt_refused_from:
            yield {"error": {"message": "The input is too long.", "type": "BadRequestError", "code": 400}}
            return
        count = body.get("logprobs", 1)
        if body.get("echo") and not self.ignores_echo:
            yield event(map(self.name, sequence), [None, *self.tops(sequence, range(len(sequence) - 1), count)])
        for _ in range(min(body["max_tokens"], self.stops_at - len(sequence))):
            (top,) = self.tops(sequence, [len(sequence) - 1], count)
            sequence = [*sequence, token_of(next(iter(top)))]
            yield event([self.name(sequence[-1])], [top])
        yield event([], [], "length")

    def sampled(self, body):
        tracer = self.wrong if self.wrong_without_logprobs and "logprobs" not in body else self.tracer
        body = {name: value for name, value in body.items() if name != self.ignores}
        return json.dumps({"choices": choices_for(tracer, body, np.random.default_rng(len(self.bodies)))})

    def page(self, path):
        if path == "/openapi.json":
            return json.dumps({"components": {"schemas": {"CompletionRequest": {"properties": self.listed_fields}}}})
        if path == "/v1/models":
            card = {"id": "tracer", "max_model_len": self.states, "owned_by": self.pool_blocks and "vllm"}
            return json.dumps({"data": [card]})
        sizes = f'block_size="16",num_gpu_blocks="{self.pool_blocks}"'
        return f"vllm:cache_config_info{{{sizes}}} 1.0\nvllm:num_preemptions_total {self.preemptions}\n"


def event(tokens, tops, finish_reason=None):
    tokens = list(tokens)
    logprobs = {"tokens": tokens, "top_logprobs": tops}
    return {"choices": [{"text": " ".join(tokens), "logprobs": logprobs, "finish_reason": finish_reason}]}


def token_of(word):
    return int(word.rpartition("_")[2]) if "_" in word else 0


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, text=""):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.reply(self.server.modes.page(self.path))

    def do_POST(self):
        modes = self.server.modes
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/completions":
            modes.preemptions += modes.preempts and self.path.endswith("reset_running_requests=true")
            return self.reply()
        modes.bodies.append(body)
        modes.keys.add(self.headers["Authorization"])
        sequence = body["prompt"]
        if isinstance(sequence, str):
            sequence = list(map(token_of, sequence.split()))
        if modes.hangs_up:
            return None
        if (status := modes.status_for(body, sequence)) != 200:
            return self.send_error(status)
        if modes.nan_with in body:
            self.send_response(400)
            self.end_headers()
            return self.wfile.write(b'{"error": {"message": "Out of range float values are not JSON compliant"}}')
        with suppress(ConnectionError):
            self.reply()
            if modes.samples and not body.get("echo"):
                reply = modes.sampled(body)
                self.wfile.write((f"data: {reply}\n\n" if body["stream"] else reply).encode())
                return None
            for each in modes.events(body, sequence):
                self.wfile.write(f"data: {json.dumps(each)}\n\n".encode())
        return None


@contextmanager
def serving(tracer, **modes):
    """Serves a tracer with these modes, or a Server that the test will look at afterwards."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
    server.modes = tracer if isinstance(tracer, Server) else Server(tracer, **modes)
    server.request_queue_size = 128
    server.server_bind()
    server.server_activate()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()
