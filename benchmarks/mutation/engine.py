"""Runs the tracer's workload on one cell with some mutants on. The session never learns of them."""

import asyncio
import json
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from benchmarks.edits.edit import installed_vllm
from benchmarks.mutation import switch
from benchmarks.mutation.mutants import Mutant, mutated
from harness.cases.case import on_each_server
from harness.client.http import Client
from harness.config.grid import expand
from harness.config.known_failures import BUILTIN, read_known_failures
from harness.core.cell import Result
from harness.core.evidence import Geometry
from harness.core.trace import Trace
from harness.engine import logs
from harness.engine.command import serve_command
from harness.engine.deployment import Deployment, serve
from harness.engine.launchers import Launchers
from harness.engine.server import StartFailure, Timeouts
from harness.engine.tracer_model import tracer_engine
from harness.plugin.lines import CHECKED
from harness.tracer.model.oracle import tracer_of
from harness.tracer.sending import Sender
from harness.tracer.session import Session
from harness.verdict.tracer import judge_trace

WRONG = "wrong"
CRASH = "crash"
HANG = "hang"
LEAK = "leak"
KILLS = (WRONG, CRASH, HANG, LEAK)
INCONCLUSIVE = "inconclusive"
PASS = "pass"

START_S = 90
POLL_S = 0.1
TOKEN_COUNTS = re.compile(r"^vllm:(?:generation|prompt)_tokens_total.*", re.MULTILINE)


@dataclass(frozen=True)
class Outcome:
    status: str
    reason: str = ""
    round_seconds: Sequence[float] = ()  # Of each round that ended.


@dataclass(frozen=True)
class Healthy:
    """Holds a cell's run without mutants, and the lines that ran before and in its check, by file."""

    outcome: Outcome
    before: dict[str, list[int]]
    checked: dict[str, list[int]]


def install_switch(folder: Path) -> None:
    """Makes a folder from which vLLM loads the switch, when it is on PYTHONPATH."""
    info = folder / "mutation-0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mutation\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\nmutation = mutation_switch:install\n")
    (folder / "mutation_switch.py").symlink_to(switch.__file__)


def _has_ended(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


class Engine(ExitStack):
    """Keeps one healthy server of a cell, whose core is forked for each trial."""

    def __init__(self, overrides: Sequence[str], launchers: Launchers, log: Path) -> None:
        super().__init__()
        grid = expand(["platform=cpu", *overrides], verify=True)
        (entry,) = grid.entries
        self.settings = grid.config.tracer
        self.model = tracer_engine(serve_command(entry.cell), self.settings.layers)
        self.model.write_model()
        self.known = [known.failure for known in read_known_failures(BUILTIN) if known.matches(entry.cell)]
        self.launchers = launchers
        self.log = log
        folder = Path(launchers.scratch.name, "mutation")
        if not folder.exists():
            install_switch(folder)
        self.sources = folder / "sources.json"
        env = {"PYTHONPATH": str(folder), switch.SOURCES: str(self.sources)}
        self.command = on_each_server(self.model.command, lambda each: replace(each, env=each.env | env))
        # A fork would lose a transfer's threads, and would share other workers.
        self.forks = not self.command.prefill and entry.cell.workers == 1
        self.running: Deployment | None = None
        self.stall_s = 120.0  # So long without a token is a hang.

    def _choose(self, mutants: Sequence[Mutant]) -> None:
        by_file = defaultdict(list)
        for mutant in mutants:
            by_file[mutant.file].append(mutant)
        sources = {}
        for file, own in by_file.items():
            module = "vllm." + file.removesuffix(".py").replace("/", ".")
            sources[module] = mutated((installed_vllm() / file).read_text(), own)
        self.sources.write_text(json.dumps(sources))
        self.log.write_text("")

    @contextmanager
    def _new_server(self, mutants: Sequence[Mutant]) -> Iterator[Deployment]:
        self._choose(mutants)
        with serve(self.command, self.launchers, self.log, Timeouts(START_S, 2 * self.stall_s)) as deployment:
            servers = []
            for server in deployment.servers:  # From now on a request may wait for others, as in `verify`.
                servers.append(replace(server, endpoint=replace(server.endpoint, timeout_s=Timeouts.request_s)))
            try:
                yield Deployment(tuple(servers))
            finally:  # An orderly stop takes seconds.
                for server in deployment.servers:
                    with suppress(psutil.NoSuchProcess):
                        server.process.kill()

    def _fork(self, mutants: Sequence[Mutant]) -> tuple[Deployment, int]:
        """Returns a server with a new core, and that core's process id."""
        if self.running and not asyncio.run(_is_sound(self.running)):
            self.close()
            self.running = None
        if not self.running:
            self.running = self.enter_context(self._new_server(()))
        self._choose(mutants)
        (pid,) = self.running.call_workers(switch.FORK)
        return self.running, int(pid)

    def trial(self, mutants: Sequence[Mutant], from_start: bool = False, rounds: int | None = None) -> Outcome:
        """Runs the workload up to its first alarm, or for so many `rounds`. `from_start` takes a new server."""
        if self.forks and not from_start:
            deployment, pid = self._fork(mutants)
            return asyncio.run(self._watch(deployment, [pid], rounds))
        try:
            with self._new_server(mutants) as deployment:
                return asyncio.run(self._watch(deployment, deployment.endpoint.pids, rounds))
        except StartFailure as failure:
            return self._crash(str(failure))

    def healthy(self, files: Sequence[str]) -> Healthy:
        """Runs the workload without mutants on a new server, and measures the lines of `files`."""
        watch = self.launchers.lines
        paths = {file: (installed_vllm() / file).resolve() for file in files}
        watch.paths = list(paths.values())
        with self._new_server(()) as deployment, watch.checked_steps():
            outcome = asyncio.run(self._watch(deployment, deployment.endpoint.pids, None))
        watch.paths = ()

        before: dict[str, list[int]] = {file: [] for file in files}
        checked: dict[str, list[int]] = {file: [] for file in files}
        for phase, by_path in watch.ran.items():
            lines = checked if phase == CHECKED else before
            for file, path in paths.items():
                lines[file] += by_path.get(path, ())
        return Healthy(outcome, before, checked)

    def _crash(self, reason: str, round_seconds: Sequence[float] = ()) -> Outcome:
        return Outcome(CRASH, logs.cause(logs.read_log(self.log)) or reason, round_seconds)

    async def _watch(self, deployment: Deployment, pids: Sequence[int], rounds: int | None) -> Outcome:
        """Runs the check until it ends, its engine dies, or no token has come for too long."""
        round_seconds: list[float] = []
        checking = asyncio.create_task(self._check(deployment, rounds, round_seconds))
        progress = None
        progressed = polled = time.monotonic()
        async with Client(deployment.endpoint) as client:
            while not checking.done():
                await asyncio.wait([checking], timeout=POLL_S)
                if any(map(_has_ended, pids)):
                    checking.cancel()
                    return self._crash("the engine died", round_seconds)
                if time.monotonic() < polled + 1:
                    continue
                polled = time.monotonic()
                seen = (len(round_seconds), TOKEN_COUNTS.findall(await client.fetch("/metrics") or ""))
                if seen != progress:
                    progress = seen
                    progressed = polled
                elif polled > progressed + self.stall_s and checking.cancel():
                    return Outcome(HANG, f"no token for {self.stall_s:.0f} s", round_seconds)
        if error := checking.exception():  # `verify` would end with this error too.
            return self._crash(f"the check raised {error!r}", round_seconds)
        return checking.result()

    async def _check(self, deployment: Deployment, rounds: int | None, round_seconds: list[float]) -> Outcome:
        geometry = await asyncio.to_thread(deployment.geometry) or Geometry()
        async with Client(deployment.endpoint) as client:
            sender = Sender(client, tracer_of(self.model.spec), self.model.limits(geometry, self.settings.preempt))
            session = Session(sender, geometry, self.settings.seed, self.model.effort.scaled(self.settings.effort))

            def note_round(*_: object) -> None:
                round_seconds.append(time.monotonic() - session.started - sum(round_seconds))
                if len(round_seconds) == rounds:
                    session.max_requests = 0

            session.on_round = note_round
            if self.known:
                session.is_excused = self._is_known
            trace = await session.run()
        verdict = judge_trace(trace)
        if verdict.status == "regression" and not self._is_known(trace):
            return Outcome(LEAK if trace.leaks_blocks else WRONG, verdict.reason, round_seconds)
        if trace.failures:
            return self._crash(trace.failures[0], round_seconds)
        if verdict.status == INCONCLUSIVE and session.max_requests:
            return Outcome(INCONCLUSIVE, verdict.reason, round_seconds)
        return Outcome(PASS, "", round_seconds)

    def _is_known(self, trace: Trace) -> bool:
        """Says whether the wrong steps are those of a bug that the installed vLLM has by itself."""
        return any(failure.explains(Result("measured", trace=trace)) for failure in self.known)


async def _is_sound(deployment: Deployment) -> bool:
    """Says whether the API server has survived what a mutant sent it."""
    async with Client(deployment.endpoint) as client:
        return await client.fetch("/health") is not None
