"""A small completions server, for behaviour that a real one will not show on demand."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def event(text="", finish=None, top=None, **extra):
    logprobs = top and {"tokens": [text], "top_logprobs": [top]}
    return {"choices": [{"text": text, "finish_reason": finish, "logprobs": logprobs}], **extra}


@contextmanager
def mock_server(respond, routes=("/v1/completions",), other_routes=None, **card):
    """`respond(body, headers)` answers `routes` with the events of a stream, or an HTTP status and its text.

    `other_routes` maps further paths to a function of the body that gives the latter. `card` is the model's.
    """
    models = json.dumps({"data": [{"id": "mock", **card}]})

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.reply(*((200, models) if self.path == "/v1/models" else (404, "")))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            answer = respond(body, self.headers) if self.path in routes else (404, "")
            if self.path in (other_routes or {}):
                answer = other_routes[self.path](body)
            if isinstance(answer, list):
                answer = 200, "".join(f"data: {json.dumps(each)}\n\n" for each in answer)
            self.reply(*answer)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, *_):  # A client that stops early hangs up on its requests.
            pass

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
