"""Times whole commands, and a script that does a sweep's work without kvharness."""

import tempfile
from pathlib import Path

from benchmarks.by_hand import run_by_hand
from benchmarks.common import run_command
from benchmarks.table import Options, Table
from harness.analysis.judging import judge_run
from harness.config.grid import expand
from harness.store.run import RunFolder
from harness.util.errors import choose

CASES = ("verify", "sweep", "script")
MAX_VERIFY_S = 300
MAX_SHARE_OF_SCRIPT = 0.4
SCRIPT_GRID = ("dataset=gsm8k", "padding=none")


def _against_the_script(table: Table, folder: Path, overrides: list[str]) -> None:
    ours_s = run_command(table, folder, ["sweep", *overrides])
    run = judge_run(RunFolder(folder / "runs" / "default"))
    cells = [cell for cell in run.cells if cell.result.state == "measured"]
    seconds, answers = run_by_hand(expand(overrides).config, cells, folder)
    table.rows += [[tool, spent] for tool, spent in seconds.items()]

    for cell, by_hand in zip(cells, answers, strict=True):
        our_texts = {sample.prompt_hash: sample.completion.text for sample in cell.result.evidence.samples}
        if any(our_texts.get(sample.prompt_hash) != sample.completion.text for sample in by_hand.samples):
            table.misses.append(f"{cell.id} answered the script differently")

    share = ours_s / seconds.total()
    table.figures["A sweep's time, as a share of a script's"] = f"{share:.2f}: {ours_s:.0f} s for {seconds.total()} s"
    if share > MAX_SHARE_OF_SCRIPT:
        table.misses.append(f"the share should be {MAX_SHARE_OF_SCRIPT} or less")


def measure(options: Options) -> Table:
    table = Table("The harness's own speed", ["the script's tool", "seconds"])
    for picked in options.names or CASES:
        case = choose("the case", picked, CASES)
        with tempfile.TemporaryDirectory() as folder:
            if case == "script":
                _against_the_script(table, Path(folder), [*SCRIPT_GRID, *options.overrides])
                continue
            seconds = run_command(table, Path(folder), [case, *options.overrides])
        table.figures[f"The default `{case}`"] = f"{seconds:.0f} s"
        if case == "verify" and seconds > MAX_VERIFY_S:
            table.misses.append(f"`verify` should take {MAX_VERIFY_S} s or less")
    table.notes.append(
        "Commands are timed whole, once, from an empty folder, with SmolLM2-135M-Instruct. The script runs "
        f"`vllm serve`, `lm_eval` and `vllm bench serve` for the engines of `kvharness sweep {' '.join(SCRIPT_GRID)}`, "
        "with the same questions and concurrency. It has no tracer and no noise floor, and times each engine alone."
    )
    return table
