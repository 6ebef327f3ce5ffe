"""Starts a cell's deployment, checks it against what was asked for, measures it and stops it."""

import re
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from harness.core.cell import Cell, Result
from harness.core.evidence import Evidence, Geometry
from harness.core.serve_command import ServeCommand
from harness.engine import logs
from harness.engine.build import find_build
from harness.engine.deployment import Deployment, prefill_log, serve
from harness.engine.inspection import ActivityMeter, check_flags, kernels_that_ran, mismatches, missing_proofs
from harness.engine.launchers import Launchers
from harness.engine.refusals import refusal_before_launch
from harness.engine.server import StartFailure, Timeouts
from harness.engine.sources import sources_of
from harness.tracer.conditions import ADAPTER
from harness.util.credentials import blank
from harness.util.text import last_lines

VMSTAT = Path("/proc/vmstat")

Measurement = Callable[[Deployment, Geometry | None], Result]


def run_engine(
    cell: Cell,
    command: ServeCommand,
    measure: Measurement,
    launchers: Launchers,
    log: Path,
    timeouts: Timeouts,
    on_start: Callable[[], None],
    keep: Callable[[Deployment, ExitStack], None] | None = None,
) -> Result:
    """Serves `command`, and measures the deployment if it uses the settings of `cell`.

    `keep` is offered a measured deployment, and keeps it running if it empties the stack that would stop it.
    """
    started = time.monotonic()
    shell = command.shell_with_prefill()
    build = find_build(cell.python, cell.env.get("PYTHONPATH"))
    if reason := refusal_before_launch(cell, build):
        return Result("unsupported", reason, command=shell)
    on_start()
    sources = sources_of(cell, build)
    oom_kills_before = _oom_kills()
    try:
        with ExitStack() as stop:
            deployment = stop.enter_context(serve(command, launchers, log, timeouts))
            result = _measure_if_as_asked(cell, deployment, measure)
            log_text = _telling_log(command, log)  # Even an orderly stop logs errors, which would only mislead.
            if keep and result.state == "measured":
                keep(deployment, stop)
    except StartFailure as failure:
        result = Result("error", str(failure), crashes=1)
    if result.crashes:
        log_text = _telling_log(command, log)
        result = _explain_crash(result, log_text, _oom_kills() > oom_kills_before)
    return replace(
        result,
        reason=blank(result.reason),
        command=shell,
        log_tail=last_lines(log_text),
        seconds=time.monotonic() - started,
        sources=sources,
    )


def _measure_if_as_asked(cell: Cell, deployment: Deployment, measure: Measurement) -> Result:
    geometry = deployment.geometry()
    confirmed_flags, overridden_flags = check_flags(cell, deployment)
    problems = mismatches(cell, geometry) + missing_proofs(cell, deployment) + overridden_flags
    if problems:
        return Result("error", "; ".join(problems), Evidence(geometry))
    meter = ActivityMeter(deployment)
    result = measure(deployment, geometry)
    if result.state != "measured":
        return result
    activity = replace(meter.read(), flags=confirmed_flags)
    if cell.platform == "cpu":
        activity = replace(activity, stand_ins=kernels_that_ran(deployment, "stand_ins"))
    if result.trace:
        activity = replace(activity, adapter_steps=result.trace.coverage.counts.get(ADAPTER))
    return replace(result, activity=activity)


def _telling_log(command: ServeCommand, log: Path) -> str:
    """Returns the answering server's log, or the prefill server's if that one has failed."""
    if command.prefill:
        text = logs.read_log(prefill_log(log))
        if logs.has_failed(text):
            return text
    return logs.read_log(log)


def _oom_kills() -> int:
    """Reads the kernel's count, since a process that it kills leaves no word in its own log."""
    match = VMSTAT.exists() and re.search(r"^oom_kill (\d+)", VMSTAT.read_text(), re.MULTILINE)
    return int(match[1]) if match else 0


def _explain_crash(result: Result, log_text: str, oom_killed: bool) -> Result:
    """Adds the cause. Neither a refusal by design nor a failure of the surroundings counts as a crash."""
    refusal = logs.refusal(log_text)
    if refusal and not result.evidence.geometry:
        return Result("unsupported", refusal)
    reason = result.reason
    if worker := logs.failed_worker(log_text):
        reason += f", in {worker}"
    if cause := logs.cause(log_text):
        reason += f" ({cause})"
    if outside_cause := logs.outside_cause(log_text):
        return replace(result, reason=f"{outside_cause}: {reason}", crashes=0)
    if oom_killed:
        reason += "; the system ran out of memory and killed a process"
    return replace(result, reason=reason)
