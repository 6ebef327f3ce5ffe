"""Runs `kvharness verify` on each edit of vLLM's source."""

import csv
import shlex
import tempfile
from pathlib import Path

from benchmarks.common import run_command
from benchmarks.edits.catalogue import EDITS
from benchmarks.edits.edit import Edit, write_edited_vllm
from benchmarks.table import Options, Table
from harness.util.errors import EXIT_REGRESSION, choose


def _verify(table: Table, edit: Edit, options: Options) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_edited_vllm(edit, Path(folder))
        words = ["verify", *shlex.split(edit.overrides), *options.overrides]
        words += [f"name={edit.name}", f"engine.env.PYTHONPATH={folder}"]
        seconds = run_command(table, options.folder, words, expected=EXIT_REGRESSION, name=edit.name)
    with (options.folder / "reports" / edit.name / "cells.csv").open(encoding="utf-8-sig", newline="") as file:
        for cell in csv.DictReader(file):
            table.rows.append([edit.name, cell["status"], f"{seconds:.0f}", cell["reason"]])


def measure(options: Options) -> Table:
    table = Table("Edits to vLLM's source", ["edit", "status", "seconds", "reason"])
    names = [choose("edit", name, EDITS) for name in options.names] or list(EDITS)[: options.sample]
    for name in names:
        _verify(table, EDITS[name], options)
    table.figures["Edits on which `verify` exits with 1"] = f"{len(names) - len(table.misses)} of {len(names)}"
    table.notes.append(
        "Each edit in `benchmarks/edits/` is one bug in graphs, async scheduling, several workers, a connector or a "
        "kind of cache. They were written with sight of the workload, so this is no rate for unseen bugs."
    )
    return table
