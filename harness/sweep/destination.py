"""Finds the folders of a command, so that no earlier verdict outlives its start or its refusal."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from harness.config.compose import sweep_config
from harness.config.extensions import yaml_files
from harness.config.schema import SweepConfig
from harness.report.unfinished import holds_report, holds_verdict, refuse_foreign_files, write_placeholder
from harness.util.errors import EXIT_NO_VERDICT, EXIT_USAGE, UsageError
from harness.util.files import read_text
from harness.util.installation import CONF
from harness.util.lock import FolderBusy, is_locked
from harness.util.text import shell

UNFINISHED = "the sweep has not finished. The same command carries on"
FOLDER_KEYS = ("name", "reports_dir", "runs_dir")
PRESET_FOLDER_KEY = re.compile(rf"^({'|'.join(FOLDER_KEYS)}):[ \t]*(\S.*?)(?:[ \t]+#.*)?[ \t]*$", re.I | re.M)


@dataclass(frozen=True)
class Destination:
    run: Path
    report: Path

    @classmethod
    def of(cls, config: SweepConfig) -> Self:
        run = Path(config.runs_dir, config.name).expanduser()
        report = Path(config.reports_dir, config.name).expanduser()
        return cls(run, report)

    def write_no_verdict(self, cause: str = UNFINISHED, exit_code: int = EXIT_NO_VERDICT) -> None:
        """Puts a placeholder in the report's place."""
        command = ["kvharness", "report", self.run.absolute(), "--out", self.report.absolute()]
        rebuild = shell([str(word) for word in command])
        advice = f"This rebuilds the report of what is stored: {rebuild}"
        write_placeholder(self.report, f"No verdict: {cause}", advice, exit_code, {"name": self.run.name})

    def withdraw(self, cause: str = UNFINISHED, exit_code: int = EXIT_NO_VERDICT) -> None:
        """Replaces an earlier report, if there is one and no running sweep owns it."""
        if holds_report(self.report) and not is_locked(self.run):
            self.write_no_verdict(cause, exit_code)

    def withdraw_after(self, error: BaseException) -> None:
        with suppress(OSError):  # The user has to see `error` itself.
            if isinstance(error, UsageError):
                self.withdraw(f"the last command was refused: {error}", EXIT_USAGE)
            elif isinstance(error, KeyboardInterrupt):
                self.withdraw("the last command was interrupted. Running it again carries on")
            else:
                self.withdraw(f"the last command failed: {type(error).__name__}: {error}")

    @contextmanager
    def rewriting(self, cause: str = UNFINISHED) -> Iterator[None]:
        """Withdraws the earlier report. If the body writes no new one, the placeholder says why."""
        self.withdraw(cause)
        try:
            refuse_foreign_files(self.report)
            yield
        except FolderBusy:
            raise
        except BaseException as error:
            if not holds_verdict(self.report):
                self.withdraw_after(error)
            raise


def _key(line: str) -> str:
    return line.partition("=")[0].strip().lstrip("+").lower()


def _preset_folder_lines(preset_line: str, config_dir: Path | None) -> list[str]:
    """Takes the folder keys of a preset from its text, since the file may no longer parse."""
    wanted = Path(preset_line.partition("=")[2].strip("'\" ")).stem.lower()
    folders = [config_dir.expanduser(), CONF] if config_dir else [CONF]
    for name, path in yaml_files("experiment", folders).items():
        if name.lower() == wanted:
            return [f"{key}={value}" for key, value in PRESET_FOLDER_KEY.findall(read_text(path))]
    return []


def find_destination(lines: Sequence[str], config_dir: Path | None) -> Destination | None:
    """Finds the folders of overrides that were refused, or None if they name none for sure."""
    typed = [line for line in lines if _key(line) in FOLDER_KEYS]
    preset = [line for line in lines if _key(line) == "experiment"][-1:]
    try:
        config = sweep_config([*preset, *typed], config_dir)
    except UsageError:
        try:
            if preset:
                typed = [*_preset_folder_lines(preset[0], config_dir), *typed]
            if preset and "name" not in map(_key, typed):
                return None  # The default name would be a guess, and that report another run's.
            config = sweep_config(typed, None)
        except (UsageError, OSError):
            return None
    if config.name in ("", ".", "..") or "/" in config.name:
        return None
    with suppress(RuntimeError):  # An unknown ~user has no report either.
        return Destination.of(config)
    return None
