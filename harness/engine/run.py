"""One cell: a fresh engine, checked against what was asked for, measured and stopped."""

import re
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from harness.core.cell import Cell, Result
from harness.core.evidence import Evidence, Geometry
from harness.core.serve_command import ServeCommand
from harness.engine import logs
from harness.engine.build import find_build
from harness.engine.checks import mismatches, missing_proofs, refusal_before_launch
from harness.engine.deployment import Deployment, serve
from harness.engine.features import check_flags, feature_mismatches, feature_refusal, read_activity, start_counting
from harness.engine.launchers import Launchers
from harness.engine.server import StartFailure, Timeouts
from harness.engine.sources import sources_of
from harness.util.credentials import blank
from harness.util.text import last_lines

VMSTAT = Path("/proc/vmstat")

Measurement = Callable[[Deployment, Geometry | None], Result]


def _oom_kills() -> int:
    """The kernel's count. A process that it kills leaves no word in its own log."""
    match = VMSTAT.exists() and re.search(r"^oom_kill (\d+)", VMSTAT.read_text(), re.MULTILINE)
    return int(match[1]) if match else 0


def _measure_if_as_asked(cell: Cell, server: Deployment, take_measure: Measurement, log: Path) -> Result:
    geometry = server.geometry()
    problems = mismatches(cell, geometry) + feature_mismatches(cell, geometry)
    problems += missing_proofs(cell, server, log.read_text(errors="replace"))
    confirmed_flags, overridden_flags = check_flags(cell, server)
    problems += overridden_flags
    if problems:
        return Result("error", "; ".join(problems), Evidence(geometry))
    start_counting(cell, server)
    result = take_measure(server, geometry)
    if result.state != "measured" or not cell.features:
        return result
    return replace(result, activity=replace(read_activity(server, result.trace), flags=confirmed_flags))


def _explain_crash(result: Result, log_text: str, oom_killed: bool) -> Result:
    """Neither a refusal by design nor a failure of the surroundings counts as a crash."""
    refusal = logs.refusal(log_text)
    if refusal and not result.evidence.geometry:
        return Result("unsupported", refusal)
    reason = result.reason
    if cause := logs.cause(log_text):
        reason += f" ({cause})"
    if outside_cause := logs.outside_cause(log_text):
        return replace(result, reason=f"{outside_cause}: {reason}", crashes=0)
    if oom_killed:
        reason += "; the system ran out of memory and killed a process"
    return replace(result, reason=reason)


def run_engine(
    cell: Cell,
    command: ServeCommand,
    take_measure: Measurement,
    launchers: Launchers,
    log: Path,
    timeouts: Timeouts,
    on_start: Callable[[], None],
) -> Result:
    """The engine that `command` starts has to use the settings of `cell`."""
    started = time.monotonic()
    build = find_build(cell.python, cell.env.get("PYTHONPATH"))
    if reason := refusal_before_launch(cell, build) or feature_refusal(cell, build):
        return Result("unsupported", reason, command=command.shell())
    on_start()
    sources = sources_of(cell, build)
    oom_kills_before = _oom_kills()
    try:
        with serve(command, launchers, log, timeouts) as server:
            result = _measure_if_as_asked(cell, server, take_measure, log)
            log_text = logs.read_log(log)  # Even an orderly stop logs errors, which would only mislead.
    except StartFailure as failure:
        result = Result("error", str(failure), crashes=1)
    if result.crashes:
        log_text = logs.read_log(log)
        result = _explain_crash(result, log_text, _oom_kills() > oom_kills_before)
    seconds = time.monotonic() - started
    result = replace(result, sources=sources)
    return replace(
        result, reason=blank(result.reason), command=command.shell(), log_tail=last_lines(log_text), seconds=seconds
    )
