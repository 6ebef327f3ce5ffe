"""Runs `python -m benchmarks edits`."""

import sys

from benchmarks.__main__ import main

sys.exit(main(["edits", *sys.argv[1:]]))
