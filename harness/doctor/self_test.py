"""Serves a healthy and a broken tracer on each backend, to show that this machine tells them apart.

It downloads nothing, and imports neither lm-eval nor the report's libraries, so that it runs from the offline pack.
"""

import json
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from multiprocessing.pool import ThreadPool
from pathlib import Path

from harness.analysis.judging import tracer_comparison
from harness.analysis.proofs import proofs_of, with_proofs
from harness.checks.tracer import run_tracer
from harness.core.cell import Cell
from harness.core.evidence import Geometry
from harness.core.settings import TracerSettings
from harness.doctor.build_tools import flashinfer_lacks
from harness.doctor.machine import Finding, engine_python, examine
from harness.doctor.self_test_cells import FAULT, GPU_BACKENDS, healthy_cell
from harness.engine import logs
from harness.engine.build import find_build, gpus, hardware
from harness.engine.launchers import Launchers
from harness.engine.preflight import ask_backends
from harness.engine.server import Timeouts
from harness.plugin.settings import CPU_BACKENDS, INTERPRETED_BACKENDS
from harness.store.run import CellFolder
from harness.util.errors import EXIT_NO_VERDICT, EXIT_OK, EXIT_REGRESSION, UsageError, choose
from harness.util.files import write_atomic
from harness.util.text import count
from harness.verdict.judge import conclude

USUAL_ON_CPU = (*CPU_BACKENDS, "TRITON_ATTN")
CORES_PER_ENGINE = 4
MAX_ENGINES = 4
LOG_CHARACTERS = 50_000
EXIT_CODES = {"pass": EXIT_OK, "fail": EXIT_REGRESSION}


@dataclass(frozen=True)
class CellOutcome:
    """Records one cell, with its log if its status is not the expected one."""

    backend: str
    fault: str
    status: str
    expected: str
    reason: str
    command: str
    seconds: float | None
    geometry: Geometry | None
    log: str


@dataclass
class SelfTest:
    """Records the test as `pass`, `fail` or `error`, and why each other backend was skipped."""

    status: str
    reason: str
    started_at: str
    platform: str
    hardware: str
    machine: tuple[Finding, ...]
    cells: list[CellOutcome] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def exit_code(self) -> int:
        return EXIT_CODES.get(self.status, EXIT_NO_VERDICT)

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"


def _conclusion(test: SelfTest, required: Sequence[str]) -> tuple[str, str]:
    unexpected = [cell for cell in test.cells if cell.status != cell.expected]
    for cell in unexpected:
        if cell.status == "regression":
            return "fail", f"{cell.backend} answers wrongly without a fault: {cell.reason}"
        if cell.status == "pass":
            return "fail", f"{cell.backend} passes with the fault {cell.fault}, so its passes prove little"
    if unexpected:
        return "error", f"{unexpected[0].backend} could not be tested: {unexpected[0].reason}"
    for backend in required:
        if backend in test.skipped:
            return "error", f"{backend} could not be tested: {test.skipped[backend]}"
    if not test.cells:
        return "error", "no backend could be tested"
    tested = count(len({cell.backend for cell in test.cells}), "backend")
    return "pass", f"on {tested}, the healthy cell passes and the broken one is caught"


def _unavailable(cells: Sequence[Cell]) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the backends that this GPU rules out, and those that the installation lacks."""
    refused = {}
    lacking = {}
    for cell, answer in zip(cells, ask_backends(cells, None), strict=True):
        if answer.refusal:
            refused[cell.backend] = answer.refusal
        elif answer.lacks_library:
            lacking[cell.backend] = answer.unknown or ""
        elif cell.backend.startswith("FLASHINFER") and (tools := flashinfer_lacks(cell.python)):
            lacking[cell.backend] = f"FlashInfer cannot compile its kernels without {', '.join(tools)}"
    return refused, lacking


def _outcome(cell: Cell, launchers: Launchers, scratch: Path) -> CellOutcome:
    folder = CellFolder(scratch / f"{cell.backend}-{cell.fault}")
    result = run_tracer(cell, TracerSettings(), launchers, folder, Timeouts(), lambda _: None)
    verdict = with_proofs(conclude([tracer_comparison(result)]), proofs_of(cell, result, None))
    expected = "regression" if cell.faulty else "pass"
    is_interpreted = cell.platform == "cpu" and cell.backend in INTERPRETED_BACKENDS
    return CellOutcome(
        backend=cell.backend,
        fault=cell.fault,
        status=verdict.status,
        expected=expected,
        reason=verdict.reason,
        command=result.command,
        seconds=None if is_interpreted else round(result.seconds, 1),
        geometry=result.evidence.geometry,
        log="" if verdict.status == expected else logs.read_log(folder.log)[-LOG_CHARACTERS:],
    )


def _run_cells(cells: Sequence[Cell], engines: int, scratch: Path, record: Callable[[CellOutcome], None]) -> None:
    def run_share(share: Sequence[Cell]) -> None:
        with Launchers() as launchers:
            for cell in share:
                record(_outcome(cell, launchers, scratch))
                record(_outcome(replace(cell, fault=FAULT), launchers, scratch))

    if engines <= 1:
        run_share(cells)
        return
    # These threads do not hold up an interrupt, and their servers end with this process.
    with ThreadPool(engines) as pool:
        pool.map(run_share, [cells[first::engines] for first in range(engines)])


def self_test(
    out: Path, backends: Sequence[str], platform: str | None, python: str | None, say: Callable[[str], None]
) -> SelfTest:
    """Runs the test. It writes `out` after every cell, and `pass` only at the end."""
    platform = platform or ("gpu" if gpus() else "cpu")
    known = GPU_BACKENDS if platform == "gpu" else (*CPU_BACKENDS, *INTERPRETED_BACKENDS)
    started_at = datetime.now(UTC).isoformat(timespec="seconds")
    test = SelfTest("error", "the self-test did not finish", started_at, platform, hardware(platform), ())
    if out.is_dir():
        raise UsageError(f"--out {out} is a folder; name a file")
    write_atomic(out, test.to_json())
    required = list(dict.fromkeys(choose("--backend", name, known) for name in backends))
    python = engine_python(python)
    test.machine = examine(python).findings
    find_build(python)  # Refuses a Python without vLLM.
    if platform == "gpu" and not gpus():
        raise UsageError("--platform gpu: nvidia-smi shows no GPU")

    wanted = required or (GPU_BACKENDS if platform == "gpu" else USUAL_ON_CPU)
    if not required:
        slow = "it takes minutes under the interpreter; ask for it with --backend"
        test.skipped = {name: slow for name in known if name not in wanted}
    recording = threading.Lock()

    def record(outcome: CellOutcome) -> None:
        mark = "ok" if outcome.status == outcome.expected else "NOT OK"
        with recording:
            test.cells.append(outcome)
            write_atomic(out, test.to_json())
            say(f"{mark:<8} {outcome.backend}, fault={outcome.fault}: {outcome.status}: {outcome.reason}")

    with tempfile.TemporaryDirectory(prefix="kvharness-", ignore_cleanup_errors=True) as scratch:
        cells = [healthy_cell(name, platform, python, Path(scratch)) for name in wanted]
        engines = 1
        if platform == "gpu":
            say("Asking the engine which backends it has")
            refused, lacking = _unavailable(cells)
            test.skipped |= refused | lacking
            required += lacking
            cells = [cell for cell in cells if cell.backend not in test.skipped]
            engines = min(len(os.sched_getaffinity(0)) // CORES_PER_ENGINE, MAX_ENGINES, len(cells))
        for name, why in test.skipped.items():
            say(f"{'skipped':<8} {name}: {why}")
        say(f"Testing {', '.join(cell.backend for cell in cells) or 'nothing'} on {test.hardware}")
        _run_cells(cells, engines, Path(scratch), record)
    test.status, test.reason = _conclusion(test, required)
    write_atomic(out, test.to_json())
    return test
