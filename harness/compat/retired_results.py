"""Released names of the analysis and the report that the product no longer uses."""

from harness.analysis.judging import Judge
from harness.analysis.totals import differing
from harness.core.evidence import Sample
from harness.report.entry import CellView
from harness.store.records import Entry
from harness.store.run import RunFolder
from harness.verdict.floor import Floor

MAX_LINES = 9
LOOKS = {
    "baseline": ("D", "#1f2933"),
    "pass": ("o", "#1a7f5a"),
    "regression": ("X", "#b42318"),
    "expected": ("s", "#566372"),
    "inconclusive": ("^", "#a86b00"),
}


def floor_of(run: RunFolder, entry: Entry) -> Floor:
    manifest = run.manifest()
    baseline = manifest.baseline_of(entry)
    return Judge(run, manifest.rules).standard(baseline, run.cell(baseline.id).load()).floor


def flips_of(entry: CellView, baseline: CellView | None) -> list[tuple[str, Sample, Sample]]:
    return differing(baseline.evidence.samples, entry.evidence.samples) if baseline else []
