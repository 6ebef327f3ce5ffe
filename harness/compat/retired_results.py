"""Released functions of the analysis and the report that the product no longer calls."""

from harness.analysis.judging import Judge
from harness.analysis.totals import differing
from harness.core.evidence import Sample
from harness.report.entry import CellView
from harness.store.records import Entry
from harness.store.run import RunFolder
from harness.verdict.floor import Floor


def floor_of(run: RunFolder, entry: Entry) -> Floor:
    manifest = run.manifest()
    baseline = manifest.baseline_of(entry)
    return Judge(run, manifest.rules).standard(baseline, run.cell(baseline.id).load()).floor


def flips_of(entry: CellView, baseline: CellView | None) -> list[tuple[str, Sample, Sample]]:
    return differing(baseline.evidence.samples, entry.evidence.samples) if baseline else []
