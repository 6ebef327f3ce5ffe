"""Carries out each command, and prints its result. A command's docstring is its line in `--help`."""

import json
import os
import shlex
import textwrap
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from harness.api.arguments import as_path
from harness.api.check import check
from harness.api.compare import compare
from harness.api.diagnose import diagnose
from harness.api.history import history
from harness.api.plan import plan
from harness.api.reproduce import reproduce, reproduction_exit_code
from harness.api.result import CheckoutResult, ListResult, Result
from harness.api.runs import RunResult, report
from harness.api.sweep import sweep
from harness.api.tracer import tracer
from harness.api.verdicts import VerdictResult
from harness.api.verify import verify
from harness.cli.flags import call, command, show
from harness.cli.plan import print_plan
from harness.core.faults import FAULTS
from harness.util.errors import EXIT_OK, UsageError, choose
from harness.util.text import one_line


def _print_cells(planned: Result) -> None:
    for row in planned.details["cells"]:
        estimate = f", about {row['minutes']:g} min" if row.get("minutes") else ""
        show(f"{row['cell']} (dataset {row['dataset']}{estimate})")
        show(textwrap.indent(row["command"], "    "))
        if row["unsupported"]:
            show(f"    unsupported: {row['unsupported']}")
        elif row["not_checked"]:
            show(f"    not checked: {row['not_checked']}")
    show(planned.reason)


def _print_verdicts(result: VerdictResult) -> None:
    for name, verdict in result.verdicts.items():
        show(one_line(f"{name}: {verdict.status}"))
        show(f"  {one_line(verdict.reason)}")
        for score in verdict.scores:
            low, high = score.drop_interval
            show(
                f"  {one_line(score.filter)}: {score.reference_score:.4f} -> {score.score:.4f} on {score.n} questions, "
                f"{score.lost} lost, {score.gained} gained, drop {score.drop * 100:.1f} points "
                f"(95%: {low * 100:.1f} to {high * 100:.1f}), p={score.p_value:.2g}"
            )
    for title, remarks in result.remarks.items():
        for remark in remarks:
            show(f"{title.replace('_', ' ')}: {' '.join(remark.splitlines())}")
    if len(result.verdicts) > 1:
        show(f"overall: {result.status}")


def _print(result: Result, as_json: bool = False) -> int:
    """Prints a result that needs no words of its command's own, and returns its exit code."""
    if as_json:
        print(json.dumps(result.details))
    elif isinstance(result, VerdictResult):
        _print_verdicts(result)
    elif isinstance(result, RunResult):
        from harness.report.terminal import print_summary

        print_summary(result.judged, Console(), result.report)
    elif isinstance(result, CheckoutResult):
        show(f"\n{result.markdown}".removesuffix("\n"))
    elif isinstance(result, ListResult):
        for name, of_file in result.results.items():
            show(f"\n== {name}")
            _print(of_file)
        show(f"\n{result.reason}")
    elif result.status == "planned":
        _print_cells(result)
    else:
        show(f"{result.status}: {result.reason}")
    return result.exit_code


@command(verify, "model", "json")
def _verify(args: Namespace) -> int:
    """Check a KV cache exactly with a tracer model: a checkout's change, a grid's cells, or a running server."""
    served_name = {"model": args.model} if args.model else {}
    result = call(verify, args, quiet=args.json, **served_name)
    if not isinstance(result, VerdictResult):
        result.details["report"] = result.report and str(result.report)
        result.details["run_dir"] = result.run_dir and str(result.run_dir)
    return _print(result, args.json)


@command(sweep, "multirun")
def _sweep(args: Namespace) -> int:
    """Run a grid of engine configurations against their baseline, and write the report."""
    return _print(call(sweep, args))


@command(report)
def _report(args: Namespace) -> int:
    """Rebuild the report of a stored run."""
    return _print(call(report, args))


@command(compare, "json", "markdown")
def _compare(args: Namespace) -> int:
    """Judge one stored run or cell against another, or two outputs of lm-eval --log_samples."""
    if args.markdown and args.json:
        raise UsageError("give --markdown or --json, not both")
    result = call(compare, args)
    if not args.markdown:
        return _print(result, args.json)
    show(result.markdown.removesuffix("\n"))
    return result.exit_code


@command(check, "json")
def _check(args: Namespace) -> int:
    """Judge an OpenAI-compatible server that is already running, against another or a stored run."""
    return _print(call(check, args), args.json)


@command(tracer, "json")
def _tracer(args: Namespace) -> int:
    """Write a model's tracer: a small model folder with the same KV cache, for `verify --url`."""
    result = call(tracer, args)
    if args.json or not result:
        return _print(result, args.json)
    details = result.details
    show(f"Wrote the tracer of {args.model} to {args.out}.")
    show(f"Shrunk to: {'; '.join(details['shrunk'])}." if details["shrunk"] else "Nothing was shrunk.")
    show(f"Serve it:   {details['serve']}\nThen check: {details['verify']}")
    return result.exit_code


@command()
def _reproduce(name: str | None = None, *overrides: str) -> int:
    """Run a known bug, broken and fixed, side by side. With no name, list the cases."""
    if name is None:
        for fault, kind in FAULTS.items():
            show(fault)
            show(textwrap.indent(textwrap.fill(kind.mechanism, 100), "    "))
        return EXIT_OK
    result = reproduce(name, overrides)

    from harness.report.terminal import print_side_by_side

    cells = [cell for cell in result.judged.cells if not cell.is_baseline]
    fixed, broken = sorted(cells, key=lambda judged: judged.cell.faulty)
    print_side_by_side(broken, fixed, Console())
    show(f"Report: {result.report}")
    exit_code = reproduction_exit_code(broken, fixed)
    if exit_code != EXIT_OK:
        show("Not reproduced: that takes the broken engine caught and the fixed one passing.")
        return exit_code
    show(f"Reproduced. Next: kvharness diagnose {shlex.quote(str(broken.directory))}")
    return EXIT_OK


@command(diagnose, "json")
def _diagnose(args: Namespace) -> int:
    """Reduce a failing cell or command line, name the likely fault, and write a bundle for a bug report."""
    result = call(diagnose, args)
    if args.json or "bundle" not in result.details:
        return _print(result, args.json)

    from harness.diagnose.main import in_words

    show(in_words(result.details))
    show(f"Bundle:    {result.details['bundle']}")
    return result.exit_code


@command(plan, "json")
def _plan(args: Namespace) -> int:
    """Show block size, padding and waste under each policy, from a model's config.json alone."""
    result = call(plan, args)
    if args.json:
        return _print(result, as_json=True)
    print_plan(result.details)
    return result.exit_code


@command(history, "json")
def _history(args: Namespace) -> int:
    """Plot each cell over stored runs, and name the first bad run and what changed in it."""
    result = call(history, args)
    if args.json:
        return _print(result, as_json=True)
    show(f"{result.text}\nPage: {result.report}")
    return result.exit_code


@command()
def _nightly(
    *overrides: str,
    config_dir: str | None = None,
    vllm: str | None = None,
    trial: bool = False,
    new_anchor: bool = False,
    keep_nights: int = 14,
) -> int:
    """Run one night: a sweep of experiment=nightly, judged against the last good night and a fixed one."""
    from harness.nightly.main import Request, run_night

    if vllm is None:
        vllm = os.getenv("NIGHTLY_VLLM", "")
    folder = as_path(config_dir) if config_dir else None
    return run_night(Request(overrides, folder, vllm.strip() or None, trial, new_anchor, keep_nights), Console())


def _self_test(python: str | None, backend: str, platform: str | None, out: Path, as_json: bool) -> int:
    from harness.doctor.self_test import self_test

    def say(line: str) -> None:
        if not as_json:
            show(line)

    platform = platform and choose("--platform", platform, ("cpu", "gpu"))
    test = self_test(out, backend.replace(",", " ").split(), platform, python, say)
    say(f"Self-test: {test.status}: {test.reason}")
    say(f"Results: {out}")
    if as_json:
        print(json.dumps(asdict(test)))
    return test.exit_code


def _examine(python: str | None, as_json: bool) -> int:
    from harness.doctor.machine import examine

    examination = examine(python)
    if as_json:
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


@command()
def _doctor(
    *,
    python: str | None = None,
    json: bool = False,
    self_test: bool = False,
    backend: str | None = None,
    platform: str | None = None,
    out: str | None = None,
) -> int:
    """Say what this machine can run, what is missing, and how to get it."""
    if self_test:
        return _self_test(python, backend or "", platform, as_path(out or "reports/self-test.json"), json)
    if backend or platform or out:
        raise UsageError("--backend, --platform and --out go with --self-test")
    return _examine(python, json)
