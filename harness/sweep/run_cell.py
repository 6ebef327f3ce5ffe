"""One cell: a fresh engine, checked against what was asked for, measured and stopped."""

import asyncio
import re
import time
from dataclasses import replace
from pathlib import Path

from harness.core.cell import Cell, Result
from harness.core.evidence import Evidence
from harness.engine import logs
from harness.engine.build import find_build
from harness.engine.checks import mismatches, missing_proofs, refusal_before_launch
from harness.engine.command import serve_command
from harness.engine.launchers import Launchers
from harness.engine.server import Server, StartFailure, Timeouts, serve
from harness.measure.session import ShouldStop, Workload, measure
from harness.util.credentials import blank
from harness.util.text import last_lines

VMSTAT = Path("/proc/vmstat")


def _oom_kills() -> int:
    """The kernel's count. A process that it kills leaves no word in its own log."""
    found = re.search(r"^oom_kill (\d+)", VMSTAT.read_text(), re.MULTILINE) if VMSTAT.exists() else None
    return int(found[1]) if found else 0


def _measure(cell: Cell, server: Server, workload: Workload, should_stop: ShouldStop, log: Path) -> Result:
    geometry = server.geometry()
    if wrong := mismatches(cell, geometry) + missing_proofs(cell, server, log.read_text(errors="replace")):
        return Result("error", "; ".join(wrong), Evidence(geometry))
    evidence = asyncio.run(measure(server.endpoint, geometry, workload, should_stop))
    if evidence.failures and not evidence.stopped_early:
        crashed = not server.responsive
        return Result("error", f"a request failed: {evidence.failures[0]}", evidence, crashes=int(crashed))
    return Result("measured", evidence=evidence)


def run_cell(
    cell: Cell,
    workload: Workload,
    should_stop: ShouldStop,
    launchers: Launchers,
    log: Path,
    timeouts: Timeouts,
) -> Result:
    command, started = serve_command(cell), time.monotonic()
    if reason := refusal_before_launch(cell, find_build(cell.python, cell.env.get("PYTHONPATH"))):
        return Result("unsupported", reason, command=command.shell())
    oom_kills = _oom_kills()
    try:
        with serve(command, launchers, log, timeouts) as server:
            result = _measure(cell, server, workload, should_stop, log)
            while_running = logs.read_log(log)
    except StartFailure as failure:
        result = Result("error", str(failure), crashes=1)
    text = logs.read_log(log)
    if not result.crashes:  # Even an orderly stop logs errors, which would only mislead.
        text = while_running
    if result.crashes and not result.evidence.geometry and (reason := logs.refusal(text)):
        result = Result("unsupported", reason)
    elif result.crashes and (cause := logs.cause(text)):
        result = replace(result, reason=f"{result.reason} ({cause})")
    if result.crashes and (outside := logs.outside_cause(text)):
        result = replace(result, reason=f"{outside}: {result.reason}", crashes=0)
    elif result.crashes and _oom_kills() > oom_kills:
        result = replace(result, reason=f"{result.reason}; the system ran out of memory and killed a process")
    seconds = time.monotonic() - started
    return replace(
        result, reason=blank(result.reason), command=command.shell(), log_tail=last_lines(text), seconds=seconds
    )
