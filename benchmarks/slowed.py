"""Slows a server by a known share. vLLM loads it with `--middleware`."""

import asyncio
import time
from typing import Any

SLOWDOWN = 1.15


class Slowed:
    """Holds each piece of an answer back until it has taken SLOWDOWN times as long as it did."""

    def __init__(self, app: Any) -> None:
        self.app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope.get("path") != "/v1/completions":
            await self.app(scope, receive, send)
            return
        began = time.perf_counter()
        pieces: asyncio.Queue[tuple[float, Any]] = asyncio.Queue()

        async def hold(message: Any) -> None:
            pieces.put_nowait((began + SLOWDOWN * (time.perf_counter() - began), message))

        answering = asyncio.create_task(self.app(scope, receive, hold))
        while True:
            due, message = await pieces.get()
            await asyncio.sleep(due - time.perf_counter())
            await send(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                break
        await answering
