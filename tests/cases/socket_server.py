"""Takes the place of `vllm` for a replay. It serves a scripted engine on the socket that its command line names.

It notes its command line and its socket's folder in $STARTED. With $BROKEN, a prompt from a prefill server is wrong.
"""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingUnixStreamServer

from harness.core.serve_command import ServeCommand
from tests.cases.scripted_engine import ScriptedEngine

_, _, model, *args = sys.argv
socket_path = Path(args[args.index("--uds") + 1])
handed_over = {"from": "prefill"}


def is_wrong(step):
    return bool(os.getenv("BROKEN")) and step.body.get("kv_transfer_params") == handed_over


engine = ScriptedEngine(ServeCommand(model, tuple(args)), is_wrong)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = json.dumps({"kv_transfer_params": handed_over if "kv_producer" in args else None})
        if body.get("stream"):
            reply = "".join(f"data: {json.dumps(each)}\n\n" for each in engine.complete(body, None))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(reply.encode())

    def log_message(self, *_):
        pass


with Path(os.environ["STARTED"]).open("a") as notes:
    mode = socket_path.parent.stat().st_mode & 0o777
    print(json.dumps({"args": args, "mode": mode, "port": os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"]}), file=notes)
ThreadingUnixStreamServer(str(socket_path), Handler).serve_forever()
