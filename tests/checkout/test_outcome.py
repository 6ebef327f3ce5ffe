"""A failure is held against the base's."""

from types import SimpleNamespace

import pytest

from harness.checkout.outcome import finding_of


def cell(status, requests=None, excused=False, reason=""):
    broken = status in ("regression", "error")
    result = SimpleNamespace(reason=reason, trace=requests and SimpleNamespace(requests=requests))
    return SimpleNamespace(
        verdict=SimpleNamespace(status=status), broken=broken, excused=excused, result=result, tracer=result
    )


@pytest.mark.parametrize(
    ("tree", "base", "finding"),
    [
        (cell("regression", 10), cell("inconclusive", 40), "new failure"),
        (cell("regression", 10), None, "new failure"),
        (cell("regression", 10), cell("regression", 10), "already there"),
        (cell("regression", 10), cell("regression", 30), "new failure"),
        (cell("regression", 90), cell("regression", 90, excused=True), "new failure"),
        (cell("regression", 90, excused=True), cell("pass", 90), "new failure"),
        (cell("regression", 90, excused=True), cell("regression", 90, excused=True), "known failure"),
        (cell("error", reason="no X in /0af3/a.py:7"), cell("error", reason="no X in /b1c2/a.py:9"), "already there"),
        (cell("error", reason="no X"), cell("error", reason="no Y"), "new failure"),
        (cell("unsupported"), cell("pass", 90), "new failure"),
        (cell("unsupported"), cell("unsupported"), "cannot run"),
        (cell("inconclusive", 90), cell("pass", 90), "no verdict"),
    ],
)
def test_a_failure_is_new_unless_the_base_has_the_same(tree, base, finding):
    assert finding_of(tree, base) == finding
