"""Provokes a failure with a command's tracer, and starts the engines for its search."""

import asyncio
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

from harness.cases.case import Case
from harness.cases.failure import Failure, Rounds, Symptom
from harness.cases.tracer_player import TracerPlayer
from harness.cases.trials import NoEngine, plays_of
from harness.cases.verification import Check, Engines, check_server
from harness.client.http import Client
from harness.core.serve_command import ServeCommand
from harness.core.settings import TracerSettings
from harness.core.trace import Trace
from harness.diagnose.search.experiments import OF_A_DEPLOYMENT, Setup
from harness.diagnose.search.investigate import Provoked
from harness.diagnose.settings import Commands, changed, with_pool
from harness.engine.tracer_model import TracerEngine, tracer_engine
from harness.kinds.base import CannotMirror
from harness.tracer.sending import Sender
from harness.tracer.session import Session
from harness.util.errors import UsageError


@dataclass(frozen=True)
class TracerSubject:
    """Holds commands that name the real model. `stored` are the attempts of the replay that a check has left."""

    commands: Commands
    settings: TracerSettings = field(default_factory=TracerSettings)
    stored: tuple[Rounds, ...] = ()

    def engine(self, setup: Setup) -> TracerEngine:
        """Builds the tracer first where a change must not reshape it: fewer workers, or a shorter context."""
        before = setup.change
        after = None
        if before and before.without in OF_A_DEPLOYMENT:
            before, after = None, before
        try:
            engine = tracer_engine(changed(self.commands.blended(setup), before), self.settings.layers)
        except CannotMirror as reason:
            raise NoEngine(f"no tracer mirrors this model: {reason}") from reason
        except UsageError as error:
            raise NoEngine(f"the model's config.json could not be read: {error}") from error
        return replace(engine, command=with_pool(changed(engine.command, after), setup.pool))

    def command(self, setup: Setup) -> ServeCommand:
        return self.engine(setup).command

    def start(self, engines: Engines, setup: Setup, rounds: Rounds = ()) -> AbstractContextManager[TracerPlayer]:
        return engines.start_tracer(self.engine(setup), self.settings.preempt)

    def case(self, setup: Setup, failure: Failure) -> Case:
        engine = self.engine(setup)
        attempts = (failure.rounds,) * plays_of(failure.rounds)
        return Case(engine.command, attempts, engine.spec, failure.symptom, engine.limits(failure.geometry))

    def provoke(self, engines: Engines, reduce_s: float) -> Provoked | Trace:
        """Starts from the stored case. The whole check runs as well, since it shows where a fault lies.

        Returns that check's trace if nothing goes wrong.
        """
        stored = self._play_stored(engines)
        if stored and stored.first.symptom is Symptom.CRASH:
            return stored
        engines.say("Checking the tracer on a fresh engine")
        check = self._check(engines, 0 if stored else reduce_s)
        if check.first is None:
            return stored or check.trace
        if stored is None:
            return Provoked(check.first, check.guess, check.trace, check.wrong_widths)
        return replace(stored, trace=check.trace, wrong_widths=check.wrong_widths)

    def _play_stored(self, engines: Engines) -> Provoked | None:
        for rounds in self.stored:
            engines.say("Playing the stored case on a fresh engine")
            with self.start(engines, self.commands.whole_setup) as player:
                failure = player.play(rounds, None, used=False).first_failure
            if failure and player.last_session:
                is_reduced = len(self.stored) > 1 and rounds == self.stored[0]
                return Provoked(failure, failure if is_reduced else None, player.last_session.trace())
        return None

    def _check(self, engines: Engines, reduce_s: float) -> Check:
        setup = self.commands.whole_setup
        effort = self.engine(setup).effort.scaled(self.settings.effort)

        async def check(player: TracerPlayer) -> Check:
            async with Client(player.endpoint) as client:
                sender = Sender(client, player.tracer, player.limits)
                session = Session(sender, player.geometry, self.settings.seed, effort)
                return await check_server(session, reduce_s=reduce_s, full_map=True)

        with self.start(engines, setup) as player:
            return asyncio.run(check(player))
