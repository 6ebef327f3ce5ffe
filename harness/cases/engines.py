"""Starts the engines on which a failure is tried again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.cases.case import on_each_server
from harness.cases.tracer_player import TracerPlayer
from harness.cases.trials import NoEngine
from harness.client.http import Endpoint
from harness.core.evidence import Geometry
from harness.core.serve_command import ServeCommand
from harness.engine import logs
from harness.engine.deployment import prefill_log, serve
from harness.engine.launchers import Launchers
from harness.engine.server import StartFailure, Timeouts
from harness.engine.tracer_model import TracerEngine
from harness.tracer.model.oracle import tracer_of


@dataclass
class Engines:
    """Starts one engine at a time. Each gets a new log in the `logs/` of the bundle's folder."""

    launchers: Launchers
    bundle: Path
    timeouts: Timeouts = field(default_factory=Timeouts)
    say: Callable[[str], None] = lambda _: None
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # Variables that no command may show.
    logs: list[Path] = field(default_factory=list)
    last_failure: str = ""

    def next_log(self) -> Path:
        number = len(self.logs) + 1
        while (log := self.bundle / "logs" / f"{number:03}.log").exists() or log in self.logs:
            number += 1
        self.logs.append(log)
        return log

    def last_cause(self) -> str:
        """Returns the error that the last engine's log ends with."""
        log = self.logs[-1]
        text = logs.read_log(prefill_log(log)) + logs.read_log(log)
        return logs.refusal(text) or logs.cause(text) or f"see {log}"

    @contextmanager
    def start(self, command: ServeCommand) -> Iterator[tuple[Endpoint, Geometry]]:
        log = self.next_log()
        self.last_failure = ""
        self.say(f"  starting an engine (logs/{log.name})")
        command = on_each_server(command, lambda each: replace(each, env=each.env | self.secrets))
        try:
            with serve(command, self.launchers, log, self.timeouts) as deployment:
                yield deployment.endpoint, deployment.geometry() or Geometry()
        except StartFailure as failure:
            self.last_failure = f"{failure}: {self.last_cause()}"
            raise NoEngine(self.last_failure) from failure

    @contextmanager
    def start_tracer(self, engine: TracerEngine, preempt: bool | None = None) -> Iterator[TracerPlayer]:
        engine.write_model()
        with self.start(engine.command) as (endpoint, geometry):
            yield TracerPlayer(endpoint, geometry, tracer_of(engine.spec), engine.limits(geometry, preempt))
