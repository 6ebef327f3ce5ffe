"""Which stored results may stand for a new measurement, beyond what their folder's name already says."""

from pathlib import Path

from harness.core.cell import Cell, Result
from harness.store.records import Entry
from harness.store.run import NOT_RUN, CellFolder, RunFolder
from harness.util.errors import UsageError


def stored_result(folder: CellFolder) -> Result:
    try:
        return folder.load()
    except UsageError:  # A damaged cell is measured again.
        return NOT_RUN


def _cached_revision(cell: Cell) -> str | None:
    """The commit that the hub's local cache now holds under the model's name."""
    if Path(cell.model).is_absolute() or any(arg.startswith("--revision") for arg in cell.args):
        return None
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(cell.model, "config.json")
    return Path(config).parent.name if isinstance(config, str) else None


def is_current(cell: Cell, result: Result) -> bool:
    """Not an error, nor a refusal that took no launch and may have been for want of a GPU, nor an older model."""
    if result.state != "measured":
        return result.state == "unsupported" and result.seconds > 0
    geometry = result.evidence.geometry
    if not (geometry and geometry.model_revision):
        return True
    return _cached_revision(cell) in (None, geometry.model_revision)


def borrow_baseline(run: RunFolder, entry: Entry) -> None:
    """Copies this very baseline, and its references, from a run beside this one."""
    if stored_result(run.cell(entry.id)).state == "measured":
        return
    for other in map(RunFolder, sorted(run.path.parent.iterdir(), reverse=True)):
        baseline = stored_result(other.cell(entry.id))
        if baseline.state == "measured" and is_current(entry.cell, baseline):
            for name in filter(None, (entry.floor_id, entry.transformers_id)):
                if stored_result(other.reference(name)).state == "measured":
                    run.reference(name).copy_from(other.reference(name))
            if entry.traced and stored_result(other.cell(entry.id).tracer).state == "measured":
                run.cell(entry.id).tracer.copy_from(other.cell(entry.id).tracer)
            run.cell(entry.id).copy_from(other.cell(entry.id))
            return
