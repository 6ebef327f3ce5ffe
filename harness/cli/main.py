"""Runs the `kvharness` command. Each subcommand imports its heavy libraries only once it runs."""

import argparse
import signal
import sys
import traceback
from collections.abc import Sequence

from harness.api.arguments import is_bad_path
from harness.cli import commands  # noqa: F401 (Importing it registers them.)
from harness.cli.flags import PARSER
from harness.core.serve_command import refuse_typography
from harness.util.errors import EXIT_NO_VERDICT, EXIT_USAGE, UsageError, warn
from harness.util.text import printable

EXIT_INTERRUPTED = 130


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    args, unparsed = PARSER.parse_known_args(argv)
    if "overrides" in args:
        # Overrides may stand on both sides of a flag. An unknown flag is refused with them, and so
        # withdraws the command's earlier report.
        args.overrides += unparsed
    elif unparsed:
        refuse_typography(" ".join(unparsed), "the command")
        PARSER.error(printable(f"unrecognized arguments: {' '.join(unparsed)}"))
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
