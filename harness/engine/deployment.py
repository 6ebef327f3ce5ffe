"""Starts the servers of one cell, and gives the checks one endpoint and every worker's geometry."""

import asyncio
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from harness.client.http import Client, Endpoint
from harness.core.evidence import Geometry
from harness.core.serve_command import ServeCommand, parallel_sizes
from harness.engine.devices import VISIBLE, visible_gpus
from harness.engine.launchers import Launchers
from harness.engine.server import Server, StartFailure, Timeouts, launch
from harness.plugin import settings

GEOMETRY = TypeAdapter(Geometry)
HANDSHAKE_ATTEMPTS = 3  # NIXL gives each only five seconds.


@dataclass(frozen=True)
class Deployment:
    """Holds one server, or a decode server and then its prefill server."""

    servers: tuple[Server, ...]

    @property
    def endpoint(self) -> Endpoint:
        """Returns the endpoint through which a client reaches all servers."""
        answering, *others = self.servers
        if not others:
            return answering.endpoint
        prefill = others[0].endpoint
        return replace(answering.endpoint, prefill=prefill, gpu_uuids=answering.endpoint.gpu_uuids + prefill.gpu_uuids)

    @property
    def responsive(self) -> bool:
        return all(server.responsive for server in self.servers)

    def call_workers(self, method: str, *args: str) -> list[Any]:
        """Returns the answers of all servers' workers."""
        answers = []
        for server in self.servers:
            answers += server.call_workers(method, *args)
        return answers

    def geometry(self) -> Geometry | None:
        """Returns the first worker's geometry, with the others' as its peers, or None if a server does not answer."""
        workers = []
        for server in self.servers:
            answers = server.call_workers("kvharness_geometry")
            if not answers or not all(answers):
                return None
            for rank, facts in enumerate(answers):
                workers.append(GEOMETRY.validate_python(facts | {"role": server.role, "rank": rank}))
        return replace(workers[0], peers=tuple(workers[1:]))


def prefill_log(log: Path) -> Path:
    return log.with_stem(f"{log.stem}-prefill")


def _workers(command: ServeCommand) -> int:
    tp, pp, _ = parallel_sizes(command)
    return tp * pp


def on_own_gpus(command: ServeCommand) -> ServeCommand:
    """Divides the visible GPUs between a decode and a prefill server, unless each already names its own."""
    prefill = command.prefill
    if prefill is None or command.env.get(settings.PLATFORM) == "cpu":
        return command
    if prefill.env.get(VISIBLE) != command.env.get(VISIBLE):
        return command
    gpus = [gpu.token for gpu in visible_gpus(command.env.get(VISIBLE))]
    split = _workers(command)
    prefill = replace(prefill, env=prefill.env | {VISIBLE: ",".join(gpus[split : split + _workers(prefill)])})
    return replace(command, env=command.env | {VISIBLE: ",".join(gpus[:split])}, prefill=prefill)


async def _await_all(servers: list[Server], start_s: float) -> None:
    await asyncio.gather(*(server.await_completion(start_s) for server in servers))


async def _connect(endpoint: Endpoint) -> None:
    """Sends a prompt through the pair. A failed load is recomputed, which would hide that no transfer can work."""
    async with Client(endpoint) as client:
        for attempt in range(HANDSHAKE_ATTEMPTS):
            completion = await client.complete("Hello Hello Hello", 2, cache_salt=f"handshake-{attempt}")
            if completion.error:
                raise StartFailure(f"the two servers cannot complete a prompt together: {completion.error}")
            metrics = await client.metrics()
            if metrics.get("transferred_bytes") or not metrics.get("failed_transfers"):
                return
    raise StartFailure("the decode server cannot load a cache from the prefill server")


@contextmanager
def serve(command: ServeCommand, launchers: Launchers, log: Path, timeouts: Timeouts) -> Iterator[Deployment]:
    """Starts the command's servers side by side. Raises StartFailure unless each completes a prompt."""
    command = on_own_gpus(command)
    wanted = [("server", command, log)]
    if command.prefill:
        wanted = [("decode", command, log), ("prefill", command.prefill, prefill_log(log))]
    name = f"kvharness-{uuid.uuid4().hex[:12]}"
    with ExitStack() as running:
        servers = []
        for role, own_command, own_log in wanted:
            servers.append(running.enter_context(launch(role, name, own_command, launchers, own_log, timeouts)))
        asyncio.run(_await_all(servers, timeouts.start_s))
        deployment = Deployment(tuple(servers))
        if command.prefill:
            asyncio.run(_connect(deployment.endpoint))
        yield deployment
