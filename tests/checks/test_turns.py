"""Which engines are started, and in what order they are timed. tests/sweep/test_sweep_engine.py has real ones."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from harness.checks import turns
from harness.checks.turns import Standby, Turns
from harness.core.cell import Cell
from harness.core.evidence import Evidence, TimedBatch, TimedRequest
from harness.core.settings import TimingSettings
from harness.engine.command import serve_command
from harness.engine.server import StartFailure


class Machine:
    """Its engines are named by their model. `+` starts one, and `-` stops it."""

    def __init__(self, folder):
        self.folder = folder
        self.events = []
        self.has_room = True
        self.broken = None
        self.failing = None
        self.standby = Standby(None, None)

    @contextmanager
    def serve(self, command, *_):
        if command.model == self.broken:
            raise StartFailure("it exited")
        self.events.append(f"+{command.model}")
        yield SimpleNamespace(endpoint=command.model, responsive=True)
        self.events.append(f"-{command.model}")

    async def take_turns(self, endpoints, settings, start):
        self.events.append("".join(endpoints))
        requests = [TimedRequest(1, 1, (), 1, 1, "died" if name == self.failing else None) for name in endpoints]
        return [[TimedBatch(1, 0, 1, (request,), start=start)] for request in requests]

    def time(self, name, starts=None, platform="cpu", args=(), **references):
        cell = Cell(name, platform, args=args)
        references = {key: replace(cell, model=model) for key, model in references.items()}
        timer = Turns(cell, references, TimingSettings(starts=starts), self.standby, self.folder, print, name == "B")
        with ExitStack() as stop:
            own = stop.enter_context(self.serve(serve_command(cell)))
            timer.begin(own)
            timer.keep(own, stop)
        return timer.finish(Evidence())

    @property
    def story(self):
        return " ".join(self.events)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    made = Machine(tmp_path)
    monkeypatch.setattr(turns, "serve", made.serve)
    monkeypatch.setattr(turns, "take_turns", made.take_turns)
    monkeypatch.setattr(turns, "host_has_room", lambda _, copies: made.has_room or not copies)
    return made


def test_the_baseline_stays_up_for_its_cells_and_a_twin_does_not(machine):
    machine.time("B")
    machine.time("C", baseline="B")
    evidence = machine.time("D", baseline="B", twin="T")
    machine.standby.stop_all()
    assert machine.story == "+B B +C CB -C +D +T DBT -T -D -B"
    assert [batch.reference for batch in evidence.reference_timings] == ["baseline", "twin"]


def test_each_further_start_has_a_baseline_of_its_own(machine):
    machine.time("C", 2, baseline="B")
    machine.time("D", 2, baseline="B")
    assert machine.story == "+C +B CB -C +C +B CB -C +D DB -D +D DB -D"


def test_many_starts_leave_only_a_few_idle_baselines(machine):
    evidence = machine.time("C", 14, baseline="B")
    assert len(evidence.reference_timings) == 14
    assert machine.events.count("+B") - machine.events.count("-B") == turns.KEPT_STARTS


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_without_room_starts_alternate_and_no_two_engines_are_up(machine, platform):
    machine.has_room = platform == "gpu"
    machine.time("B", platform=platform)
    evidence = machine.time("C", platform=platform, baseline="B")
    assert machine.story == "+B B -B +C C -C +B B -B +B B -B +C C -C"
    assert [batch.start for batch in evidence.timings + evidence.reference_timings] == [0, 1, 0, 1]
    assert not evidence.side_by_side


def test_engines_that_share_a_gpu_take_turns(machine):
    assert machine.time("C", platform="gpu", args=("--gpu_memory_utilization", "0.45"), baseline="B").side_by_side
    assert machine.story == "+C +B CB -B -C"


@pytest.mark.parametrize("flaw", ["broken", "failing"])
def test_a_reference_that_fails_is_left_out_and_is_no_failure_of_the_cell(machine, flaw):
    setattr(machine, flaw, "B")
    evidence = machine.time("C", 3, baseline="B")
    assert (len(evidence.timings), evidence.reference_timings, evidence.failures) == (1, (), [])
    assert not machine.standby.running


def test_a_cell_that_fails_is_not_started_again(machine):
    machine.failing = "C"
    assert machine.time("C", 3, baseline="B").failures == ["died"]
    assert machine.events.count("+C") == 1
