"""What a diagnosis starts from: a suspect command, a healthy one, and the healthy one's answers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from harness.analysis.judging import Judge, judge_run
from harness.core.evidence import Evidence, Geometry, Probe, ProbeBatch
from harness.core.serve_command import ServeCommand
from harness.diagnose.commands import blend, describe, differences, settings_of, with_settings, without_secrets
from harness.diagnose.search.trials import Engine, NoEngine, Script, Setup
from harness.engine import logs
from harness.engine.command import serve_command
from harness.engine.launchers import Launchers
from harness.engine.server import StartFailure, Timeouts, serve
from harness.measure.client import Endpoint
from harness.measure.session import planned_waves
from harness.plugin.settings import FAULT
from harness.store.run import locate_cell
from harness.util.errors import UsageError
from harness.verdict.floor import Floor, unmeasured_floor

QUESTIONS_PER_WAVE = 8


@dataclass(frozen=True)
class Case:
    """Settings move from `suspect` toward `base`, on the suspect's build. `reference` gave `answers`."""

    suspect: ServeCommand
    base: ServeCommand
    reference: ServeCommand
    answers: Evidence
    floor: Floor
    probes: Script
    questions: Script = ()

    @property
    def keys(self) -> list[str]:
        return differences(self.suspect, self.base)

    def command(self, setup: Setup) -> ServeCommand:
        command = blend(self.suspect, self.base, [self.keys[index] for index in setup.kept])
        if setup.pool is None:
            return command
        sizes = {"--max-model-len": setup.pool.max_model_tokens, "--num-gpu-blocks-override": setup.pool.blocks}
        return with_settings(command, settings_of(command) | {flag: (flag, str(n)) for flag, n in sizes.items()})

    def needed(self, setup: Setup) -> list[str]:
        return [describe(self.suspect, self.keys[index]) for index in setup.kept]


class Engines:
    """Starts one engine at a time, each with a log of its own."""

    def __init__(self, launchers: Launchers, folder: Path) -> None:
        self.launchers, self.folder, self.numbers = launchers, folder, count(1)
        self.last_failure = ""

    def next_log(self) -> Path:
        log = self.folder / f"{next(self.numbers):03}.log"
        log.unlink(missing_ok=True)
        return log

    def start(self, command: ServeCommand) -> Engine:
        @contextmanager
        def engine() -> Iterator[tuple[Endpoint, Geometry]]:
            log, self.last_failure = self.next_log(), ""
            try:
                with serve(command, self.launchers, log, Timeouts()) as server:
                    yield server.endpoint, server.geometry() or Geometry()
            except StartFailure as failure:
                text = logs.read_log(log)
                self.last_failure = f"{failure}: {logs.refusal(text) or logs.cause(text) or f'see {log}'}"
                raise NoEngine(self.last_failure) from failure
            finally:
                logs.read_log(log)  # Blanks secrets, however the trial ended.

        return engine()


def case_of_cell(path: Path) -> Case:
    run, entry = locate_cell(path)
    cells = {cell.id: cell for cell in judge_run(run).cells}
    judged, baseline = cells[entry.id], cells[entry.baseline_id or entry.id]
    detectors = set(judged.verdict.detectors)
    if judged.verdict.status != "regression" or detectors <= {"speed", "crash"}:
        raise UsageError(
            f"{entry.id} has no wrong answers to reduce ({judged.verdict.status}: {judged.verdict.reason})"
        )
    alarmed = [comparison.reference for comparison in judged.verdict.comparisons if comparison.status == "regression"]
    twin = next((twin for name, twin in entry.twins.items() if name in alarmed), None)
    suspect_cell = judged.cell
    floor = judged.floor or unmeasured_floor(baseline.result.evidence)
    if detectors <= {"noise floor", "speed"}:  # The baseline agrees with its twin, so it is the other engine.
        suspect_cell = run.reference(str(entry.floor_id)).configuration()
        folder = run.cell(baseline.id)
    elif "baseline" in alarmed:
        folder = run.cell(baseline.id)
    elif twin:
        folder = run.reference(twin.id)
        floor = Judge(run, run.manifest().rules).twin_floor(twin, floor)
    else:
        folder = run.reference(str(entry.floor_id))
    reference = folder.configuration()
    answers = folder.load().evidence
    prompts = {question.id: question.prompt for question in judged.exam.questions}
    asked = [
        Probe(prompts[s.id], len(s.completion.steps)) for s in answers.samples if s.completion.steps and s.id in prompts
    ]
    starts = range(0, len(asked), QUESTIONS_PER_WAVE)
    suspect, base, healthy = (without_secrets(serve_command(c)) for c in (suspect_cell, baseline.cell, reference))
    return Case(
        suspect=suspect,
        # An injected fault stands for a bug in the build, so it is no setting and stays in every trial.
        base=replace(base, env=base.env | {FAULT: judged.cell.fault}) if judged.cell.faulty else base,
        reference=healthy,
        answers=answers,
        floor=floor,
        probes=planned_waves(baseline.result.evidence),
        questions=tuple(ProbeBatch("questions", tuple(asked[start : start + QUESTIONS_PER_WAVE])) for start in starts),
    )
