"""Builds an engine's environment, and keeps the launchers that start engines in it.

A launcher is a process in the engine's Python (harness.plugin.launcher) that starts `vllm serve` on request.
It has nothing to do with Hydra's launchers, which submit jobs to a cluster.
"""

import json
import os
import select
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Self

from harness.core.serve_command import ServeCommand
from harness.engine.build import PACKAGE
from harness.engine.interpreted import is_interpreted
from harness.engine.lines import LineWatch
from harness.plugin import settings
from harness.util.credentials import is_secret

HOUSE_ENV = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    # Workers and connectors talk to each other on loopback alone.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "600",  # Or on a busy machine a request may go into a connection just closed.
}
HOUSE_CPU_ENV = {
    "CUDA_VISIBLE_DEVICES": "-1",  # With a GPU in sight, or an empty list, vLLM's CPU runner calls Triton kernels.
    "UCX_TLS": "tcp,self",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # Or each start builds CUDA kernels in the background.
    # OpenMP's long default spin makes a step ten times slower once anything else wants a core.
    "GOMP_SPINCOUNT": "5000",
    # Keep freed activations in the process, or every step pays for their page faults again.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}
INTERPRETER_ENV = {settings.INTERPRET: "1", "CUDA_VISIBLE_DEVICES": ""}
# Our own imports set these while the first launcher is already importing vLLM. They do not call for another one.
SET_BY_IMPORTS = ("KMP_DUPLICATE_LIB_OK", "HF_XET_HIGH_PERFORMANCE")
# The secrets with which an engine fetches a model. It inherits no others unless the user names them.
HUB_VARIABLES = ("HF_", "HUGGING_FACE_", "MODELSCOPE_", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
NAMED_SECRETS = "KVHARNESS_ENGINE_SECRETS"  # Lists further variables that an engine needs, with commas.
STORAGE_VARIABLES = {"s3://": "AWS_", "gs://": "GOOGLE_", "az://": "AZURE_"}
ENTRY_POINTS = """\
[vllm.platform_plugins]
kvharness = harness.plugin.entry:platform
[vllm.general_plugins]
kvharness = harness.plugin.entry:general
"""


def house_env(command: ServeCommand) -> dict[str, str]:
    """Returns the variables that the harness sets on every server of the command's platform."""
    if command.env.get(settings.PLATFORM) != "cpu":
        return dict(HOUSE_ENV)
    return HOUSE_ENV | HOUSE_CPU_ENV | (INTERPRETER_ENV if is_interpreted(command) else {})


def inherited_env(model: str = "") -> dict[str, str]:
    """Returns the user's variables without secrets and without ours: a fault left in a shell would go unmarked."""
    needed: tuple[str, ...] = HUB_VARIABLES
    for scheme, prefix in STORAGE_VARIABLES.items():
        if model.startswith(scheme):
            needed += (prefix,)
    named = os.getenv(NAMED_SECRETS, "").replace(",", " ").split()
    env = {}
    for name, value in os.environ.items():
        if name.startswith("KVHARNESS_") or name == "VLLM_API_KEY":
            continue
        if name in named or name.upper().startswith(needed) or not is_secret(name, value):
            env[name] = value
    return env


class Launcher:
    def __init__(self, python: str, env: dict[str, str], preload: bool, log: Path) -> None:
        self.log = log
        self.used = False
        self.servers: set[int] = set()  # They end with the launcher.
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [python, "-P", "-m", "harness.plugin.launcher", *(["--preload"] if preload else [])],
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                text=True,
                start_new_session=True,
            )

    def _send(self, **request: object) -> None:
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self.process.stdin, flush=True)

    def start(self, args: list[str], env: dict[str, str], log: Path, timeout_s: float | None = None) -> int | None:
        """Returns the server's process id, which is also its group, or None if the launcher has died or hangs."""
        self.used = True
        self._send(args=args, env=env, log=str(log.absolute()))
        replies = self.process.stdout
        if replies and select.select([replies], [], [], timeout_s)[0] and (reply := replies.readline()):
            log.touch()
            self.servers.add(int(reply))
            return int(reply)
        self.process.kill()
        with log.open("ab") as output:
            output.write(self.log.read_bytes())
        return None

    def forget(self, pid: int) -> None:
        self.servers.discard(pid)
        self._send(stopped=pid)

    def close(self) -> None:
        try:
            self.process.communicate(timeout=5 if self.used else 0)
        except (subprocess.TimeoutExpired, BrokenPipeError):
            self.process.kill()
            self.process.wait()


class Launchers:
    """Keeps the launchers of the environments used last. On a CPU they hold vLLM's imports for the next server."""

    KEPT = 2

    def __init__(self, fork: bool = True) -> None:
        self.fork = fork
        self.running: dict[str, Launcher] = {}

    def __enter__(self) -> Self:
        self.scratch = tempfile.TemporaryDirectory(prefix="kvharness-")
        self.lines = LineWatch(Path(self.scratch.name, "lines"))
        # A minimal installation of the plugin, for engines that live in another Python.
        self.plugin_path = Path(self.scratch.name, "plugin")
        info = self.plugin_path / "kvharness-0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: kvharness\nVersion: 0\n")
        (info / "entry_points.txt").write_text(ENTRY_POINTS)
        (self.plugin_path / "harness").symlink_to(PACKAGE)
        return self

    def __exit__(self, *_: object) -> None:
        for launcher in self.running.values():
            launcher.close()
        self.scratch.cleanup()

    def environment(self, command: ServeCommand) -> dict[str, str]:
        env = inherited_env(command.model) | house_env(command) | command.env
        env.setdefault("VLLM_RPC_BASE_PATH", self.scratch.name)  # vLLM leaves its sockets behind.
        folders = [str(self.plugin_path), command.env.get("PYTHONPATH"), os.getenv("PYTHONPATH")]
        # vLLM's JIT builds look for tools such as ninja beside their Python.
        tools = [str(Path(command.python or sys.executable).parent), env.get("PATH")]
        return env | {
            "PYTHONPATH": os.pathsep.join(filter(None, folders)),
            "PATH": os.pathsep.join(filter(None, tools)),
        }

    def launcher_for(self, command: ServeCommand) -> tuple[Launcher, dict[str, str]]:
        """Returns a launcher, and the variables that it is to set on the server itself."""
        env = self.environment(command)
        preload = self.fork and env.get(settings.PLATFORM) == "cpu"
        server_env = {name: env.pop(name) for name in settings.LATE_BOUND if name in env}
        deciding_env = {name: value for name, value in env.items() if name in command.env or name not in SET_BY_IMPORTS}
        key = json.dumps([command.python, deciding_env], sort_keys=True)
        launcher = self.running.pop(key, None)
        if launcher is None or launcher.process.poll() is not None:
            idle = [other for other in self.running if not self.running[other].servers]
            if len(idle) >= self.KEPT:
                self.running.pop(idle[0]).close()
            log = Path(self.scratch.name, f"launcher-{hash(key)}.log")
            launcher = Launcher(command.python or sys.executable, env, preload, log)
        self.running[key] = launcher
        return launcher, server_env | self.lines.server_env()
