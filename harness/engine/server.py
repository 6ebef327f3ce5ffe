"""One vLLM server: started, shown to complete a prompt, and stopped with its whole process tree."""

import asyncio
import os
import signal
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
from pydantic import TypeAdapter

from harness.client.http import Client, Endpoint
from harness.core.evidence import Geometry
from harness.core.serve_command import ServeCommand
from harness.engine.devices import VISIBLE, visible_gpus
from harness.engine.download import fetch_weights
from harness.engine.launchers import Launchers
from harness.engine.logs import read_log
from harness.plugin.settings import PROBE

GRACE_S = 10
LAST_CALL_S = 30


class StartFailure(Exception):
    """The server never completed a prompt."""


@dataclass(frozen=True)
class Timeouts:
    start_s: float = 1800.0
    request_s: float = 600.0


@dataclass(frozen=True)
class Server:
    endpoint: Endpoint
    process: psutil.Process

    @property
    def alive(self) -> bool:
        return _running(self.process)

    def call_worker(self, method: str, *args: str) -> Any:
        async def call() -> Any:
            async with Client(self.endpoint) as client:
                return await client.call_worker(method, *args)

        return asyncio.run(call())

    @property
    def responsive(self) -> bool:
        """Whether its engine still answers at all, after a request has failed."""
        hurried = replace(self.endpoint, timeout_s=min(self.endpoint.timeout_s, LAST_CALL_S))
        return self.alive and replace(self, endpoint=hurried).geometry() is not None

    def geometry(self) -> Geometry | None:
        facts = self.call_worker("kvharness_geometry")
        return TypeAdapter(Geometry).validate_python(facts) if facts else None


def _running(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


async def _await_completion(server: Server, start_s: float) -> None:
    """A dead engine can still answer 200, so only a completion under our own served name counts."""
    deadline = time.monotonic() + start_s
    async with Client(replace(server.endpoint, timeout_s=5)) as client:
        while server.endpoint.model not in (await client.fetch("/v1/models") or ""):
            if not server.alive:
                raise StartFailure("the server exited while starting")
            if time.monotonic() > deadline:
                raise StartFailure(f"the server did not start within {start_s:g} s")
            await asyncio.sleep(0.1)
    async with Client(server.endpoint) as client:
        if error := (await client.complete("Hello", 1)).error:
            raise StartFailure(f"the server cannot complete a prompt: {error}")


def _stop(process: psutil.Process) -> None:
    tree = [process]
    with suppress(psutil.NoSuchProcess):
        tree += process.children(recursive=True)
        process.terminate()  # vLLM then stops its workers in order.
    _await_exit([process])
    # The group reaches workers that outlived their parent, the tree those that left the group.
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for member in tree:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    _await_exit(tree)


def _await_exit(tree: list[psutil.Process]) -> None:
    deadline = time.monotonic() + GRACE_S
    while any(map(_running, tree)) and time.monotonic() < deadline:
        time.sleep(0.05)


@contextmanager
def serve(command: ServeCommand, launchers: Launchers, log: Path, timeouts: Timeouts) -> Iterator[Server]:
    fetch_weights(command, launchers.environment(command))
    port = free_port()
    name = f"kvharness-{uuid.uuid4().hex[:12]}"
    args = ["serve", command.model, "--worker-extension-cls", PROBE, *command.args]
    args += ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", name]
    command = replace(command, env={key: value.replace("{server}", name) for key, value in command.env.items()})
    launcher, server_env = launchers.launcher_for(command)
    log.parent.mkdir(parents=True, exist_ok=True)
    pid = launcher.start(args, server_env, log, timeouts.start_s)
    if pid is None:
        raise StartFailure("the engine's Python could not run the engine launcher")
    try:
        process = psutil.Process(pid)
    except psutil.NoSuchProcess as error:
        raise StartFailure("the server exited while starting") from error
    try:
        url = f"http://127.0.0.1:{port}"
        gpu_uuids = tuple(gpu.uuid for gpu in visible_gpus(launchers.environment(command).get(VISIBLE)))
        server = Server(Endpoint(url, name, timeout_s=timeouts.request_s, pid=pid, gpu_uuids=gpu_uuids), process)
        asyncio.run(_await_completion(server, timeouts.start_s))
        yield server
    finally:
        _stop(process)
        launcher.forget(pid)
        read_log(log)  # Blanks its secrets, after an interrupt too.
