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

# The largest pools that are cycled.
CPU_TOUR_TOKENS = ProbeSettings.max_tour_tokens
GPU_TOUR_TOKENS = 4_000_000


def diagnose(
    find_case: Callable[[Engines], Case], out: Path, launchers: Launchers, budget_s: float, say: Callable[[str], None]
) -> dict[str, Any]:
    """The diagnosis as one JSON object. Only with the status `regression` is there a bundle in `out`.

    `say` is told each stage as it starts.
    """
    started = time.monotonic()
    engines = Engines(launchers, out / "logs", say)
    try:
        case = find_case(engines)
    except (NoEngine, NoReference) as error:
        return {"status": "error", "reason": str(error)}
    thresholds = Thresholds(case.answers, case.floor, Rules())
    lab = Lab(
        lambda setup: engines.start(case.command(setup)), lambda: engines.start(case.reference), thresholds, budget_s
    )
    say(f"Reference: {case.reference.shell()}")
    cycle_tokens = CPU_TOUR_TOKENS if PLATFORM in case.suspect.env else GPU_TOUR_TOKENS
    diagnosis = investigate(lab, len(case.keys), case.probes, case.questions, cycle_tokens, say)
    if diagnosis is None:
        if reason := engines.last_failure or lab.failed_request:
            return {"status": "error", "reason": reason}
        return {"status": "inconclusive", "reason": f"no request went wrong by over {thresholds.bound_nats:.2g} nats"}
    say(f"Writing the bundle to {out}")
    summary = summarise(case, diagnosis, thresholds)
    write_bundle(out, case, diagnosis, thresholds, summary)
    return summary | {"bundle": str(out), "launches": lab.launches, "seconds": round(time.monotonic() - started)}
