"""What a diagnosis starts from: a suspect command, a healthy one, and the healthy one's answers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from harness.analysis.judging import Judge, judge_run
from harness.client.http import Endpoint
from harness.core.cell import Cell
from harness.core.evidence import Evidence, Geometry, Probe, ProbeBatch, QuestionSet
from harness.core.serve_command import ServeCommand
from harness.diagnose.changes import changed, with_pool
from harness.diagnose.commands import blend, describe, differences, without_secrets
from harness.diagnose.search.trials import NoEngine, Script, Setup
from harness.engine import logs
from harness.engine.command import serve_command
from harness.engine.deployment import serve
from harness.engine.launchers import Launchers
from harness.engine.server import StartFailure, Timeouts
from harness.evals.session import planned_waves
from harness.plugin.settings import FAULT
from harness.store.run import locate_cell
from harness.util.errors import UsageError
from harness.verdict.floor import Floor, unmeasured_floor

QUESTIONS_PER_WAVE = 8


@dataclass(frozen=True)
class Suspicion:
    """Settings move from `suspect` toward `base`, on the suspect's build."""

    suspect: ServeCommand
    base: ServeCommand

    @property
    def keys(self) -> list[str]:
        return differences(self.suspect, self.base)

    def blended(self, setup: Setup) -> ServeCommand:
        return blend(self.suspect, self.base, [self.keys[index] for index in setup.kept])

    def needed(self, setup: Setup) -> list[str]:
        return [describe(self.suspect, self.keys[index]) for index in setup.kept]


@dataclass(frozen=True)
class Case(Suspicion):
    """`reference` gave `answers`."""

    reference: ServeCommand
    answers: Evidence
    floor: Floor
    probes: Script
    questions: Script = ()

    def command(self, setup: Setup) -> ServeCommand:
        return with_pool(changed(self.blended(setup), setup.change), setup.pool)


class Engines:
    """Starts one engine at a time, each with a log of its own."""

    def __init__(self, launchers: Launchers, folder: Path, say: Callable[[str], None] = lambda _: None) -> None:
        self.launchers = launchers
        self.folder = folder
        self.say = say
        self.logs: list[Path] = []
        self.last_failure = ""

    def next_log(self) -> Path:
        log = self.folder / f"{len(self.logs) + 1:03}.log"
        self.logs.append(log)
        log.unlink(missing_ok=True)
        return log

    @contextmanager
    def start(self, command: ServeCommand) -> Iterator[tuple[Endpoint, Geometry]]:
        log = self.next_log()
        self.last_failure = ""
        self.say(f"  starting an engine ({log.parent.name}/{log.name})")
        try:
            with serve(command, self.launchers, log, Timeouts()) as server:
                yield server.endpoint, server.geometry() or Geometry()
        except StartFailure as failure:
            text = logs.read_log(log)
            cause = logs.refusal(text) or logs.cause(text) or f"see {log}"
            self.last_failure = f"{failure}: {cause}"
            raise NoEngine(self.last_failure) from failure
        finally:
            logs.read_log(log)  # Blanks secrets, however the trial ended.


def _question_batches(questions: QuestionSet, answers: Evidence) -> Script:
    """The questions that the reference answered with logprobs, as probes. A probe cannot carry a chat."""
    prompts = {question.id: question.prompt for question in questions.questions}
    probes = []
    for sample in answers.samples:
        if sample.completion.steps and sample.id in prompts and not questions.apply_chat_template:
            probes.append(Probe(prompts[sample.id], len(sample.completion.steps)))
    starts = range(0, len(probes), QUESTIONS_PER_WAVE)
    return tuple(ProbeBatch("questions", tuple(probes[start : start + QUESTIONS_PER_WAVE])) for start in starts)


def base_command(baseline: Cell, suspect: Cell) -> ServeCommand:
    base = without_secrets(serve_command(baseline))
    if suspect.faulty:  # It stands for a bug in the build, so it is no setting and stays in every trial.
        return replace(base, env=base.env | {FAULT: suspect.fault})
    return base


def case_of_cell(path: Path) -> Case:
    run, entry = locate_cell(path)
    cells = {cell.id: cell for cell in judge_run(run).cells}
    judged = cells[entry.id]
    baseline = cells[entry.baseline_id or entry.id]
    detectors = set(judged.verdict.detectors)
    if judged.verdict.status != "regression" or detectors <= {"speed", "crash"}:
        raise UsageError(
            f"{entry.id} has no wrong answers to reduce ({judged.verdict.status}: {judged.verdict.reason})"
        )
    if entry.tracer_only:
        raise UsageError(f"{entry.id} served only its tracer, so there are no answers to hold probes against")
    # The reference is whichever engine the alarm was raised against.
    alarmed = [comparison.reference for comparison in judged.verdict.comparisons if comparison.status == "regression"]
    twin = next((twin for name, twin in entry.twins.items() if name in alarmed), None)
    suspect_cell = judged.cell
    floor = judged.floor or unmeasured_floor(baseline.result.evidence)
    if detectors <= {"noise floor", "speed"}:  # The baseline agrees with its twin, so it is the other engine.
        suspect_cell = run.reference(str(entry.floor_id)).configuration()
        reference = run.cell(baseline.id)
    elif "baseline" in alarmed or (entry.baseline_id and not twin):
        reference = run.cell(baseline.id)
    elif twin:
        reference = run.reference(twin.id)
        floor = Judge(run, run.manifest().rules).twin_floor(twin, floor)
    else:
        reference = run.reference(str(entry.floor_id))
    answers = reference.load().evidence
    if twin and twin.baseline_id and not answers.waves:  # Where a tracer runs, only baselines answer the probes.
        answers = replace(answers, waves=run.reference(twin.baseline_id).load().evidence.waves)
    return Case(
        suspect=without_secrets(serve_command(suspect_cell)),
        base=base_command(baseline.cell, judged.cell),
        reference=without_secrets(serve_command(reference.configuration())),
        answers=answers,
        floor=floor,
        probes=planned_waves(baseline.result.evidence),
        questions=_question_batches(judged.exam, answers),
    )
