"""`compare`."""

from pathlib import Path

from harness.api.arguments import StrPath, as_path, checked, verdict_rules
from harness.api.verdicts import VerdictResult, verdict_result
from harness.util.errors import UsageError
from harness.verdict.records import Rules, Verdict


def _compare_runs(base: Path, new: Path, rules: Rules) -> dict[str, Verdict]:
    from harness.store.run import RunFolder

    for path in (base, new):
        RunFolder(path).manifest()  # Refuses a damaged index before the slow imports.

    from harness.analysis.compare_runs import compare_runs

    return compare_runs(RunFolder(base), RunFolder(new), rules)


@checked
def compare(base: StrPath, new: StrPath, *, margin: float = Rules.margin_points, require: str = "any") -> VerdictResult:
    """Judges `new` against `base`: two stored runs, or two outputs of `lm_eval --log_samples`.

    `margin` is the drop in score, in points, that a pass rules out. With `require="accuracy"` logprobs cannot pass.
    """
    rules = verdict_rules(margin, require)
    base = as_path(base)
    new = as_path(new)
    for path in (base, new):
        if not path.exists():
            raise UsageError(f"{path}: no such file or folder")

    from harness.analysis.compare_samples import compare_files, compare_outputs
    from harness.store.lm_eval_output import find_output

    base_output = find_output(base)
    new_output = find_output(new)
    if base_output and new_output:
        verdicts, remarks = compare_outputs(base_output, new_output, rules)
    elif base_output or new_output or base.is_dir() != new.is_dir():
        raise UsageError(
            "compare takes two stored runs, two lm-eval sample files or two lm-eval output folders, not one of each"
        )
    elif base.is_dir():
        return verdict_result(_compare_runs(base, new, rules))
    else:
        verdicts, remarks = compare_files(base, new, rules)
    return verdict_result(verdicts, **remarks)
