"""A plain completions server for a tracer, with the limits and the mistakes that a real one will not show on demand."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from harness.kinds.tokens import BANK_SIZE
from harness.tracer.model.checkpoint import token_name
from harness.tracer.model.oracle import Tracer


def with_mistake(spec, layer, change):
    """`change(scores, positions, age)` edits that layer's scores in place: [query head, step, token]."""
    tracer = Tracer(spec)
    mixer = tracer.mixers[layer]
    softmax = mixer._softmax

    def mistaken(scores, age):
        change(scores, age[:, :1] - age, age)
        return softmax(scores, age)

    mixer._softmax = mistaken
    return tracer


@contextmanager
def serving(tracer, top_logprobs=20, max_tokens=10**6, token_ids=True, echo=True, fails_from=10**6):
    def name(token):
        return token_name(tracer.spec.tag, int(token))

    def tops(sequence, positions, count):
        exact = tracer.exact(np.array(sequence), np.array(positions))
        for bank, logits in zip(exact.banks, exact.logits, strict=True):
            yield {name(bank * BANK_SIZE + slot): logits[slot] - 20 for slot in np.argsort(-logits)[:count]}

    def token_of(word):
        return int(word.rpartition("_")[2]) if "_" in word else 0

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            self.send_error(404)

        def event(self, tokens, top, finish_reason=None):
            logprobs = {"tokens": tokens, "top_logprobs": top}
            choice = {"text": " ".join(tokens), "logprobs": logprobs, "finish_reason": finish_reason}
            self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            is_text = isinstance(body["prompt"], str)
            sequence = list(map(token_of, body["prompt"].split())) if is_text else body["prompt"]
            count = body.get("logprobs", 1)
            too_long = len(sequence) + body["max_tokens"] > max_tokens
            if too_long or count > top_logprobs or not (is_text or token_ids) or (body.get("echo") and not echo):
                return self.send_error(400)
            if len(sequence) >= fails_from:
                return self.send_error(500)
            self.send_response(200)
            self.end_headers()
            with suppress(ConnectionError):
                if body.get("echo"):
                    self.event(list(map(name, sequence)), [None, *tops(sequence, range(len(sequence) - 1), count)])
                for step in range(body["max_tokens"]):
                    (top,) = tops(sequence, [len(sequence) - 1], count)
                    sequence.append(token_of(next(iter(top))))
                    self.event([name(sequence[-1])], [top], "length" if step == body["max_tokens"] - 1 else None)
            return None

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
    server.request_queue_size = 128
    server.server_bind()
    server.server_activate()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()
