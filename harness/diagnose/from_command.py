"""A case from the command line in someone's bug report, with a healthy reference found for it."""

import asyncio
from collections.abc import Sequence

from harness.client.http import Client, Endpoint
from harness.core.cell import Cell
from harness.core.evidence import Evidence, Geometry, ProbeBatch, ProbeBatchResult
from harness.core.serve_command import ServeCommand
from harness.core.settings import ProbeSettings
from harness.diagnose.case import Case, Engines
from harness.diagnose.commands import Settings, settings_of, with_settings
from harness.diagnose.search.trials import NoEngine
from harness.diagnose.stock import CPU_DEFAULTS as CPU_DEFAULTS
from harness.diagnose.stock import CPU_NEEDS as CPU_NEEDS
from harness.diagnose.stock import ESSENTIAL, is_on_cpu, keeping, on_this_machine
from harness.engine.build import find_build
from harness.engine.oracle import run_transformers
from harness.engine.server import Timeouts
from harness.evals.probe_plan import calm_waves, plan_waves
from harness.evals.probes import send_wave
from harness.evals.words import vocabulary
from harness.plugin import settings
from harness.verdict.floor import measure_floor
from harness.verdict.judge import cross_check
from harness.verdict.records import Rules


class NoReference(Exception):
    pass


async def _plan(endpoint: Endpoint, geometry: Geometry) -> tuple[ProbeBatch, ...]:
    async with Client(endpoint) as client:
        return plan_waves(await vocabulary(client), geometry, (), ProbeSettings.copy_tokens)


def _answer(engines: Engines, command: ServeCommand, batches: Sequence[ProbeBatch]) -> Evidence | None:
    async def ask(endpoint: Endpoint) -> tuple[ProbeBatchResult, ...]:
        async with Client(endpoint) as client:
            return tuple([await send_wave(client, batch) for batch in calm_waves(batches)])

    try:
        with engines.start(command) as (endpoint, geometry):
            evidence = Evidence(geometry, waves=asyncio.run(ask(endpoint)))
    except NoEngine:
        return None
    return None if evidence.failures else evidence


def _agree(one: Evidence, another: Evidence) -> bool:
    return cross_check("", one, another, Rules(), authority=True).status == "pass"


def case_of_command(suspect: ServeCommand, engines: Engines) -> Case:
    """The reference is stock vLLM, if a second kernel agrees with it. If not, transformers decides between them."""
    find_build(suspect.python)
    suspect = on_this_machine(suspect)
    on_cpu = is_on_cpu(suspect)
    stock = keeping(suspect, ESSENTIAL)
    essential = settings_of(stock)
    other_kernel: Settings = {"--attention-backend": ("--attention-backend", "TRITON_ATTN")}
    if on_cpu:
        other_kernel = {settings.BACKEND: ("paged",)}

    engines.say("Planning probes for this command's engine")
    with engines.start(suspect) as (endpoint, geometry):
        batches = asyncio.run(_plan(endpoint, geometry))
    engines.say("Looking for a healthy reference: stock vLLM, then a second kernel")
    candidates = []
    for command in (stock, with_settings(suspect, essential | other_kernel)):
        if answers := _answer(engines, command, batches):
            candidates.append((command, answers))

    def by_transformers(answers: Evidence) -> Evidence:
        engines.say("No second kernel agrees, so asking transformers")
        window = answers.geometry.window_tokens if answers.geometry and "--hf-overrides" in essential else None
        cell = Cell(suspect.model, "cpu" if on_cpu else "gpu", "", window=window, python=suspect.python)
        return run_transformers(cell, (), answers, engines.next_log(), Timeouts.start_s).evidence

    for command, answers in candidates:
        agreeing = [other for _, other in candidates if other is not answers and _agree(other, answers)]
        second_opinion = agreeing[0] if agreeing else by_transformers(answers)
        if agreeing or _agree(second_opinion, answers):
            return Case(suspect, stock, command, answers, measure_floor(answers, second_opinion), batches)
    raise NoReference(
        f"no healthy reference: stock vLLM agrees with neither a second kernel nor transformers. {engines.last_failure}"
    )
