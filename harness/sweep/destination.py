"""The folders that a command is about, so that no earlier verdict outlives its start or its refusal."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from harness.config.compose import sweep_config
from harness.config.extensions import yaml_files
from harness.config.grid import Grid, expand
from harness.config.schema import SweepConfig
from harness.report.unfinished import HEADLINE, holds_report, holds_verdict, write_placeholder
from harness.util.credentials import blank
from harness.util.errors import EXIT_NO_VERDICT, EXIT_USAGE, UsageError
from harness.util.files import read_text
from harness.util.installation import CONF
from harness.util.lock import FolderBusy, is_locked
from harness.util.text import shell

FOLDER_KEYS = ("name", "reports_dir", "runs_dir")
PRESET_FOLDER_KEY = re.compile(rf"^({'|'.join(FOLDER_KEYS)}):[ \t]*(\S.*?)(?:[ \t]+#.*)?[ \t]*$", re.I | re.M)


@dataclass(frozen=True)
class Destination:
    run: Path
    report: Path

    @classmethod
    def of(cls, config: SweepConfig) -> "Destination":
        run = Path(config.runs_dir, config.name).expanduser()
        report = Path(config.reports_dir, config.name).expanduser()
        return cls(run, report)

    def is_free(self) -> bool:
        """False while a sweep is writing to the run: the report is then that sweep's."""
        return not is_locked(self.run)

    def write_no_verdict(self, headline: str, exit_code: int = EXIT_NO_VERDICT) -> None:
        rebuild = shell(["kvharness", "report", str(self.run.absolute()), "--out", str(self.report.absolute())])
        advice = f"This rebuilds the report of what is stored: {rebuild}"
        write_placeholder(self.report, blank(headline), advice, exit_code, {"name": self.run.name})

    def write_failure(self, error: BaseException) -> None:
        """Raises no OSError: the user has to see `error` itself."""
        with suppress(OSError):
            if isinstance(error, UsageError):
                self.write_no_verdict(f"No verdict: the last command was refused: {error}", EXIT_USAGE)
            elif isinstance(error, KeyboardInterrupt):
                self.write_no_verdict("No verdict: the last command was interrupted. Running it again carries on")
            else:
                self.write_no_verdict(f"No verdict: the last command failed: {type(error).__name__}: {error}")

    def withdraw(self, error: BaseException) -> None:
        """A refusal replaces an earlier report, and creates no folder where there was none."""
        if holds_report(self.report) and self.is_free():
            self.write_failure(error)


@contextmanager
def report_withdrawn(destination: Destination, headline: str = HEADLINE) -> Iterator[None]:
    """Until the body writes a report, an earlier one gives way to `headline`, and after a failure to its cause."""
    had_report = holds_report(destination.report)
    if had_report and destination.is_free():
        destination.write_no_verdict(headline)
    try:
        yield
    except FolderBusy:
        raise
    except BaseException as error:
        is_ours = had_report or holds_report(destination.report)
        if is_ours and not holds_verdict(destination.report) and destination.is_free():
            destination.write_failure(error)
        raise


def _key(line: str) -> str:
    return line.partition("=")[0].strip().lstrip("+").lower()


def _preset_folder_lines(lines: Sequence[str], config_dir: Path | None) -> list[str]:
    """The folder keys of a preset, taken from its text: the file may no longer parse."""
    chosen = [line.partition("=")[2] for line in lines if _key(line) == "experiment"]
    if not chosen:
        return []
    wanted = Path(chosen[-1].strip("'\" ")).stem.lower()
    folders = [config_dir.expanduser(), CONF] if config_dir else [CONF]
    with suppress(UsageError, OSError):
        for name, path in yaml_files("experiment", folders).items():
            if name.lower() == wanted:
                return [f"{key}={value}" for key, value in PRESET_FOLDER_KEY.findall(read_text(path))]
    return []


def folder_config(lines: Sequence[str], config_dir: Path | None) -> SweepConfig | None:
    """A config with the name and folders of overrides that cannot be expanded as a whole."""
    typed = [line for line in lines if _key(line) in FOLDER_KEYS]
    preset = [line for line in lines if _key(line) == "experiment"]
    without_preset = [*_preset_folder_lines(lines, config_dir), *typed]
    attempts = [
        ([*preset, *typed], config_dir),
        (without_preset, None),
        ([line for line in without_preset if _key(line) != "runs_dir"], None),
    ]
    for attempt, folder in attempts:
        with suppress(UsageError):
            return sweep_config(attempt, folder)
    return None


def withdraw_refused(lines: Sequence[str], config_dir: Path | None, error: BaseException) -> None:
    config = folder_config(lines, config_dir)
    if config and _names_one_folder(config):
        with suppress(RuntimeError):  # An unknown ~user, who has no report either.
            Destination.of(config).withdraw(error)


def _names_one_folder(config: SweepConfig) -> bool:
    return config.name not in ("", ".", "..") and "/" not in config.name


def expand_for_sweep(lines: Sequence[str], config_dir: Path | None = None) -> Grid:
    """`expand`, for overrides that are to be run: a refusal reaches their report."""
    try:
        grid = expand(lines, config_dir)
    except BaseException as error:
        withdraw_refused(lines, config_dir, error)
        raise
    return grid
