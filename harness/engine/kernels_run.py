"""Adds to a trace the kernels that an engine on the CPU platform ran."""

from dataclasses import replace

from harness.core.serve_command import ServeCommand
from harness.core.trace import Trace
from harness.engine.deployment import Deployment
from harness.engine.inspection import kernels_that_ran
from harness.engine.interpreted import interprets_model, is_interpreted
from harness.plugin import settings
from harness.tracer.conditions import all_conditions
from harness.tracer.limits import MAX_OPEN_REQUESTS, Limits
from harness.tracer.mirror import DEFAULT_MAX_TOKENS


def _interpreter_note(command: ServeCommand, limits: Limits) -> str:
    whose = "The model's" if interprets_model(command) else "The runner's"
    unlimited = replace(limits, max_tokens=DEFAULT_MAX_TOKENS, max_requests=MAX_OPEN_REQUESTS)
    reachable = all_conditions(limits)
    left_out = [condition for condition in all_conditions(unlimited) if condition not in reachable]
    return (
        f"{whose} Triton kernels were interpreted on the CPU, which says nothing of their speed or of races. "
        f"Contexts end at {limits.max_tokens:,} tokens and batches at {limits.max_requests}, "
        f"which leaves out: {'; '.join(left_out)}."
    )


def with_kernels(trace: Trace, server: Deployment, command: ServeCommand, limits: Limits) -> Trace:
    if command.env.get(settings.PLATFORM) != "cpu":
        return trace
    interpreted: tuple[str, ...] = ()
    stand_ins: tuple[str, ...] = ()
    if not trace.failures:  # An engine that died cannot say which they were.
        interpreted = kernels_that_ran(server, "interpreted")
        stand_ins = kernels_that_ran(server, "stand_ins")
    notes = list(trace.notes)
    if is_interpreted(command):
        notes.append(_interpreter_note(command, limits))
    return replace(trace, interpreted=interpreted, stand_ins=stand_ins, notes=tuple(notes))
