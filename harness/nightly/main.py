"""A whole night. From its first moment on, the report folder says what has become of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from rich.console import Console
from rich.text import Text

from harness.config.grid import expand, literal
from harness.config.named_inputs import check_named_inputs
from harness.config.parallelism import stays_local
from harness.config.schema import SweepConfig
from harness.core.cell import NONE
from harness.engine.build import gpus, hardware
from harness.engine.launchers import Launchers
from harness.nightly import notice, trial
from harness.nightly.conclusion import Conclusion, clear, conclude, write_night
from harness.nightly.nights import Night, Nights
from harness.nightly.series import series_of
from harness.report.unfinished import holds_report
from harness.sweep.destination import Destination, folder_config
from harness.util.credentials import blank
from harness.util.errors import EXIT_NO_VERDICT, EXIT_USAGE, UsageError
from harness.util.files import digest
from harness.util.lock import FolderBusy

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


class Broken(Exception):
    """This machine cannot run the night."""


def _destination(request: Request) -> Destination:
    """A request that cannot be expanded still needs a folder for its status, so its folder keys are read alone."""
    try:
        config = expand(request.lines, request.config_dir).config
    except UsageError:
        lines = [line for line in request.lines if not line.lower().startswith("name=")]
        config = folder_config(lines, request.config_dir) or SweepConfig()
    return Destination.of(replace(config, name=FOLDER))


def refuse_night(request: Request, error: UsageError) -> None:
    """For a command line that never gets as far as `run_night`."""
    destination = _destination(request)
    if destination.is_free():
        _write_broken(destination.report, str(error), EXIT_USAGE)


def _write_broken(folder: Path, reason: str, exit_code: int = EXIT_NO_VERDICT) -> None:
    """Also removes the sweep's own report, which may be a pass."""
    clear(folder)
    notice.write_broken(folder, blank(reason), exit_code)


def _check_request(request: Request, config: SweepConfig) -> None:
    if any(line.lower().startswith("name=") for line in request.overrides):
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
    """The last good night and the anchor, unless the user has named their own."""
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
    sequel = "This night is the anchor from now on." if night.anchor else "Only a good night becomes the anchor."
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


def _night(request: Request, folder: Path, console: Console, launchers: Launchers | None) -> Conclusion:
    lines = request.lines
    grid = expand(lines, request.config_dir)
    requirement = trial.requirement_of(request.vllm) if request.vllm else None
    _check_request(request, grid.config)
    series = series_of(grid.config, grid.groups, hardware(grid.config.device_kind))
    check_named_inputs(grid)

    from harness.report.terminal import print_summary
    from harness.sweep.main import run_sweep

    nights = Nights(Path(grid.config.runs_dir, FOLDER).expanduser().absolute())
    notes = []
    with nights.locked():
        request_digest = digest([lines, series, request.vllm, request.new_anchor])
        night = nights.begin(request_digest, request.is_trial, datetime.now(UTC))
        if not request.new_anchor:
            lines += _reference_overrides(grid.config, series, nights)
        if requirement:
            console.print(Text(f"Installing {requirement.label}"))
            python = trial.install(requirement, nights.path / ".engine", night.started_at.isoformat())
            lines.append(literal("engine.python", python))
            notes.append(f"The engine is {requirement.label}.")

        # The night's own folder stays out of the overrides, so that no cell's rerun command writes to it.
        grid = expand(lines, request.config_dir)
        config = replace(
            grid.config,
            name=night.name,
            runs_dir=str(nights.folder(night).parent),
            reports_dir=str(folder),
            reuse_baselines=False,
            known_failures=grid.config.known_failures or "builtin",
        )
        left_out: list[str] = []
        if requirement:
            grid, left_out = trial.runnable(grid)
        judged = run_sweep(replace(grid, config=config), console, launchers)
        print_summary(judged, console)

        conclusion = conclude(judged)
        becomes_anchor = conclusion.outcome == "good" and not night.trial and not config.anchor
        night = replace(night, series=series, outcome=conclusion.outcome, anchor=becomes_anchor)
        notes += _reference_notes(night, config, request, nights)
        notes += left_out
        if nights.stored():
            nights.prune(request.keep_nights)  # First, so that history offers no command on what is deleted tonight.
            notes.append(_draw_history(nights, folder))
        facts = {"name": night.name, "trial": night.trial, "anchor": night.anchor, "run": str(nights.folder(night))}
        write_night(replace(judged, notes=(*notes, *judged.notes)), conclusion, facts, folder)
        nights.save(night)
        nights.prune(request.keep_nights)
    console.print(Text("\n".join([*notes, f"{notice.TITLES[conclusion.outcome]}: {conclusion.reason}"])))
    return conclusion


def run_night(request: Request, console: Console, launchers: Launchers | None = None) -> int:
    """The exit code. Whatever is raised, the report folder and the job's summary have been written."""
    destination = _destination(request)
    folder = destination.report
    if holds_report(folder) and not destination.is_free():
        raise FolderBusy(f"another night is running in {destination.run}")
    _write_broken(folder, UNFINISHED)
    try:
        return _night(request, folder, console, launchers).exit_code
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
