"""Says how a stored cell or a command line is diagnosed: with its tracer, with probes, or with both in turn."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from harness.analysis.judging import Judge, is_verified, judge_run, tracer_comparison
from harness.cases.case import read_attempts
from harness.cases.trials import NoEngine
from harness.cases.verification import Engines
from harness.client.http import Client, Endpoint
from harness.core.cell import Cell
from harness.core.evidence import Evidence, Geometry, Probe, ProbeBatch, ProbeBatchResult, QuestionSet
from harness.core.serve_command import ServeCommand, Settings, settings_of, with_settings
from harness.core.settings import ProbeSettings, TracerSettings
from harness.core.trace import Trace
from harness.diagnose.settings import (
    DEFINES_THE_MODEL,
    ESSENTIAL,
    PLACES_THE_ENGINE,
    Commands,
    is_on_cpu,
    keeping,
    on_this_machine,
)
from harness.diagnose.with_probes import ProbeSubject
from harness.diagnose.with_tracer import TracerSubject
from harness.engine.build import find_build
from harness.engine.command import serve_command
from harness.engine.oracle import run_transformers
from harness.evals.probe_plan import calm_batches, plan_probes
from harness.evals.probes import send_batch
from harness.evals.session import planned_batches
from harness.evals.words import vocabulary
from harness.plugin import settings
from harness.store.run import locate_cell
from harness.tracer.model.spec import spec_from_json
from harness.util.errors import UsageError
from harness.verdict.floor import measure_floor, unmeasured_floor
from harness.verdict.judge import cross_check
from harness.verdict.records import Rules

QUESTIONS_IN_A_BATCH = 8
KEPT_BY_A_STOCK_TRACER = (*DEFINES_THE_MODEL, *PLACES_THE_ENGINE, "PYTHONPATH")  # The last is part of the build.
SHARED_WITH_A_BASELINE = ("--max-num-batched-tokens", "--no-async-scheduling", settings.POOL_TOKENS)
KEPT_WITH_A_FAULT = (settings.FAULT, "--enforce-eager", "--worker-cls")  # It stands for a bug in the build.


@dataclass(frozen=True)
class Subjects:
    """Holds at least one of the two subjects."""

    tracer: TracerSubject | None
    find_probes: Callable[[Engines], ProbeSubject] | None
    tracer_passed: bool = False  # The cell's own check has tried it already.


def _commands(cell: Cell, baseline: Cell | None) -> Commands:
    """Pairs a cell with its baseline, or without one with stock vLLM."""
    suspect = serve_command(cell)
    if baseline is None:
        kept = KEPT_BY_A_STOCK_TRACER + SHARED_WITH_A_BASELINE + (KEPT_WITH_A_FAULT if cell.faulty else ())
        return Commands(suspect, keeping(suspect, kept))
    base = serve_command(baseline)
    of_the_build = {name: suspect.env[name] for name in (settings.FAULT, "PYTHONPATH") if name in suspect.env}
    return Commands(suspect, replace(base, env=of_the_build | base.env))


def _tracer_settings(trace: Trace | None) -> TracerSettings:
    if trace is None:
        return TracerSettings()
    layers = trace.layers or max(len(spec_from_json(trace.spec).layers), TracerSettings.layers)
    return TracerSettings(seed=trace.seed, layers=layers, effort=trace.effort, preempt=trace.preempt)


def source_of_cell(path: Path) -> Subjects:
    run, entry = locate_cell(path)
    cells = {cell.id: cell for cell in judge_run(run).cells}
    judged = cells[entry.id]
    result = judged.tracer
    tracer_settings = _tracer_settings(result.trace if result else None)
    if result is None or not (result.crashes or tracer_comparison(result).status == "regression"):
        probes = probes_of_cell(path)
        if is_verified(result) and probes.commands.suspect == serve_command(judged.cell):
            return Subjects(None, lambda _: probes, tracer_passed=True)
        return Subjects(TracerSubject(probes.commands, tracer_settings), lambda _: probes)

    baseline = cells[entry.baseline_id].cell if entry.baseline_id else None
    stored = read_attempts(judged.tracer_folder.replay)
    tracer = TracerSubject(_commands(judged.cell, baseline), tracer_settings, stored)
    with suppress(UsageError):
        probes = probes_of_cell(path)
        return Subjects(tracer, lambda _: probes)
    return Subjects(tracer, None)


def source_of_command(command: ServeCommand) -> Subjects:
    find_build(command.python)
    suspect = on_this_machine(command)
    tracer = TracerSubject(Commands(suspect, keeping(suspect, KEPT_BY_A_STOCK_TRACER)))
    return Subjects(tracer, partial(probes_of_command, suspect))


def _question_batches(questions: QuestionSet, answers: Evidence) -> tuple[ProbeBatch, ...]:
    """Turns the questions that the reference answered with logprobs into probes. A probe cannot carry a chat."""
    prompts = {question.id: question.prompt for question in questions.questions}
    probes = []
    for sample in answers.samples:
        if sample.completion.steps and sample.id in prompts and not questions.apply_chat_template:
            probes.append(Probe(prompts[sample.id], len(sample.completion.steps)))
    starts = range(0, len(probes), QUESTIONS_IN_A_BATCH)
    return tuple(ProbeBatch("questions", tuple(probes[start : start + QUESTIONS_IN_A_BATCH])) for start in starts)


def probes_of_cell(path: Path) -> ProbeSubject:
    """Takes as the reference whichever engine the alarm was raised against."""
    run, entry = locate_cell(path)
    cells = {cell.id: cell for cell in judge_run(run).cells}
    judged = cells[entry.id]
    verdict = judged.verdict
    baseline = cells[entry.baseline_id or entry.id]
    detectors = set(verdict.detectors)
    crashed = judged.result.crashes > 0 and entry.baseline_id is not None
    if not crashed and (verdict.status != "regression" or detectors <= {"speed", "crash"}):
        raise UsageError(f"{entry.id} has no wrong answers to reduce ({verdict.status}: {verdict.reason})")
    if not judged.checks.evaluation:
        raise UsageError(f"{entry.id} served only its tracer, so there are no answers to hold probes against")

    alarmed = [comparison.reference for comparison in verdict.comparisons if comparison.status == "regression"]
    twin = next((twin for name, twin in entry.twins.items() if name in alarmed and not crashed), None)
    suspect = judged.cell
    floor = judged.floor or unmeasured_floor(baseline.result.evidence)
    reference = run.cell(baseline.id)
    if "noise floor" in detectors and detectors <= {"noise floor", "speed"}:
        suspect = run.reference(str(entry.floor_id)).configuration()  # The baseline itself agrees with its twin.
    elif twin and "baseline" not in alarmed:
        reference = run.reference(twin.id)
        floor = Judge(run, run.manifest().rules).twin_floor(twin, floor)
    elif not entry.baseline_id and "baseline" not in alarmed:
        reference = run.reference(str(entry.floor_id))
    answers = reference.load().evidence
    if twin and twin.baseline_id and not answers.waves:  # Where a tracer runs, only baselines answer the probes.
        answers = replace(answers, waves=run.reference(twin.baseline_id).load().evidence.waves)
    return ProbeSubject(
        _commands(suspect, baseline.cell),
        serve_command(reference.configuration()),
        answers,
        floor,
        planned_batches(baseline.result.evidence),
        _question_batches(judged.question_set, answers),
    )


async def _plan(endpoint: Endpoint, geometry: Geometry) -> tuple[ProbeBatch, ...]:
    async with Client(endpoint) as client:
        return plan_probes(await vocabulary(client), geometry, (), ProbeSettings.copy_tokens)


def _answers(engines: Engines, command: ServeCommand, batches: Sequence[ProbeBatch]) -> Evidence | None:
    async def ask(endpoint: Endpoint) -> tuple[ProbeBatchResult, ...]:
        async with Client(endpoint) as client:
            return tuple([await send_batch(client, batch) for batch in calm_batches(batches)])

    with suppress(NoEngine), engines.start(command) as (endpoint, geometry):
        evidence = Evidence(geometry, waves=asyncio.run(ask(endpoint)))
        if not evidence.failures:
            return evidence
    return None


def _agree(one: Evidence, another: Evidence) -> bool:
    return cross_check("", one, another, Rules(), authority=True).status == "pass"


def _by_transformers(engines: Engines, command: ServeCommand, answers: Evidence) -> Evidence:
    engines.say("No second kernel agrees, so asking transformers")
    window = None
    if answers.geometry and "--hf-overrides" in settings_of(command):
        window = answers.geometry.window_tokens
    cell = Cell(command.model, "cpu" if is_on_cpu(command) else "gpu", "", window=window, python=command.python)
    return run_transformers(cell, (), answers, engines.next_log(), engines.timeouts.start_s).evidence


def probes_of_command(suspect: ServeCommand, engines: Engines) -> ProbeSubject:
    """Takes stock vLLM as the reference if a second kernel agrees with it. If not, transformers decides."""
    stock = keeping(suspect, ESSENTIAL)
    other_kernel: Settings = {"--attention-backend": ("--attention-backend", "TRITON_ATTN")}
    if is_on_cpu(suspect):
        other_kernel = {settings.BACKEND: ("paged",)}

    engines.say("Planning probes for this command's engine")
    with engines.start(suspect) as (endpoint, geometry):
        batches = asyncio.run(_plan(endpoint, geometry))
    engines.say("Looking for a healthy reference: stock vLLM, then a second kernel")
    candidates = []
    for command in (stock, with_settings(stock, settings_of(stock) | other_kernel)):
        if answers := _answers(engines, command, batches):
            candidates.append((command, answers))

    for command, answers in candidates:
        agreeing = [other for _, other in candidates if other is not answers and _agree(other, answers)]
        second_opinion = agreeing[0] if agreeing else _by_transformers(engines, command, answers)
        if agreeing or _agree(second_opinion, answers):
            floor = measure_floor(answers, second_opinion)
            return ProbeSubject(Commands(suspect, stock), command, answers, floor, batches)
    raise NoEngine(
        f"no healthy reference: stock vLLM agrees with neither a second kernel nor transformers. {engines.last_failure}"
    )
