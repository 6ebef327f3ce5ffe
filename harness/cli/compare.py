"""Judge one stored run against another, or two outputs of lm-eval --log_samples, question by question."""

import argparse
from pathlib import Path

from harness.cli.verdict_options import add_verdict_options, announce, rules_of
from harness.util.errors import UsageError
from harness.verdict.records import Rules


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", type=Path, metavar="BASE")
    parser.add_argument("new", type=Path, metavar="NEW")
    add_verdict_options(parser)


def _compare_runs(args: argparse.Namespace, rules: Rules) -> int:
    from harness.store.run import RunFolder

    runs = RunFolder(args.base), RunFolder(args.new)
    for folder in runs:
        folder.manifest()

    from harness.analysis.compare_runs import compare_runs

    return announce(compare_runs(*runs, rules), args.json)


def run(args: argparse.Namespace) -> int:
    rules = rules_of(args)
    for path in (args.base, args.new):
        if not path.exists():
            raise UsageError(f"{path}: no such file or folder")

    from harness.analysis.compare_samples import compare_files, compare_outputs
    from harness.store.lm_eval_output import find_output

    base = find_output(args.base)
    new = find_output(args.new)
    if base and new:
        verdicts, remarks = compare_outputs(base, new, rules)
    elif base or new or args.base.is_dir() != args.new.is_dir():
        raise UsageError(
            "compare takes two stored runs, two lm-eval sample files or two lm-eval output folders, not one of each"
        )
    elif args.base.is_dir():
        return _compare_runs(args, rules)
    else:
        verdicts, remarks = compare_files(args.base, args.new, rules)
    return announce(verdicts, args.json, **remarks)
