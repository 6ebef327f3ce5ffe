"""Say what this machine can run, what is missing, and how to get it."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from harness.cli.flags import show
from harness.util.errors import EXIT_OK, UsageError

RESULTS = Path("reports", "self-test.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--python", metavar="PATH", help="examine the engine of this Python, as in engine.python")
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    add = parser.add_argument_group("the self-test").add_argument
    add("--self-test", action="store_true", help="serve a healthy and a broken tracer on each backend; no download")
    add("--backend", metavar="A,B", help="only these, each of which then has to run")
    add("--platform", choices=("cpu", "gpu"), type=str.lower, help="default: gpu, if there is one")
    add("--out", type=Path, metavar="FILE", help=f"for the results (default: {RESULTS})")


def _self_test(args: argparse.Namespace) -> int:
    from harness.doctor.self_test import self_test

    def say(line: str) -> None:
        if not args.json:
            show(line)

    out = (args.out or RESULTS).expanduser()
    backends = (args.backend or "").replace(",", " ").split()
    test = self_test(out, backends, args.platform, args.python, say)
    say(f"Self-test: {test.status}: {test.reason}")
    say(f"Results: {out}")
    if args.json:
        print(json.dumps(asdict(test)))
    return test.exit_code


def run(args: argparse.Namespace) -> int:
    if args.self_test:
        return _self_test(args)
    if args.backend or args.platform or args.out:
        raise UsageError("--backend, --platform and --out go with --self-test")

    from harness.doctor.machine import examine

    examination = examine(args.python)
    if args.json:
        print(json.dumps(asdict(examination)))
        return EXIT_OK
    for finding in examination.findings:
        show(f"{finding.state:<8} {finding.name:<9} {finding.detail}")
        if finding.fix:
            show(f"{'':<18} -> {finding.fix}")
    possible = [name for name, can_run in examination.can_run.items() if can_run]
    impossible = [name for name, can_run in examination.can_run.items() if not can_run]
    show()
    show("Can run:    " + (", ".join(possible) or "nothing"))
    show("Cannot run: " + (", ".join(impossible) or "nothing"))
    return EXIT_OK
