"""Runs a whole night. From its first moment on, the report folder says what has become of it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from rich.console import Console
from rich.text import Text

from harness.config.grid import Grid, expand, literal
from harness.config.known_failures import BUILTIN
from harness.config.named_inputs import check_named_inputs
from harness.config.parallelism import stays_local
from harness.config.schema import SweepConfig
from harness.core.cell import NONE
from harness.engine.build import gpus, hardware
from harness.engine.launchers import Launchers
from harness.nightly import notice, trial
from harness.nightly.conclusion import clear, conclude, write_night
from harness.nightly.nights import Night, Nights, series_of
from harness.report.unfinished import holds_report, refuse_foreign_files
from harness.store.run import RunFolder
from harness.sweep.destination import Destination, find_destination
from harness.util.credentials import blank
from harness.util.errors import EXIT_NO_VERDICT, EXIT_USAGE, UsageError
from harness.util.files import digest
from harness.util.lock import FolderBusy, is_locked
from harness.util.text import count

FOLDER = "nightly"
UNFINISHED = "The night was stopped before it finished. The same command carries on."


@dataclass(frozen=True)
class Request:
    overrides: tuple[str, ...] = ()
    config_dir: Path | None = None
    vllm: str | None = None
    trial: bool = False
    new_anchor: bool = False
    keep_nights: int = 14

    @property
    def is_trial(self) -> bool:
        return self.trial or bool(self.vllm)

    @property
    def lines(self) -> list[str]:
        if any(line.lower().startswith("experiment=") for line in self.overrides):
            return list(self.overrides)
        return ["experiment=nightly", *self.overrides]

    @property
    def command(self) -> str:
        """Returns the command line. It leaves out `--vllm`, whose address may hold a credential."""
        words = ["kvharness", "nightly", *self.lines]
        if self.config_dir:
            words.append(f"--config-dir={self.config_dir}")
        if self.is_trial:
            words.append("--trial")
        if self.new_anchor:
            words.append("--new-anchor")
        return shlex.join(words)


class Broken(Exception):
    """Says why this machine cannot run the night."""


def _write_broken(folder: Path, reason: str, exit_code: int = EXIT_NO_VERDICT) -> None:
    clear(folder)
    notice.write_broken(folder, blank(reason), exit_code)


def _check_request(request: Request, grid: Grid) -> None:
    config = grid.config
    if "name" in grid.typed_keys:
        raise UsageError("a night is named after its date; runs_dir= and reports_dir= choose where it goes")
    if config.canary == NONE:
        raise UsageError("a night needs a fault that it has to catch: set canary=FAULT")
    if request.new_anchor and request.is_trial:
        raise UsageError("a trial never becomes the anchor: drop --new-anchor, or --trial and --vllm")
    if request.keep_nights < 1:
        raise UsageError(f"--keep-nights {request.keep_nights}: expected 1 or more")
    if config.device_kind == "gpu" and stays_local(config) and not gpus():
        raise Broken("this preset needs a GPU, and nvidia-smi shows none. For a CPU, use experiment=nightly-cpu")


def _reference_overrides(config: SweepConfig, series: Sequence[str], nights: Nights) -> list[str]:
    """Names the last good night and the anchor, unless the user has named their own."""
    references = nights.references(series)
    lines = []
    if references.last_good and not config.against:
        lines.append(literal("against", nights.folder(references.last_good)))
    if references.anchor and not config.anchor:
        lines.append(literal("anchor", nights.folder(references.anchor)))
    return lines


def _reference_notes(night: Night, config: SweepConfig, request: Request, nights: Nights) -> list[str]:
    """Says so if the night is a trial, or had no anchor."""
    if night.trial:
        note = "A trial: it becomes no reference and stays out of history."
        if not (config.against or config.anchor):
            note += " There is no good night to compare it with."
        return [note]
    if config.anchor:
        return []
    if request.new_anchor:
        cause = "A new anchor was asked for"
    elif any(other.anchor for other in nights.stored()):
        cause = "No earlier anchor has this night's hardware, models and questions"
    else:
        cause = "There was no anchor"
    sequel = "Only a good night becomes the anchor."
    if night.anchor:
        sequel = "This night is the anchor from now on."
    return [f"{cause}, so drift was not checked. {sequel}"]


def _draw_history(nights: Nights, folder: Path) -> str:
    try:
        from harness.history.events import history_of
        from harness.history.page import write_history
        from harness.history.runs import load_runs

        history = history_of(load_runs([nights.path]))
        write_history(history, folder / "history")
    except Exception as error:  # The night's verdict stands without it.
        return f"History was not drawn: {blank(str(error))}"
    return f"History, in history/index.html: {history.headline}."


def _fitting_the_machine(grid: Grid) -> tuple[Grid, list[str]]:
    """Leaves out the preset's tracers that need more GPUs than this machine has ever had."""
    config = grid.config
    asks_for_workers = {"tp", "pp", "kv_connector"} & {key.removeprefix("prefill.") for key in grid.typed_keys}
    if config.device_kind != "gpu" or not stays_local(config) or asks_for_workers:
        return grid, []
    available = len(gpus())
    if config.against:  # A GPU that has gone missing since is broken infrastructure.
        last_night = RunFolder(Path(config.against).expanduser()).manifest()
        available = max(available, *(entry.cell.gpus_needed for entry in last_night.entries))
    kept = tuple(entry for entry in grid.entries if entry.checks.evaluation or entry.cell.gpus_needed <= available)
    if kept == grid.entries:
        return grid, []
    left_out = count(len(grid.entries) - len(kept), "cell")
    return replace(grid, entries=kept), [f"Not tested: {left_out} with several workers, for want of GPUs."]


def _in_folders(grid: Grid, run: Path, reports: Path) -> Grid:
    """Moves the run into the night's folder, but not by an override, which reruns would repeat."""
    config = replace(
        grid.config,
        name=run.name,
        runs_dir=str(run.parent),
        reports_dir=str(reports),
        reuse_baselines=False,
        known_failures=grid.config.known_failures or BUILTIN,
    )
    return replace(grid, config=config)


def _night(request: Request, folder: Path, console: Console, launchers: Launchers | None) -> int:
    grid = expand(request.lines, request.config_dir)
    requirement = trial.requirement_of(request.vllm) if request.vllm else None
    _check_request(request, grid)
    series = series_of(grid, hardware(grid.config.device_kind))
    check_named_inputs(grid)

    from harness.report.terminal import print_summary
    from harness.sweep.main import run_sweep

    nights = Nights(Path(grid.config.runs_dir, FOLDER).expanduser().absolute())
    with nights.locked(), Launchers(grid.config.fork) as own_launchers:
        request_digest = digest([request.lines, series, request.vllm, request.new_anchor])
        night = nights.begin(request_digest, request.is_trial, datetime.now(UTC))
        notes = list(grid.notes)
        added = []
        if not request.new_anchor:
            added += _reference_overrides(grid.config, series, nights)
        if requirement:
            console.print(Text(f"Installing {requirement.label}"))
            python = trial.install(requirement, nights.path / ".engine", night.started_at.isoformat())
            added.append(literal("engine.python", python))
            notes.append(f"The engine is {requirement.label}.")
        if added:
            grid = expand([*request.lines, *added], request.config_dir)
        grid = _in_folders(grid, nights.folder(night), folder)
        grid, left_out = _fitting_the_machine(grid)
        notes += left_out
        if requirement:
            grid, left_out = trial.runnable(grid)
            notes += left_out
        judged = run_sweep(grid, console, launchers or own_launchers, request.command)
        print_summary(judged, console)

        conclusion = conclude(judged)
        becomes_anchor = conclusion.outcome == "good" and not night.trial and not grid.config.anchor
        night = replace(night, series=series, outcome=conclusion.outcome, anchor=becomes_anchor)
        notes += _reference_notes(night, grid.config, request, nights)
        if nights.stored():
            nights.prune(request.keep_nights)  # History must not link to what is deleted tonight.
            notes.append(_draw_history(nights, folder))
        facts = {"name": night.name, "trial": night.trial, "anchor": night.anchor, "run": str(nights.folder(night))}
        write_night(replace(judged, notes=(*notes, *judged.notes)), conclusion, facts, folder)
        nights.save(night)
        nights.prune(request.keep_nights)
    console.print(Text("\n".join([*notes, f"{notice.TITLES[conclusion.outcome]}: {conclusion.reason}"])))
    return conclusion.exit_code


def run_night(request: Request, console: Console, launchers: Launchers | None = None) -> int:
    """Returns the exit code. It writes the report and the job's summary whatever is raised."""
    destination = find_destination([*request.lines, f"name={FOLDER}"], request.config_dir)
    destination = destination or Destination(Path("runs", FOLDER), Path("reports", FOLDER))
    folder = destination.report
    if holds_report(folder) and is_locked(destination.run):
        raise FolderBusy(f"another night is running in {destination.run}")
    destination.withdraw()
    refuse_foreign_files(folder)
    _write_broken(folder, UNFINISHED)
    try:
        return _night(request, folder, console, launchers)
    except Broken as error:
        _write_broken(folder, str(error))
        console.print(Text(f"{notice.TITLES['infrastructure']}: {error}"))
        return EXIT_NO_VERDICT
    except UsageError as error:
        _write_broken(folder, str(error), EXIT_USAGE)
        raise
    except KeyboardInterrupt:
        _write_broken(folder, UNFINISHED)
        raise
    except Exception as error:
        _write_broken(folder, f"{type(error).__name__}: {error}")
        raise
    finally:
        notice.publish(folder)
        console.print(Text(f"Report: {folder / 'index.html'}"), soft_wrap=True)
