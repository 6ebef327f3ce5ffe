"""Whether an engine can have the features that a cell asks for, and whether it really has them."""

from harness.core.cell import AUTO, Cell
from harness.core.evidence import Geometry
from harness.engine.build import Build


def feature_refusal(cell: Cell, build: Build) -> str | None:
    if cell.runner == "v1" and not (build.folder / "v1/worker/gpu_model_runner.py").exists():
        return f"vLLM {build.version} has no V1 runner"
    return None


def feature_mismatches(cell: Cell, geometry: Geometry | None) -> list[str]:
    used = geometry and geometry.runner
    if cell.runner in (AUTO, used):
        return []
    return [f"asked for runner={cell.runner}, but the engine used {used or 'one that it does not name'}"]
