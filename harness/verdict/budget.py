"""How a sweep's false-alarm rate is shared out. By Bonferroni the shares hold together under any dependence."""

from harness.verdict.records import Rules

SHARES = {"accuracy": 0.83, "early accuracy": 0.10, "peak": 0.03, "shift": 0.01, "text": 0.01, "speed": 0.02}


def alpha(rules: Rules, test: str, tests: int = 1) -> float:
    """The level of each of `tests` tests of one kind within one comparison."""
    return rules.false_alarm_rate * SHARES[test] / rules.comparisons / max(tests, 1)
