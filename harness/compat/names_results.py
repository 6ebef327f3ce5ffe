"""Released names that their module no longer has. By today's module: the old name, and today's `module:name`."""

MOVED_NAMES: dict[str, dict[str, str]] = {
    "harness.analysis.judging": {
        "Standard": "harness.analysis.judging:JudgedBaseline",
        "floor_of": "harness.compat.retired_results:floor_of",
    },
    "harness.history.findings": {"Step": "harness.history.findings:Shift"},
    "harness.history.page": {"Row": "harness.history.page:SeriesRow"},
    "harness.report.entry": {"Entry": "harness.report.entry:CellView"},
    "harness.report.family": {"Family": "harness.report.family:CellGroup"},
    "harness.report.flips": {
        "KINDS": "harness.analysis.totals:KINDS",
        "flips_of": "harness.compat.retired_results:flips_of",
    },
    "harness.report.grid": {"Grid": "harness.report.grid:HeatMap"},
    "harness.report.plots": {
        "MAX_ROWS": "harness.report.plotted:MAX_ROWS",
        "INK": "harness.report.plotted:INK",
        "LINE_COLOURS": "harness.report.plotted:COLOURS",
        "STYLE": "harness.report.drawing:STYLE",
        "MAX_LINES": "harness.compat.retired_results:MAX_LINES",
        "LOOKS": "harness.compat.retired_results:LOOKS",
    },
    "harness.verdict.divergence": {"Yardstick": "harness.verdict.divergence:Thresholds"},
}
