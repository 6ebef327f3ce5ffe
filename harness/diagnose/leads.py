"""How a cell or a command is to be diagnosed: with its tracer, with probes, or with one after the other."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from harness.analysis.judging import is_verified, judge_run, tracer_comparison
from harness.core.cell import Cell, Result
from harness.core.serve_command import ServeCommand
from harness.core.settings import TracerSettings
from harness.diagnose.case import Case, Engines, base_command, case_of_cell
from harness.diagnose.commands import without_secrets
from harness.diagnose.from_command import case_of_command
from harness.diagnose.stock import DEFINES_THE_MODEL, PLACES_THE_ENGINE, keeping, on_this_machine
from harness.diagnose.tracer_case import TracerCase, stored_rounds
from harness.engine.build import find_build
from harness.engine.command import serve_command
from harness.plugin import settings
from harness.store.run import locate_cell
from harness.tracer.model.spec import spec_from_json
from harness.util.errors import UsageError

# PYTHONPATH is part of the build.
KEPT_BY_A_STOCK_TRACER = (*DEFINES_THE_MODEL, *PLACES_THE_ENGINE, "PYTHONPATH")
# A sweep's baseline shares the first two with its cells. An injected fault stands for a bug in the build.
KEPT_OF_A_CELL = ("--max-num-batched-tokens", settings.POOL_TOKENS)
KEPT_WITH_A_FAULT = (settings.FAULT, "--enforce-eager", "--worker-cls")


@dataclass(frozen=True)
class Leads:
    """At least one of the two is there. With `tracer_passed`, the tracer has already been tried."""

    tracer: TracerCase | None
    find_case: Callable[[Engines], Case] | None
    tracer_passed: bool = False


def _has_failed(tracer: Result) -> bool:
    return tracer.crashes > 0 or tracer_comparison(tracer).status == "regression"


def _stock_command(cell: Cell) -> ServeCommand:
    kept = KEPT_BY_A_STOCK_TRACER + KEPT_OF_A_CELL + (KEPT_WITH_A_FAULT if cell.faulty else ())
    return keeping(without_secrets(serve_command(cell)), kept)


def _with_its_python_path(base: ServeCommand, suspect: ServeCommand) -> ServeCommand:
    if "PYTHONPATH" in base.env or "PYTHONPATH" not in suspect.env:
        return base
    return replace(base, env=base.env | {"PYTHONPATH": suspect.env["PYTHONPATH"]})


def leads_of_cell(path: Path) -> Leads:
    run, entry = locate_cell(path)
    cells = {cell.id: cell for cell in judge_run(run).cells}
    judged = cells[entry.id]
    suspect = without_secrets(serve_command(judged.cell))
    if judged.tracer is None or not _has_failed(judged.tracer):
        case = case_of_cell(path)
        if case.suspect == suspect and is_verified(judged.tracer):
            return Leads(None, lambda _: case, tracer_passed=True)
        return Leads(TracerCase(case.suspect, _with_its_python_path(case.base, case.suspect)), lambda _: case)

    base = _stock_command(judged.cell)
    if entry.baseline_id:
        base = _with_its_python_path(base_command(cells[entry.baseline_id].cell, judged.cell), suspect)
    tracer = TracerCase(suspect, base)
    if trace := judged.tracer.trace:
        folder = run.cell(entry.id) if entry.tracer_only else run.cell(entry.id).tracer
        layers = max(len(spec_from_json(trace.spec).layers), TracerSettings.layers)
        tracer = TracerCase(suspect, base, trace.seed, layers, stored_rounds(folder.replay))
    with suppress(UsageError):
        case = case_of_cell(path)
        return Leads(tracer, lambda _: case)
    return Leads(tracer, None)


def leads_of_command(command: ServeCommand) -> Leads:
    find_build(command.python)
    suspect = on_this_machine(command)
    return Leads(TracerCase(suspect, keeping(suspect, KEPT_BY_A_STOCK_TRACER)), partial(case_of_command, command))
