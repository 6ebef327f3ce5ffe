from contextlib import nullcontext

import pytest

from benchmarks import healthy, timing
from tests.report_data import baseline, judged, run_of


@pytest.mark.parametrize("status", ["pass", "regression", "error", "inconclusive", "unsupported"])
def test_bench_healthy_takes_nothing_but_passes(monkeypatch, status):
    base = baseline()
    run = run_of(base, judged(base), judged(base, status, block_size=32))
    monkeypatch.setattr(healthy, "sweep", lambda overrides, launchers: run)
    assert healthy.main() == int(status != "pass")


@pytest.mark.parametrize(("ours", "exit_code"), [(105, 0), (120, 1), (80, 1)])
def test_bench_timing_goes_by_the_uncorrected_difference(monkeypatch, ours, exit_code):
    async def each_agrees_with_its_relay(*_):
        return [dict.fromkeys(timing.THEIR_NAMES, figure) for figure in (ours, ours, 100, 100)]

    monkeypatch.setattr(timing, "_both", each_agrees_with_its_relay)
    monkeypatch.setattr(timing, "_server", lambda *_: nullcontext())
    monkeypatch.setattr("sys.argv", ["timing", "platform=cpu", "dataset=builtin-word-problems"])
    assert timing.main() == exit_code
