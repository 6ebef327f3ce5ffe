"""Installs another vLLM for a trial, and finds the part of the grid that it can run."""

import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from harness.config.grid import Grid
from harness.core.cell import Cell
from harness.engine.build import PACKAGE, find_build
from harness.engine.refusals import feature_refusal, refusal_before_launch
from harness.store.records import Entry
from harness.util.errors import UsageError
from harness.util.files import write_atomic
from harness.util.text import count

INSTALL_TIMEOUT_S = 3600
VERSION = re.compile(r"v?(\d+(\.\d+)+[a-z0-9.+]*)", re.IGNORECASE)
WHEEL_URL = re.compile(r"https://[^\s?#]+/(vllm-[^\s/?#]+\.whl)([?#]\S*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Requirement:
    """Only `label` is shown or stored: an address may hold a credential."""

    text: str
    label: str


def requirement_of(given: str) -> Requirement:
    given = given.strip()
    if version := VERSION.fullmatch(given):
        return Requirement(f"vllm=={version[1]}", f"vLLM {version[1]}")
    if wheel := WHEEL_URL.fullmatch(given):
        return Requirement(given, unquote(wheel[1]))
    path = Path(given).expanduser()
    if path.name.lower().startswith("vllm-") and path.suffix == ".whl" and path.is_file():
        return Requirement(str(path.absolute()), path.name)
    raise UsageError("--vllm takes a version such as 0.30.0, or the https address or the path of a vllm-*.whl")


def _commands(requirement: Requirement, python: Path) -> list[list[str]]:
    venv = str(python.parents[1])
    if uv := shutil.which("uv") or shutil.which(PACKAGE.parent / ".venv-uv/bin/uv"):
        pip = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", str(python)]
        return [[uv, "venv", "--quiet", "--python", sys.executable, venv], [*pip, requirement.text]]
    return [[sys.executable, "-m", "venv", venv], [str(python), "-m", "pip", "install", "--quiet", requirement.text]]


def install(requirement: Requirement, folder: Path, owner: str) -> Path:
    """Returns the Python of a new environment, which only the same `owner` gets again."""
    python = folder / "bin" / "python"
    owner_file = folder / "installed-for"
    if owner_file.is_file() and owner_file.read_text() == owner:
        return python
    shutil.rmtree(folder, ignore_errors=True)
    for command in _commands(requirement, python):
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=INSTALL_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            raise UsageError(f"{requirement.label} was not installed within {INSTALL_TIMEOUT_S} s") from None
        if done.returncode:
            output = re.sub(r"https://\S+", "<address>", done.stderr)
            raise UsageError(f"{requirement.label} could not be installed: {output[-1000:]}")
    write_atomic(owner_file, owner)
    return python


def _refusal(cell: Cell) -> str | None:
    """Says why the tried build cannot run a cell that the installed one can."""
    python_path = cell.env.get("PYTHONPATH")
    tried_build = find_build(cell.python, python_path)
    installed_build = find_build(None, python_path)
    if refusal_before_launch(cell, installed_build) or feature_refusal(cell, installed_build):
        return None
    return refusal_before_launch(cell, tried_build) or feature_refusal(cell, tried_build)


def runnable(grid: Grid) -> tuple[Grid, list[str]]:
    """Leaves out the cells that the tried build cannot run, and returns notes on them."""
    for group in grid.groups:
        if reason := _refusal(group.baseline.cell):
            raise UsageError(f"the baseline cannot run: {reason}")
    refusals = [reason for entry in grid.entries if not entry.canary and (reason := _refusal(entry.cell))]
    notes = []
    if refusals:
        notes.append(f"{count(len(refusals), 'cell')} left out. The first: {refusals[0]}")
    if any(entry.canary and _refusal(entry.cell) for entry in grid.entries):
        notes.append("No fault can be injected into this build, so the canary ran on the installed vLLM.")

    def kept(entries: Sequence[Entry]) -> tuple[Entry, ...]:
        can_run = []
        for entry in entries:
            if not _refusal(entry.cell):
                can_run.append(entry)
            elif entry.canary:
                overrides = tuple(line for line in entry.overrides if not line.startswith("engine.python="))
                can_run.append(replace(entry, cell=replace(entry.cell, python=None), overrides=overrides))
        return tuple(can_run)

    groups = tuple(replace(group, entries=kept(group.entries)) for group in grid.groups)
    return replace(grid, entries=kept(grid.entries), groups=groups), notes
