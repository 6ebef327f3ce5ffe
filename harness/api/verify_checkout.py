"""Tests the change in a git checkout, and writes its report and the block for its pull request."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from harness.analysis.failures import keep_failures
from harness.analysis.judged_run import exit_code_of
from harness.analysis.judging import judge_run
from harness.api.dry_run import list_cells
from harness.api.result import CheckoutResult, Result
from harness.api.sweep_grid import GridRequest
from harness.checkout.block import checkout_block, how_it_ran, rerun_command, settings_of
from harness.checkout.outcome import Outcome
from harness.checkout.repository import Checkout
from harness.checkout.run import CheckoutTest, Request
from harness.checkout.snapshot import cache_folder
from harness.config.compose import sweep_config
from harness.config.override_line import literal
from harness.report.cells import failure_text
from harness.report.unfinished import remove_report
from harness.store.run import RunFolder
from harness.sweep.destination import Destination, find_destination
from harness.sweep.progress import ConsoleProgress
from harness.util.errors import EXIT_OK
from harness.util.files import write_atomic
from harness.util.text import printable

BLOCK_FILE = "pull-request.md"


def _implied(folder: Path) -> list[str]:
    """Moves runs and reports to the user's cache if they would land in the checkout."""
    implied = ["name=checkout", "known_failures=builtin"]
    folder = folder.resolve()
    top = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)
    if top and Path.cwd().is_relative_to(top):
        implied += [literal("runs_dir", cache_folder() / "runs"), literal("reports_dir", cache_folder() / "reports")]
    return implied


def _planned(test: CheckoutTest) -> Result:
    grids = [test.grid(name, test.tree) for name in test.first_cells() + test.chooser.forecast()]
    if grids:
        entries = tuple(entry for grid in grids for entry in grid.entries)
        return list_cells(replace(grids[0], entries=entries), with_refusals=False)
    reason = f"No cell would run. {test.outcome().reason}"
    return Result(status="planned", reason=reason, exit_code=EXIT_OK, details={"cells": []}, _rows=[])


def _write_report(test: CheckoutTest, outcome: Outcome, destination: Destination, command: str) -> Path | None:
    """Writes the report of the cells, if any ran. It is never greener than the outcome."""
    if not test.entries:
        remove_report(destination.report)
        return None
    from harness.report.write import write_report

    run = RunFolder(destination.run)
    untested = outcome.gaps if outcome.failure is None else []
    if outcome.failure and (outcome.failure.judged.excused or not outcome.failure.judged.broken):
        untested = [outcome.reason]
    manifest = replace(test.manifest, entries=tuple(test.entries), command=command, untested=tuple(untested))
    run.save_manifest(manifest, remeasure=True)
    write_report(judge_run(run), destination.report)
    return destination.report / "index.html"


def _result(outcome: Outcome, block: str, command: str, report: Path | None, run_dir: Path) -> CheckoutResult:
    rows = []
    for cell in outcome.cells:
        row = {"cell": cell.name, "status": cell.judged.verdict.status, "finding": cell.finding}
        row |= {"settings": settings_of(cell), "ran_on": how_it_ran(cell), "reason": failure_text(cell.judged)}
        rows.append(row | {"directory": str(cell.judged.directory)})
    details = {
        "status": outcome.status,
        "reason": outcome.reason,
        "commit": outcome.checkout.head,
        "dirty": outcome.checkout.is_dirty,
        "base": outcome.checkout.base,
        "cells": rows,
        "lines_run": outcome.changed_lines(ran=True),
        "lines_not_run": outcome.changed_lines(ran=False),
        "changes_not_run": [change.name for change in outcome.unreached],
        "command": command,
        "markdown": block,
    }
    return CheckoutResult(
        status=outcome.status,
        reason=outcome.reason,
        exit_code=exit_code_of(outcome.status),
        details=details,
        report=report,
        run_dir=report and run_dir,
        markdown=block,
        _rows=rows,
    )


def verify_checkout(folder: Path, base: str | None, lines: Sequence[str], how: GridRequest) -> Result:
    implied = _implied(folder)
    progress = ConsoleProgress(Console(quiet=how.quiet, force_jupyter=False))

    def say(line: str) -> None:
        progress.say(printable(line))

    if not how.dry_run and (earlier := find_destination([*implied, *lines], how.folder)):
        (earlier.report / BLOCK_FILE).unlink(missing_ok=True)
    try:
        config = sweep_config([*implied, *lines], how.folder)
        test = CheckoutTest(Checkout.read(folder, base), Request(tuple(lines), tuple(implied), config, how.folder), say)
    except BaseException as error:
        how.withdraw_report([*implied, *lines], error)
        raise
    if how.dry_run:
        return _planned(test)

    destination = Destination.of(config)
    run = RunFolder(destination.run)
    with destination.rewriting(), run.locked():
        if kept := keep_failures(run):
            say(f"The failures of the last run are kept in {kept}")
        outcome = test.run()
        command = rerun_command(outcome, lines, how.folder)
        block = checkout_block(outcome, command)
        report = _write_report(test, outcome, destination, command)
        write_atomic(destination.report / BLOCK_FILE, block)
    for cell in outcome.cells:
        if (replay := cell.judged.tracer_folder.replay / "replay.py").exists():
            say(f"Replay: {replay}")
    if report:
        say(f"Report: {report}")
    say(f"For the pull request ({destination.report / BLOCK_FILE}):")
    return _result(outcome, block, command, report, destination.run)
