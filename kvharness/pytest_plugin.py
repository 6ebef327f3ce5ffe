"""The `assert_sweep_passes` fixture. It has no hooks, and imports the harness only for a test that asks for it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

import kvharness


@pytest.fixture
def assert_sweep_passes(tmp_path: Path) -> Callable[..., "kvharness.Result"]:
    """Call it as `kvharness.sweep`. It fails the test, with the evidence, unless every cell passes."""
    from harness.api.overrides import override_lines

    folder = tmp_path.parent / "kvharness"  # One for the session, so that its tests share their baselines.
    defaults = override_lines({"name": tmp_path.name, "runs_dir": folder / "runs", "reports_dir": folder / "reports"})

    def sweep_and_assert(*overrides: str, **keys: Any) -> "kvharness.Result":
        __tracebackhide__ = True
        result = kvharness.sweep(*defaults, *overrides, **keys)
        result.assert_passed()
        return result

    return sweep_and_assert
