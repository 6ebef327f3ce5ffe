"""Judges a tracer's answers. The dtype fixes the bound, so there is no test of significance."""

from harness.core.trace import Drafts, Fault, Trace
from harness.util.text import number
from harness.verdict.records import Comparison

MIN_PREFILL_STEPS = 10
MIN_DECODE_STEPS = 50
LISTED_CONDITIONS = 6


def _numbered(noun: str, numbers: tuple[int, ...]) -> str:
    if len(numbers) == 1:
        return f"{noun} {numbers[0]}"
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{noun}s {numbers[0]}-{numbers[-1]}"
    return f"{noun}s {', '.join(map(str, numbers))}"


def place_in_words(fault: Fault) -> str:
    parts = []
    if fault.ranks:
        parts.append(_numbered("rank", fault.ranks))
    if fault.layers:
        parts += [_numbered("layer", fault.layers), _numbered("KV head", fault.kv_heads)]
    shortest, longest = fault.contexts
    if shortest < longest:
        parts.append(f"in {fault.phase}, at contexts of {shortest} to {longest} tokens")
    else:
        parts.append(f"in {fault.phase}, at a context of {longest} tokens")
    if fault.block is not None:
        parts.append(f"block {fault.block} of the sequence")
    if fault.pool_block is not None:
        parts[-1] += f" (id {fault.pool_block} in the pool)"
    return ", ".join(parts)


def _wrong_drafts(drafts: Drafts) -> str:
    shortest, longest = drafts.contexts
    finding = f"{drafts.wrong:,} of the draft model's {drafts.checked:,} tokens are wrong, which costs speed"
    finding += f": at contexts of {shortest} to {longest} tokens"
    if drafts.conditions:
        finding += f", always with: {', '.join(drafts.conditions[:LISTED_CONDITIONS])}"
    return finding


def _alarm(trace: Trace) -> str:
    fault = trace.fault
    findings = list(trace.wrong_tokens[:1])
    if fault and fault.hypothesis:
        findings.append(f"best explanation: {fault.hypothesis}")
    if trace.wrong_steps:
        size = f", by up to {number(trace.largest_error / trace.bound)} times the bound"
        if fault and fault.nan:
            size = ", some with NaN"
        elif trace.wrong_tokens:  # Such an error has no size.
            size = ""
        findings.append(f"{trace.wrong_steps:,} of {trace.steps:,} steps are wrong{size}")
        if fault:
            findings[-1] += f": {place_in_words(fault)}"
    findings += trace.false_hits[:1]
    if trace.leaks_blocks:
        findings.append("blocks were still held after every request had ended")
    if trace.drafts and trace.drafts.wrong:
        findings.append(_wrong_drafts(trace.drafts))
    return "; ".join(findings) or "an error is past the bound"


def _too_little_tested(trace: Trace) -> Comparison | None:
    """Refuses a pass to right answers unless all that the server's settings call for has happened."""
    coverage = trace.coverage
    if coverage.steps_lost:
        reason = "the worker did not report its steps, so prefix-cache hits and conditions went unchecked"
        return Comparison("tracer", "inconclusive", reason, lacks="counters")
    missing = [condition for condition in coverage.required if not coverage.counts.get(condition)]
    if missing:
        reason = f"no step was wrong, but these never happened: {'; '.join(missing[:LISTED_CONDITIONS])}"
        if len(missing) > LISTED_CONDITIONS:
            reason += f"; and {len(missing) - LISTED_CONDITIONS} more"
        return Comparison("tracer", "inconclusive", reason, lacks="conditions")
    if trace.prefill_steps < MIN_PREFILL_STEPS or trace.decode_steps < MIN_DECODE_STEPS:
        reason = f"only {trace.prefill_steps} prefill and {trace.decode_steps} decode steps could be checked"
        return Comparison("tracer", "inconclusive", reason, lacks="steps")
    return None


def judge_trace(trace: Trace) -> Comparison:
    """Gives the verdict on a trace. A wrong step stands even if the engine then failed."""
    has_alarm = trace.wrong_steps or trace.false_hits or trace.wrong_drafts or trace.leaks_blocks
    if has_alarm or not trace.largest_error <= trace.bound:
        return Comparison("tracer", "regression", _alarm(trace), ("tracer",))
    if trace.failures:
        return Comparison("tracer", "error", f"a request failed: {trace.failures[0]}")
    if not trace.complete:
        return Comparison("tracer", "error", "the check did not end")
    if no_verdict := _too_little_tested(trace):
        return no_verdict
    share = trace.largest_error / trace.bound
    reason = f"{trace.steps:,} steps are right, with errors up to {share:.0%} of the bound"
    if trace.drafts:
        reason += f", and so are {trace.drafts.checked:,} drafts"
    if trace.imprecise_steps:
        reason += f"; it loses precision: {trace.imprecise_steps:,} of them need the allowance for sums in float16"
    if trace.not_mirrored:
        reason += f"; not tested: {', '.join(trace.not_mirrored)}"
    return Comparison("tracer", "pass", reason, ("tracer",))
