"""Measures which lines of the installed vLLM each cell of `verify --checkout` runs, and writes the shipped map.

Each cell's lines are kept in the output folder. So after a first whole run, naming cells measures only those again.
"""

import pickle

from benchmarks.table import Options, Table
from harness.analysis.judging import tracer_comparison
from harness.checkout.cell_map import MAP_FILE, CellMap, MeasuredCell
from harness.checkout.cells import CELLS, overrides_of
from harness.checks.tracer import run_tracer
from harness.config.grid import expand
from harness.config.known_failures import BUILTIN, read_known_failures
from harness.engine.build import find_build
from harness.engine.launchers import Launchers
from harness.engine.server import Timeouts
from harness.store.run import CellFolder
from harness.util.errors import choose


def _measure_cell(name: str, launchers: Launchers, options: Options, table: Table) -> None:
    grid = expand(["platform=cpu", *overrides_of(CELLS[name])], verify=True)
    cell = grid.entries[0].cell
    folder = CellFolder(options.folder / name)
    folder.begin(cell)
    listed = [known.failure for known in read_known_failures(BUILTIN) if known.matches(cell)]
    result = run_tracer(cell, grid.config.tracer, launchers, folder, Timeouts(), lambda _: None, False, listed)
    folder.save(result)
    verdict = tracer_comparison(result)
    is_known = verdict.status != "pass" and any(failure.explains(result) for failure in listed)
    table.rows.append([name, verdict.status, f"{result.seconds:.0f}", verdict.reason])
    print(*table.rows[-1], flush=True)
    if verdict.status == "pass" or is_known:
        measured = MeasuredCell(name, round(result.seconds), is_known)
        (folder.path / "lines.pickle").write_bytes(pickle.dumps((measured, launchers.lines.ran)))
    else:
        table.misses.append(f"{name} does not pass on the installed vLLM")


def measure(options: Options) -> Table:
    table = Table("The cells of `verify --checkout`", ["cell", "status", "seconds", "reason"])
    build = find_build(None)
    with Launchers() as launchers:
        launchers.lines.paths = [build.folder]
        for name in options.names or CELLS:
            _measure_cell(choose("cell", name, CELLS), launchers, options, table)

    kept = [options.folder / name / "lines.pickle" for name in CELLS]
    if not all(path.exists() for path in kept):
        table.misses.append("the map is not written until every cell has been measured")
        return table
    cell_map = CellMap.measured(build, dict(pickle.loads(path.read_bytes()) for path in kept))
    cell_map.save()
    functions = sum(map(len, cell_map.files.values()))
    table.figures["Functions of vLLM that some cell runs"] = f"{functions:,} in {len(cell_map.files):,} files"
    table.figures["The map"] = f"{len(CELLS)} cells, {MAP_FILE.stat().st_size / 1024:.0f} KiB"
    table.notes.append("A function counts if it ran in checked steps, or at start-up if no step ever runs it.")
    return table
