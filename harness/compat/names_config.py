"""Released names that their module no longer has. By today's module: the old name, and today's `module:name`."""

MOVED_NAMES: dict[str, dict[str, str]] = {
    "harness.config.baselines": {"Family": "harness.config.baselines:BaselineGroup"},
    "harness.config.grid": {
        "ALL_KEYS": "harness.config.keys:ALL_KEYS",
        "LAUNCHER_KEYS": "harness.config.keys:LAUNCHER_KEYS",
        "LAUNCHER_PLUGINS": "harness.config.compose:LAUNCHER_PLUGINS",
        "MAX_EXPANSION": "harness.config.compose:MAX_EXPANSION",
        "Point": "harness.config.grid:GridPoint",
        "QUOTING": "harness.config.override_line:QUOTING",
    },
    "harness.config.keys": {"is_judged_alone": "harness.compat.retired_config:is_judged_alone"},
    "harness.config.known_failures": {"FORM": "harness.compat.retired_config:KNOWN_FAILURE_FORM"},
    "harness.config.override_line": {
        "SWEEP_FUNCTION": "harness.config.quoting:SWEEP_FUNCTION",
    },
    "harness.config.presets": {
        "HEADER": "harness.config.user_folder:HEADER",
        "OPEN_SECTIONS": "harness.config.keys:OPEN_SECTIONS",
        "UserSource": "harness.config.user_folder:UserSource",
        "searched_first": "harness.config.user_folder:searched_first",
    },
    "harness.config.reproduction": {"ONE_CELL": "harness.config.grid:ONE_CELL"},
    "harness.config.validate": {"DTYPES": "harness.config.keys:DTYPES", "MAX_COUNT": "harness.config.keys:MAX_COUNT"},
    "harness.core.serve_command": {"SECRET_NAME": "harness.util.credentials:SECRET_NAME"},
    "harness.util.credentials": {
        "MIN_UNMISTAKABLE_CHARS": "harness.compat.retired_config:MIN_UNMISTAKABLE_CHARS",
        "blank_unmistakable": "harness.compat.retired_config:blank_unmistakable",
    },
}
