"""Verifies a server that someone else started."""

import asyncio
import tempfile
import uuid
from dataclasses import replace
from pathlib import Path

from harness.api.verdicts import VerdictResult, verdict_result
from harness.cases.case import check_bundle_folder
from harness.cases.verification import check_server, keep_failure
from harness.client.http import Client
from harness.client.keys import api_key_for
from harness.core.trace import Trace
from harness.engine.attach import Attached, describe
from harness.report.tracer import TraceView
from harness.tracer.conditions import KNOWN_TO_THE_CLIENT, of_clients, of_option
from harness.tracer.discover import CannotBeChecked, Discovery, ServerFailed
from harness.tracer.folder import read_folder
from harness.tracer.limits import OPTIONS, Effort, Limits
from harness.tracer.model.errors import NotThisTracer
from harness.tracer.model.oracle import Tracer, tracer_of
from harness.tracer.sending import Sender
from harness.tracer.session import Session
from harness.util.errors import UsageError
from harness.verdict.judge import conclude
from harness.verdict.records import Verdict
from harness.verdict.tracer import judge_trace

# One server gets more time than a cell of a grid: for a longer answer, a longer wait and more drawn rounds.
EFFORT = Effort(drawn_cost=40_000, long_decode_steps=1100, idle_s=6)


def _limits_in_words(limits: Limits) -> str:
    said = f"{limits.max_tokens:,} tokens, {limits.widest} requests at once, {limits.top_logprobs} top logprobs"
    if not limits.echoes:
        said += ", no logprobs of prompts"
    return said


def _check_out(out: Path) -> None:
    """Refuses a folder that could not take a replay, and creates nothing."""
    existing = next(path for path in (out, *out.absolute().parents) if path.exists() or path.is_symlink())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise UsageError(f"--out {out} cannot be written: {existing}: {error.strerror}") from error
    check_bundle_folder(out)


async def _verify(
    server: Attached, tracer: Tracer, concurrency: int, seed: int, minutes: float, full_map: bool, out: Path
) -> tuple[Trace, Limits]:
    endpoint = server.endpoint
    stated_tokens = server.max_model_tokens and min(server.max_model_tokens, tracer.spec.max_tokens)
    limits = Limits(
        max_tokens=stated_tokens or tracer.spec.max_tokens,
        stated_tokens=stated_tokens,
        max_requests=concurrency,
        window=tracer.spec.window,
        of_layers=tracer.condition_names,
        takes_salts=endpoint.vllm,
        can_preempt=endpoint.dev_routes,
    )
    async with Client(endpoint) as client:
        sender = Sender(client, tracer, limits, salt=uuid.uuid4().hex)
        discovery = Discovery(sender)
        await discovery.run()
        session = Session(sender, None, seed, EFFORT, discovery.answered)
        return keep_failure(await check_server(session, minutes, full_map=full_map), out), sender.limits


def _result(url: str, view: TraceView, limits: Limits) -> VerdictResult:
    coverage = view.trace.coverage
    known = {*KNOWN_TO_THE_CLIENT, *of_clients(limits), *coverage.required}
    not_covered = [each for each in coverage.missing if each in known]
    unconfirmed = len(coverage.missing) - len(not_covered)
    if options := [name for name in OPTIONS if of_option(name) in not_covered]:
        others = [each for each in not_covered if each not in map(of_option, options)]
        not_covered = [*others, f"these options of a request: {', '.join(options)}"]
    if view.trace.stopped_early:
        not_covered = ["the rest of the workload, which --full-map runs"]
    result = verdict_result(
        {url: conclude([judge_trace(view.trace)])},
        finding=list(view.findings()),
        replay=[view.replay_command] if view.replay else [],
        checked=[f"{view.extent} {view.shrunk}".rstrip()],
        limits=[_limits_in_words(limits)],
        note=list(view.trace.notes),
        not_covered=not_covered,
        unconfirmed=[f"{unconfirmed} conditions of the scheduler, which only a cell's engine reports"],
    )
    return replace(result, details=result.details | {"exit_code": result.exit_code, "tracer": view.as_json()})


def verify_url(
    url: str,
    folder: Path,
    out: Path,
    model: str | None,
    *,
    concurrency: int,
    seed: int,
    minutes: float,
    full_map: bool,
    timeout: float,
    allow_reset: bool,
) -> VerdictResult:
    tracer = read_folder(folder)
    _check_out(out)
    server = describe(url, model, api_key_for(url), allow_reset, timeout)
    if not server.endpoint.vllm:  # vLLM's kernels add in float32, so there such an error is a regression.
        tracer = tracer_of(replace(tracer.spec, float16_sums=True))
    try:
        trace, limits = asyncio.run(_verify(server, tracer, concurrency, seed, minutes, full_map, out))
    except ServerFailed as failure:
        return verdict_result({url: Verdict("error", f"a request failed: {failure}")})
    except CannotBeChecked as reason:
        return verdict_result({url: Verdict("unsupported", str(reason))})
    except NotThisTracer as error:
        raise UsageError(f"{url} does not serve the tracer in {folder}: {error}") from error
    return _result(url, TraceView(trace, out), limits)
