"""What a night's grid asks for and no engine ran. An `unsupported` cell fails nothing, so it could hide that."""

from typing import TYPE_CHECKING

from harness.engine.build import find_build
from harness.engine.refusals import machine_lack

if TYPE_CHECKING:
    from harness.analysis.judged_run import JudgedCell, JudgedRun

REQUIRED_AXES = ("model", "backend", "allocator", "runner")


def lacks_its_machine(cell: "JudgedCell") -> bool:
    """Such as a package or a second GPU. If the cell passed before, it is the machine that has changed."""
    if cell.result.state != "unsupported":
        return False
    build = find_build(cell.cell.python, cell.cell.env.get("PYTHONPATH"))
    return cell.result.reason == machine_lack(cell.cell, build)


def untested(run: "JudgedRun") -> str | None:
    """Single combinations may be refused by design. A whole model, backend, allocator or runner may not."""
    cells = [cell for cell in run.cells if not cell.is_baseline]
    launched = [cell.cell for cell in cells if cell.result.state != "unsupported"]
    for cell in cells:
        if cell.result.state != "unsupported" or cell.known_failure:
            continue
        if lacks_its_machine(cell):
            return f"{cell.id} cannot run on this machine: {cell.result.reason}"
        for axis in REQUIRED_AXES:
            value = getattr(cell.cell, axis)
            if not any(getattr(other, axis) == value for other in launched):
                return f"No cell with {axis}={value} could run. {cell.id}: {cell.result.reason}"
    return None
