"""Starts one vLLM server on a private socket, and stops it with its whole process tree."""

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

from harness.client.http import UNIX, Client, Endpoint
from harness.core.serve_command import ServeCommand
from harness.engine.devices import VISIBLE, visible_gpus
from harness.engine.launchers import Launchers
from harness.engine.logs import read_log
from harness.plugin.settings import PROBE, SIDE_CHANNEL_PORT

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
    role: str  # `server` if it works alone, or else `prefill` or `decode`.
    endpoint: Endpoint
    process: psutil.Process
    log: Path

    @property
    def title(self) -> str:
        return "the server" if self.role == "server" else f"the {self.role} server"

    @property
    def alive(self) -> bool:
        return _running(self.process)

    @property
    def responsive(self) -> bool:
        """Says whether its engine still answers at all, after a request has failed."""
        hurried = replace(self.endpoint, timeout_s=min(self.endpoint.timeout_s, LAST_CALL_S))
        return self.alive and bool(replace(self, endpoint=hurried).call_workers("kvharness_geometry"))

    def call_workers(self, method: str, *args: str) -> list[Any]:
        """Returns each worker's answer, by rank. The list is empty if the call failed."""

        async def call() -> list[Any]:
            async with Client(self.endpoint) as client:
                return await client.call_workers(method, *args)

        return asyncio.run(call())

    async def await_completion(self, start_s: float) -> None:
        """Waits until the server has completed a prompt, since a dead engine can still answer 200."""
        deadline = time.monotonic() + start_s
        async with Client(replace(self.endpoint, timeout_s=5)) as client:
            while await client.fetch("/v1/models") is None:
                if not self.alive:
                    raise StartFailure(f"{self.title} exited while starting")
                if time.monotonic() > deadline:
                    raise StartFailure(f"{self.title} did not start within {start_s:g} s")
                await asyncio.sleep(0.1)
        async with Client(self.endpoint) as client:
            completion = await client.complete("Hello", 1)
        if completion.error:
            raise StartFailure(f"{self.title} cannot complete a prompt: {completion.error}")


def _running(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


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
def launch(
    role: str, name: str, command: ServeCommand, launchers: Launchers, log: Path, timeouts: Timeouts
) -> Iterator[Server]:
    """Launches a server without waiting for it. Only this user can open the folder of its socket."""
    socket_path = Path(launchers.scratch.name, f"{uuid.uuid4().hex[:12]}.sock")
    args = ["serve", command.model, "--worker-extension-cls", PROBE, *command.args]
    args += ["--uds", str(socket_path), "--served-model-name", name]
    env = {key: value.replace("{server}", name) for key, value in command.env.items()}
    env[SIDE_CHANNEL_PORT] = str(free_port())
    launcher, server_env = launchers.launcher_for(replace(command, env=env))
    log.parent.mkdir(parents=True, exist_ok=True)
    pid = launcher.start(args, server_env, log, timeouts.start_s)
    if pid is None:
        raise StartFailure("the engine's Python could not run the engine launcher")
    try:
        process = psutil.Process(pid)
    except psutil.NoSuchProcess as error:
        raise StartFailure("the server exited while starting") from error
    try:
        gpu_uuids = tuple(gpu.uuid for gpu in visible_gpus(env.get(VISIBLE)))
        endpoint = Endpoint(f"{UNIX}{socket_path}", name, timeout_s=timeouts.request_s, pid=pid, gpu_uuids=gpu_uuids)
        yield Server(role, endpoint, process, log)
    finally:
        _stop(process)
        launcher.forget(pid)
        read_log(log)  # This blanks its secrets, after an interrupt too.
