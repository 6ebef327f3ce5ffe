"""Passes bytes between a client and a local server, and times the completions among them."""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import pairwise
from typing import Self
from urllib.parse import urlsplit

from harness.core.evidence import TimedBatch, TimedRequest

TOKEN_EVENT = b'"choices":[{'


async def _pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, note: Callable[[bytes], None]) -> None:
    with closing(writer), suppress(ConnectionError):
        while data := await reader.read(2**16):
            note(data)
            writer.write(data)


class Relay:
    """`times` holds, for each completion, when its request passed and then when each event with a token did."""

    def __init__(self, server_url: str) -> None:
        self.server_port = urlsplit(server_url).port
        self.times: list[list[float]] = []

    async def __aenter__(self) -> Self:
        self.listener = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self.listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_: object) -> None:
        self.listener.close()

    async def _connect(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self.server_port)
        current: list[float] = []

        def request(data: bytes) -> None:
            nonlocal current
            if data.startswith(b"POST /v1/completions "):
                current = [time.perf_counter()]
                self.times.append(current)

        def reply(data: bytes) -> None:
            current.extend([time.perf_counter()] * data.count(TOKEN_EVENT))

        with suppress(asyncio.CancelledError):
            await asyncio.gather(_pipe(from_client, to_server, request), _pipe(from_server, to_client, reply))

    @property
    def events(self) -> int:
        return sum(len(times) - 1 for times in self.times)

    def batch(self, concurrency: int, output_tokens: int) -> TimedBatch:
        def timed(sent: float, *arrivals: float) -> TimedRequest:
            gaps_ms = tuple(1000 * (later - earlier) for earlier, later in pairwise(arrivals))
            return TimedRequest(1000 * (arrivals[0] - sent), 1000 * (arrivals[-1] - sent), gaps_ms, 0, output_tokens)

        window_s = max(times[-1] for times in self.times) - self.times[0][0]
        return TimedBatch(concurrency, 0, window_s, tuple(timed(*times) for times in self.times))
