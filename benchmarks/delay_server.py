"""A completions server with fixed delays, which notes when it read each request and when it wrote each token.

Its events have the fields and sizes of vLLM's. `usage.prompt_tokens` carries a request's place in the notes, which
`GET /notes` hands over. HTTP is spoken by hand, so that a token costs the server less than it costs any client.
"""

import asyncio
import gc
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

MODEL = "Qwen/Qwen3-4B-Instruct-2507"
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\ntransfer-encoding: chunked\r\n\r\n"


def _chunk(data: bytes) -> bytes:
    return b"%x\r\ndata: %s\n\n\r\n" % (len(data) + len("data: \n\n"), data)


def _event(**fields: Any) -> bytes:
    head = {"id": "cmpl-8f3c1d5a9b7e4620", "object": "text_completion", "created": 1767582000, "model": MODEL}
    return _chunk(json.dumps(head | fields, separators=(",", ":")).encode())


def _token(finish: str | None = None, prompt_ids: list[int] | None = None) -> bytes:
    choice = {"index": 0, "text": " water", "logprobs": None, "finish_reason": finish, "stop_reason": None}
    return _event(choices=[choice | {"prompt_token_ids": prompt_ids, "token_ids": [3015]}])


FIRST = _token(prompt_ids=list(range(10_000, 10_512)))
MIDDLE = _token()
LAST = _token("length")


class _Connection(asyncio.Protocol):
    def __init__(self, notes: list[list[float]], first_s: float, gap_s: float) -> None:
        self.notes = notes
        self.first_s = first_s
        self.gap_s = gap_s
        self.loop = asyncio.get_running_loop()
        self.unread = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        now = time.perf_counter()
        self.unread += data
        head, whole, body = self.unread.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: *(\d+)", head)
        if not whole or (length and len(body) < int(length[1])):
            return
        self.unread = b""
        if head.startswith(b"POST /v1/completions "):
            self.times = [now]
            self.place = len(self.notes)
            self.tokens = json.loads(body)["max_tokens"]
            self.notes.append(self.times)
            self.due = self.loop.time() + self.first_s
            self.loop.call_at(self.due, self._write_token)
            self.transport.write(STREAM_HEAD)
        elif b" /notes " in head:
            self._reply(b"200 OK", json.dumps(self.notes).encode())
        else:
            self._reply(b"404 Not Found", b"")

    def _reply(self, status: bytes, body: bytes) -> None:
        self.transport.write(b"HTTP/1.1 %s\r\ncontent-length: %d\r\n\r\n%s" % (status, len(body), body))

    def _write_token(self) -> None:
        if self.transport.is_closing():
            return
        number = len(self.times)
        self.times.append(time.perf_counter())
        if number < self.tokens:
            self.transport.write(FIRST if number == 1 else MIDDLE)
            self.due += self.gap_s
            self.loop.call_at(self.due, self._write_token)
        else:
            self.transport.write(LAST)
            usage = {"prompt_tokens": self.place, "completion_tokens": number}
            self.transport.write(_event(choices=[], usage=usage) + _chunk(b"[DONE]") + b"0\r\n\r\n")


async def _serve(first_s: float, gap_s: float) -> None:
    notes: list[list[float]] = []
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: _Connection(notes, first_s, gap_s), "127.0.0.1", 0, backlog=2048)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # Ends with the process that started it.


@contextmanager
def delay_server(first_s: float, gap_s: float) -> Iterator[str]:
    """The URL of a server in a process of its own."""
    command = [sys.executable, "-I", str(Path(__file__)), str(first_s), str(gap_s)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        yield f"http://127.0.0.1:{int(process.stdout.readline())}"


if __name__ == "__main__":
    gc.disable()
    asyncio.run(_serve(*map(float, sys.argv[1:])))
