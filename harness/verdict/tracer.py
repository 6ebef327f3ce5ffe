"""The verdict on a tracer's answers. Its bound is fixed by the dtype, so there is no test of significance."""

from harness.core.trace import Fault, Trace
from harness.util.text import number
from harness.verdict.records import Comparison

MIN_PREFILL_STEPS = 10
MIN_DECODE_STEPS = 50


def _numbered(noun: str, numbers: tuple[int, ...]) -> str:
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{noun}s {numbers[0]}-{numbers[-1]}"
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def place_in_words(fault: Fault) -> str:
    parts = [_numbered("layer", fault.layers), _numbered("KV head", fault.kv_heads)] if fault.layers else []
    shortest, longest = fault.contexts
    lengths = f"contexts of {shortest} to {longest}" if shortest < longest else f"a context of {longest}"
    parts.append(f"in {fault.phase}, at {lengths} tokens")
    if fault.block is not None:
        pool_block = f" (id {fault.pool_block} in the pool)" if fault.pool_block is not None else ""
        parts.append(f"block {fault.block} of the sequence{pool_block}")
    return ", ".join(parts)


def _alarm(trace: Trace) -> str:
    findings = []
    if trace.wrong_steps:
        size = f"by up to {number(trace.largest_error / trace.bound)} times the bound"
        if trace.fault and trace.fault.nan:
            size = "some with NaN"
        where = f": {place_in_words(trace.fault)}" if trace.fault else ""
        findings.append(f"{trace.wrong_steps:,} of {trace.steps:,} steps are wrong, {size}{where}")
    if trace.fault and trace.fault.hypothesis:
        findings.append(f"best explanation: {trace.fault.hypothesis}")
    return "; ".join([*findings, *trace.false_hits[:1]])


def judge_trace(trace: Trace) -> Comparison:
    """A wrong step stands even if the engine then failed."""
    if trace.wrong_steps or trace.false_hits or not trace.largest_error <= trace.bound:
        return Comparison("tracer", "regression", _alarm(trace) or "an error is past the bound", ("tracer",))
    if trace.failures or not trace.complete:
        return Comparison("tracer", "error", f"a request failed: {next(iter(trace.failures), 'the check did not end')}")
    if trace.prefill_steps < MIN_PREFILL_STEPS or trace.decode_steps < MIN_DECODE_STEPS:
        reason = f"only {trace.prefill_steps} prefill and {trace.decode_steps} decode steps could be checked"
        return Comparison("tracer", "inconclusive", reason)
    reason = f"{trace.steps:,} steps are right, with errors up to {trace.largest_error / trace.bound:.0%} of the bound"
    if trace.not_mirrored:
        reason += f"; not tested: {', '.join(trace.not_mirrored)}"
    return Comparison("tracer", "pass", reason, ("tracer",))
