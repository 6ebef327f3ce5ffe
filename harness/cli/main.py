"""Runs the `kvharness` command. Each subcommand imports its heavy libraries only once it runs."""

import argparse
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from harness.api.arguments import is_bad_path
from harness.core.serve_command import refuse_typography
from harness.util.errors import EXIT_NO_VERDICT, EXIT_USAGE, UsageError, warn
from harness.util.text import printable

COMMANDS = (
    *("verify", "sweep", "report", "compare", "check", "tracer"),
    *("reproduce", "diagnose", "plan", "history", "nightly", "doctor"),
)
EXIT_INTERRUPTED = 130


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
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

    args, unparsed = parser.parse_known_args(argv)
    if "overrides" in args:
        # Overrides may stand on both sides of a flag. An unknown flag is refused with them, and so
        # withdraws the command's earlier report.
        args.overrides += unparsed
    elif unparsed:
        refuse_typography(" ".join(unparsed), "the command")
        parser.error(printable(f"unrecognized arguments: {' '.join(unparsed)}"))
    return args


def main(argv: Sequence[str] | None = None) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        args = parse(argv)
        return args.run(args)
    except UsageError as error:
        warn(error)
        return EXIT_USAGE
    except OSError as error:
        warn(error)
        return EXIT_USAGE if is_bad_path(error) else EXIT_NO_VERDICT
    except KeyboardInterrupt:
        warn("interrupted. Finished cells are stored, and the same command carries on.")
        return EXIT_INTERRUPTED
    except Exception:  # Python's own exit code, 1, would read as a regression.
        print(printable(traceback.format_exc()), file=sys.stderr)
        return EXIT_NO_VERDICT
