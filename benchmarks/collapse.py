"""Reproduces the gsm8k collapse of vllm#27547 with a model that a CPU can serve."""

from benchmarks.common import run_command
from benchmarks.table import Options, Table
from harness.analysis.judging import judge_run
from harness.store.run import RunFolder

COMMAND = ("reproduce", "kernel-block-size", "experiment=collapse")


def measure(options: Options) -> Table:
    table = Table("A collapse, reproduced", ["side", "status"])
    run_command(table, options.folder, [*COMMAND, *options.overrides])
    for cell in judge_run(RunFolder(options.folder / "runs" / "collapse")).cells:
        if cell.is_baseline or not cell.verdict.comparisons:
            continue
        side = "broken" if cell.cell.faulty else "fixed"
        scores = cell.verdict.comparisons[0].scores
        table.rows.append([side, cell.verdict.status])
        table.figures[f"gsm8k, {side}"] = ", ".join(f"{score.score:.4f} {score.filter}" for score in scores)
    table.notes.append(
        f"`kvharness {' '.join(COMMAND)}` tells a kernel the wrong block size, with SmolLM2-1.7B-Instruct and "
        "64 questions."
    )
    return table
