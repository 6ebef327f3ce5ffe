"""Say what this machine can run, what is missing, and how to get it."""

import argparse
import json
from dataclasses import asdict

from harness.util.errors import EXIT_OK


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--python", metavar="PATH", help="examine the engine of this Python, as in engine.python")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    from harness.machine.doctor import examine

    examination = examine(args.python)
    if args.json:
        print(json.dumps(asdict(examination)))
        return EXIT_OK
    for finding in examination.findings:
        print(f"{finding.state:<8} {finding.name:<9} {finding.detail}")
        if finding.fix:
            print(f"{'':<18} -> {finding.fix}")
    possible = [name for name, can_run in examination.can_run.items() if can_run]
    impossible = [name for name, can_run in examination.can_run.items() if not can_run]
    print()
    print("Can run:   ", ", ".join(possible) or "nothing")
    print("Cannot run:", ", ".join(impossible) or "nothing")
    return EXIT_OK
