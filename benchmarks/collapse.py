"""Reproduces the gsm8k collapse of vllm#27547 with a model that a CPU can serve."""

from benchmarks.common import run_command
from benchmarks.table import Options, Table
from harness.analysis.judging import judge_run
from harness.store.run import RunFolder

COMMAND = ("reproduce", "kernel-block-size", "experiment=collapse")


def _add_scores(table: Table, run: RunFolder) -> None:
    for cell in judge_run(run).cells:
        if cell.is_baseline:
            continue
        side = "broken" if cell.cell.faulty else "fixed"
        table.rows.append([side, cell.verdict.status])
        if scores := cell.verdict.scores:
            table.figures[f"gsm8k, {side}"] = ", ".join(f"{score.score:.4f} {score.filter}" for score in scores)
        else:
            table.misses.append(f"the {side} side has no score")


def measure(options: Options) -> Table:
    table = Table("A collapse, reproduced", ["side", "status"])
    run_command(table, options.folder, [*COMMAND, *options.overrides])
    _add_scores(table, RunFolder(options.folder / "runs" / "collapse"))
    table.notes.append(
        f"`kvharness {' '.join(COMMAND)}` tells a kernel the wrong block size, with SmolLM2-1.7B-Instruct and "
        "64 questions."
    )
    return table
