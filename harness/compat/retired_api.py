"""Released functions that the commands no longer use."""

import argparse

from harness.api.arguments import verdict_rules
from harness.api.verdicts import verdict_result
from harness.cli.verdict_options import print_verdicts
from harness.verdict.records import Rules, Verdict


def rules_of(args: argparse.Namespace) -> Rules:
    return verdict_rules(args.margin, args.require)


def announce(verdicts: dict[str, Verdict], as_json: bool, **lists: list[str]) -> int:
    result = verdict_result(verdicts, **lists)
    print_verdicts(result, as_json)
    return result.exit_code
