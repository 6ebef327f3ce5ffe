"""The `kvharness` command. Each subcommand imports its heavy libraries only once it runs."""

import argparse
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from harness.api.arguments import is_bad_path
from harness.util.errors import EXIT_NO_VERDICT, EXIT_USAGE, UsageError

COMMANDS = (
    *("verify", "sweep", "report", "compare", "check", "tracer"),
    *("reproduce", "diagnose", "plan", "history", "nightly", "doctor"),
)
EXIT_INTERRUPTED = 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvharness",
        description="Accuracy-regression benchmarking for vLLM's paged KV cache.",
        epilog="Exit codes: 0 nothing wrong, 1 a regression, 2 bad usage or input, 3 no verdict.",
    )
    parser.add_argument("--version", action="version", version=version("kvharness"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name in COMMANDS:
        module = import_module(f"harness.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    args, unparsed = parser.parse_known_args(argv)
    if hasattr(args, "overrides"):  # They may stand on both sides of a flag. An unknown flag is refused with them.
        args.overrides += unparsed
    elif unparsed:
        parser.error(f"unrecognized arguments: {' '.join(unparsed)}")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return args.run(args)
    except UsageError as error:
        print(f"kvharness: {error}", file=sys.stderr)
        return EXIT_USAGE
    except OSError as error:
        print(f"kvharness: {error}", file=sys.stderr)
        return EXIT_USAGE if is_bad_path(error) else EXIT_NO_VERDICT
    except KeyboardInterrupt:
        print("kvharness: interrupted. Finished cells are stored, and the same command carries on.", file=sys.stderr)
        return EXIT_INTERRUPTED
    except Exception:  # Python's own exit code, 1, would read as a regression.
        traceback.print_exc()
        return EXIT_NO_VERDICT
