"""What a diagnosis with a tracer starts from: a suspect command, and the one that its settings move toward."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from harness.cases.reduce import Rounds
from harness.core.settings import TracerSettings
from harness.diagnose.case import Engines, Suspicion
from harness.diagnose.changes import changed, with_pool
from harness.diagnose.search.tracer_trials import TracerServer
from harness.diagnose.search.trials import NoEngine, Setup
from harness.engine.tracer_model import TracerEngine, tracer_engine
from harness.kinds.base import CannotMirror
from harness.tracer.model.oracle import tracer_of
from harness.util.errors import UsageError
from harness.util.files import parse_json, read_text


@dataclass(frozen=True)
class TracerCase(Suspicion):
    """Both commands name the real model. `known` are rounds that failed before."""

    seed: int = TracerSettings.seed
    layers: int = TracerSettings.layers
    known: Rounds = ()

    def engine(self, setup: Setup) -> TracerEngine:
        """The pool is set last, since a shorter context would shrink the tracer's window."""
        engine = tracer_engine(changed(self.blended(setup), setup.change), self.layers)
        return replace(engine, command=with_pool(engine.command, setup.pool))

    @contextmanager
    def start(self, engines: Engines, setup: Setup) -> Iterator[TracerServer]:
        try:
            engine = self.engine(setup)
        except CannotMirror as reason:
            raise NoEngine(f"no tracer mirrors this model: {reason}") from reason
        except UsageError as error:
            raise NoEngine(f"the model's config.json could not be read: {error}") from error
        engine.write_model()
        with engines.start(engine.command) as (endpoint, geometry):
            yield TracerServer(
                setup, endpoint, geometry, tracer_of(engine.spec), engine.limits(geometry), engine.effort
            )


def stored_rounds(bundle: Path) -> Rounds:
    """Those of the replay script that a cell's check has left, if it can be read."""
    with suppress(UsageError, ValueError, LookupError, TypeError):
        attempts = parse_json(read_text(bundle / "case.json"))["attempts"]
        return TypeAdapter(Rounds).validate_python(attempts[-1])
    return ()
