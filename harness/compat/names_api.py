"""Released names that their module no longer has. By today's module: the old name, and today's `module:name`."""

MOVED_NAMES: dict[str, dict[str, str]] = {
    "harness.cli.check": {"MAX_NUMBER": "harness.api.check:MAX_NUMBER"},
    "harness.cli.plan": {"SHOWN_LENGTHS": "harness.api.plan:SHOWN_LENGTHS"},
    "harness.cli.verdict_options": {
        "announce": "harness.compat.retired_api:announce",
        "rules_of": "harness.compat.retired_api:rules_of",
    },
}
