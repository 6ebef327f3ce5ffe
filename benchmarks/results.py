"""Stores each benchmark's figures, and writes docs/results.md from them."""

import json
import subprocess
import textwrap
from pathlib import Path

from benchmarks.table import Table
from harness.engine.build import find_build, hardware

# The modules, in the order of the page. Each has `measure(options)`.
BENCHMARKS = {
    "bugs": "benchmarks.bugs",
    "edits": "benchmarks.edits.run",
    "cell-map": "benchmarks.cell_map",
    "checkout": "benchmarks.checkout",
    "faults": "benchmarks.tracer.faults",
    "mutation": "benchmarks.mutation.run",
    "healthy": "benchmarks.tracer.healthy",
    "smallest": "benchmarks.tracer.smallest",
    "location": "benchmarks.tracer.location",
    "collapse": "benchmarks.collapse",
    "simulate": "benchmarks.simulate",
    "speed": "benchmarks.speed",
    "turns": "benchmarks.turns",
    "ratios": "benchmarks.ratios",
    "night": "benchmarks.night",
}
ROOT = Path(__file__).parents[1]
STORED = ROOT / "benchmarks" / "stored"
PAGE = ROOT / "docs" / "results.md"
INTRODUCTION = """# Results

`make results` writes this page from the benchmarks' stored output in `benchmarks/stored/`. `make bench ARGS=NAME`
measures one again, and prints its details. A section names the commit that it measured, and the command at that
commit. No figure comes from a GPU. Hosts with the same CPU differ in speed by 40% or more, so prefer ratios to times.
"""


def _commit() -> str:
    """Marks uncommitted changes, except for the output of earlier benchmarks."""
    commit = subprocess.check_output(["git", "describe", "--always"], cwd=ROOT, text=True).strip()
    changes = subprocess.run(["git", "diff", "--quiet", "HEAD", "--", ".", ":!benchmarks/stored"], cwd=ROOT)
    return f"{commit}-dirty" if changes.returncode else commit


def store(name: str, table: Table) -> None:
    record = {
        "title": table.title,
        "figures": table.figures,
        "method": " ".join(table.notes),
        "misses": table.misses,
        "command": f"make bench ARGS={name}",
        "hardware": hardware("cpu"),
        "vllm": find_build(None).version,
        "commit": _commit(),
    }
    (STORED / f"{name}.json").write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n")


def _section(record: dict) -> str:
    lines = [f"## {record['title']}", "", "| what | figure |", "|---|---|"]
    for what, figure in record["figures"].items():
        lines.append(f"| {what} | {figure} |")
    lines += ["", textwrap.fill(record["method"], 120, break_on_hyphens=False), ""]
    for miss in record["misses"]:
        lines += [f"Missed: {' '.join(miss.split())}", ""]
    lines.append("`{command}` at {commit}, with vLLM {vllm} on {hardware}.\n".format(**record))
    return "\n".join(lines)


def page() -> str:
    sections = [INTRODUCTION]
    unmeasured = []
    for name in BENCHMARKS:
        path = STORED / f"{name}.json"
        if path.exists():
            sections.append(_section(json.loads(path.read_text())))
        else:
            unmeasured.append(f"`{name}`")
    if unmeasured:
        sections.append(f"## Not measured\n\nThese benchmarks have no stored output: {', '.join(unmeasured)}.\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
