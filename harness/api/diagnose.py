"""Reduces a failure, and names its likely cause."""

import sys
from pathlib import Path
from typing import Any

from harness.api.arguments import StrPath, as_path, checked
from harness.api.isolation import isolated
from harness.api.result import Result
from harness.util.errors import EXIT_NO_VERDICT, EXIT_REGRESSION, UsageError
from harness.util.files import digest

CPU_MINUTES = 5
GPU_MINUTES = 60


def _result(summary: dict[str, Any]) -> Result:
    """Returns a result whose one row is the smallest configuration that fails."""
    if "bundle" not in summary:
        row = {"cell": "", "status": summary["status"], "reason": summary["reason"]}
        return Result(
            status=summary["status"], reason=summary["reason"], exit_code=EXIT_NO_VERDICT, details=summary, _rows=[row]
        )

    needs = ", and ".join(summary["needs"]) or "nothing that was tested"
    suspects = ", ".join(suspect["kind"] for suspect in summary["suspects"])
    reason = f"Needs {needs}. Likely kinds of fault: {suspects or 'no known kind fits'}"
    is_crash = summary["status"] == "error"
    if is_crash:
        reason = f"{summary['reason']}. Needs {needs}"
    row = {"cell": ", ".join(summary["settings"]), "status": summary["status"], "reason": reason}
    row |= {name: summary[name] for name in ("requests", "expected", "actual", "command")}
    return Result(
        status=summary["status"],
        reason=reason,
        exit_code=EXIT_NO_VERDICT if is_crash else EXIT_REGRESSION,
        details=summary,
        report=Path(summary["bundle"], "README.md"),
        _rows=[row],
    )


@checked
@isolated()
def diagnose(
    cell_dir: StrPath | None = None,
    *,
    serve: str | None = None,
    out: StrPath | None = None,
    minutes: float | None = None,
    quiet: bool = False,
) -> Result:
    """Reduces a failing cell, or the `vllm serve` command line in `serve`, and names the likely fault.

    The bundle for a bug report goes to `out`. Reducing stops after `minutes`: 5, or 60 with a GPU.
    """
    if (cell_dir is None) == (serve is None):
        raise UsageError("diagnose takes either a cell's folder or serve=COMMAND")
    if minutes is not None and not minutes > 0:
        raise UsageError("--minutes must be above 0")

    from harness.cases.case import check_bundle_folder
    from harness.cases.verification import Engines
    from harness.diagnose.main import run_diagnosis
    from harness.diagnose.pasted.command import read_command
    from harness.diagnose.sources import source_of_cell, source_of_command
    from harness.engine.build import gpus
    from harness.engine.launchers import Launchers

    notes: tuple[str, ...] = ()
    secrets = {}
    if cell_dir is not None:
        source = source_of_cell(as_path(cell_dir))
        folder = as_path(cell_dir) / "bundle"
    else:
        pasted = read_command(serve or "")
        notes = pasted.notes
        secrets = pasted.secrets
        source = source_of_command(pasted.command)
        folder = Path("reports", f"bundle-{digest(pasted.command.shell())[:8]}")
    if out is not None:
        folder = as_path(out)
    check_bundle_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)

    def say(line: str) -> None:
        if not quiet:
            print(line, file=sys.stderr, flush=True)

    for note in notes:
        say(f"kvharness: {note}")
    if minutes is None:
        minutes = GPU_MINUTES if gpus() else CPU_MINUTES
    with Launchers() as launchers:
        engines = Engines(launchers, folder, say=say, secrets=secrets)
        return _result(run_diagnosis(source, engines, minutes * 60, notes))
