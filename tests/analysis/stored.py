"""Builds stored runs from the answers in the fixture of format 2."""

from dataclasses import replace

from harness.core.cell import Result
from harness.store.records import Entry
from harness.store.run import RunFolder
from tests.conftest import FIXTURES

FIXTURE = RunFolder(FIXTURES / "format-2")
MANIFEST = FIXTURE.manifest()
BASELINE_ENTRY, ENTRY, BROKEN_ENTRY = MANIFEST.entries
HEALTHY = FIXTURE.cell(ENTRY.id).load()
BROKEN = FIXTURE.cell(BROKEN_ENTRY.id).load()
RIGHT = FIXTURE.tracer(ENTRY).load()
WRONG = FIXTURE.tracer(BROKEN_ENTRY).load()
REFUSED = Result("unsupported", "its pages cannot be padded")
CRASH = Result("error", "the server exited", log_tail="IndexError: 7", crashes=2, seconds=1)


def swept(result=HEALTHY, tracer=RIGHT, entry=None, **axes):
    """Describes a cell of a sweep, for `store`. `entry` holds further fields of its entry."""
    made = replace(ENTRY, cell=replace(ENTRY.cell, **axes), traced=tracer is not None, **entry or {})
    return made, result, tracer


def verified(tracer=RIGHT, entry=None, **axes):
    """Describes a cell that has only its tracer, for `store`."""
    return Entry("", replace(ENTRY.cell, **axes), **entry or {}), tracer, None


def store(path, *cells, baseline_tracer=RIGHT, baseline_entry=None, **fields):
    """Stores a run of these cells, and of their baseline if they need one. `fields` are the manifest's."""
    run = RunFolder(path)
    entries = []
    if any(entry.checks.evaluation for entry, _, _ in cells):
        entries.append(replace(BASELINE_ENTRY, **baseline_entry or {}))
        run.save_question_set(ENTRY.exam_id, FIXTURE.question_set(ENTRY.exam_id))
        run.cell(BASELINE_ENTRY.id).copy_from(FIXTURE.cell(BASELINE_ENTRY.id))
        run.tracer(BASELINE_ENTRY).save(baseline_tracer)
        run.reference(BASELINE_ENTRY.floor_id).copy_from(FIXTURE.reference(BASELINE_ENTRY.floor_id))
    for number, (entry, result, tracer) in enumerate(cells):
        entries.append(replace(entry, id=f"cell-{number}"))
        folder = run.cell(entries[-1].id)
        folder.begin(entry.cell)
        folder.save(result)
        if tracer:
            folder.tracer.save(tracer)
    run.save_manifest(replace(MANIFEST, entries=tuple(entries), **fields))
    return run
