"""Judges one stored run, cell or output of lm-eval against another."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from harness.api.arguments import StrPath, as_path, checked, verdict_rules
from harness.api.verdicts import VerdictResult, verdict_result
from harness.util.errors import UsageError
from harness.util.text import shell
from harness.verdict.records import Rules

ONE_KIND = (
    "compare takes two stored runs, two of their cells, two lm-eval sample files or two lm-eval output folders, "
    "not one of each"
)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CompareResult(VerdictResult):
    _write_markdown: Callable[[], str]

    @cached_property
    def markdown(self) -> str:
        """Writes the block for a pull request."""
        return self._write_markdown()


def _command(base: Path, new: Path, rules: Rules) -> str:
    paths = [f"./{path}" if str(path).startswith("-") else str(path) for path in (base, new)]
    words = ["kvharness", "compare", *paths, "--markdown"]
    if rules.margin_points != Rules.margin_points:
        words += ["--margin", f"{rules.margin_points:g}"]
    if rules.require_accuracy:
        words += ["--require", "accuracy"]
    return shell(words)


def _compare_stored(base: Path, new: Path, rules: Rules) -> CompareResult:
    from harness.store.run import RunFolder, is_cell, require_stored

    if is_cell(base) != is_cell(new):
        raise UsageError(ONE_KIND)
    require_stored(base)  # Refuses a damaged index before the slow imports.
    require_stored(new)

    from harness.analysis.compare_runs import change_between_cells, changes_between_runs
    from harness.report.pull_request import pull_request_block

    if is_cell(base):
        changes, untested = [change_between_cells(base, new, rules)], list[str]()
    else:
        changes, untested = changes_between_runs(RunFolder(base), RunFolder(new), rules)
    verdicts = {change.cell.id: change.verdict for change in changes}
    fixed = [change.cell.id for change in changes if change.fixed]
    result = verdict_result(verdicts, fixed=fixed, not_tested=untested)
    write_markdown = partial(pull_request_block, changes, _command(base, new, rules), untested=untested)
    return CompareResult(**vars(result), _write_markdown=write_markdown)


@checked
def compare(base: StrPath, new: StrPath, *, margin: float = Rules.margin_points, require: str = "any") -> CompareResult:
    """Judges `new` against `base`: two stored runs, two of their cells, or two outputs of `lm_eval --log_samples`.

    `margin` is the drop in score, in points, that a pass rules out. With `require="accuracy"` logprobs cannot pass.
    The result's `markdown` is the block for a pull request.
    """
    rules = verdict_rules(margin, require)
    base = as_path(base)
    new = as_path(new)
    for path in (base, new):
        if not path.exists():
            raise UsageError(f"{path}: no such file or folder")

    from harness.analysis.compare_samples import compare_files, compare_outputs
    from harness.report.lm_eval_block import lm_eval_block
    from harness.store.lm_eval_output import about_samples, find_output

    base_output = find_output(base)
    new_output = find_output(new)
    if base_output and new_output:
        verdicts, remarks = compare_outputs(base_output, new_output, rules)
        before = base_output.about
        after = new_output.about
    elif base_output or new_output or base.is_dir() != new.is_dir():
        raise UsageError(ONE_KIND)
    elif base.is_dir():
        return _compare_stored(base, new, rules)
    else:
        verdicts, remarks = compare_files(base, new, rules)
        before = about_samples(base, new.name)
        after = about_samples(new, new.name)
    result = verdict_result(verdicts, **remarks)
    command = _command(base, new, rules)
    write_markdown = partial(lm_eval_block, verdicts, remarks, before, after, command)
    return CompareResult(**vars(result), _write_markdown=write_markdown)
