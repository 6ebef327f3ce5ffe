"""Released names that their module no longer has. By today's module: the old name, and today's `module:name`."""

MOVED_NAMES: dict[str, dict[str, str]] = {
    "harness.config.baselines": {"Family": "harness.config.baselines:BaselineGroup"},
    "harness.config.grid": {"Point": "harness.config.grid:GridPoint"},
}
