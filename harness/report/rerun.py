"""The command that measures one cell again, and leaves the run that it came from as it is."""

import re
from collections.abc import Sequence

from harness.core.settings import TRACER
from harness.util.text import shell

MAX_NAME_CHARS = 100
REPLACED_KEYS = ("name", "remeasure")


def rerun_name(run_name: str) -> str:
    """`night` gives `night-rerun`, which gives `night-rerun-2`. It is never the run's own name."""
    stem = run_name or "cell"
    suffix = "-rerun"
    if earlier := re.fullmatch(r"(.+)-rerun(?:-([0-9]{1,6}))?", run_name):
        stem = earlier[1]
        suffix = f"-rerun-{int(earlier[2] or 1) + 1}"
    return stem[: MAX_NAME_CHARS - len(suffix)] + suffix


def rerun_command(overrides: Sequence[str], run_name: str) -> str:
    kept = [line for line in overrides if key_of(line) not in REPLACED_KEYS]
    if f"dataset={TRACER}" in kept:
        kept.remove(f"dataset={TRACER}")
        return shell(["kvharness", "verify", *kept, f"name={rerun_name(run_name)}"])
    return shell(["kvharness", "sweep", *kept, f"name={rerun_name(run_name)}", "remeasure=true"])


def key_of(override: str) -> str:
    return override.partition("=")[0].strip().lstrip("+~").lower()
