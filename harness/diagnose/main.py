"""Runs a diagnosis on real engines."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.core.settings import ProbeSettings
from harness.diagnose.bundle import summarise, write_bundle
from harness.diagnose.case import Case, Engines
from harness.diagnose.from_command import NoReference
from harness.diagnose.search.investigate import investigate
from harness.diagnose.search.trials import Lab, NoEngine
from harness.engine.launchers import Launchers
from harness.plugin.settings import PLATFORM
from harness.verdict.divergence import Thresholds
from harness.verdict.records import Rules

CPU_TOUR_TOKENS, GPU_TOUR_TOKENS = ProbeSettings.max_tour_tokens, 4_000_000


def diagnose(
    find_case: Callable[[Engines], Case], out: Path, launchers: Launchers, budget_s: float, say: Callable[[str], None]
) -> dict[str, Any]:
    """The diagnosis as one JSON object. Only with the status `regression` is there a bundle in `out`."""
    started, engines = time.monotonic(), Engines(launchers, out / "logs")
    try:
        case = find_case(engines)
    except (NoEngine, NoReference) as error:
        return {"status": "error", "reason": str(error)}
    yardstick = Thresholds(case.answers, case.floor, Rules())
    lab = Lab(
        lambda setup: engines.start(case.command(setup)), lambda: engines.start(case.reference), yardstick, budget_s
    )
    say(f"Reference: {case.reference.shell()}")
    tour_tokens = CPU_TOUR_TOKENS if PLATFORM in case.suspect.env else GPU_TOUR_TOKENS
    found = investigate(lab, len(case.keys), case.probes, case.questions, tour_tokens, say)
    if found is None:
        if reason := engines.last_failure or lab.failed_request:
            return {"status": "error", "reason": reason}
        return {"status": "inconclusive", "reason": f"no request went wrong by over {yardstick.bound_nats:.2g} nats"}
    summary = summarise(case, found, yardstick)
    write_bundle(out, case, found, yardstick, summary)
    return summary | {"bundle": str(out), "launches": lab.launches, "seconds": round(time.monotonic() - started)}
