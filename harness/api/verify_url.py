"""`verify` of a server that someone else started."""

import asyncio
import os
import uuid
from dataclasses import replace
from pathlib import Path

from harness.api.verdicts import VerdictResult, verdict_result
from harness.cases.case import check_bundle_folder
from harness.cases.verification import check_server, keep_failure
from harness.client.http import Client
from harness.core.trace import Trace
from harness.engine.attach import Attached, Unreachable, attach
from harness.report.trace_view import TraceView
from harness.tracer.conditions import KNOWN_TO_THE_CLIENT
from harness.tracer.discover import CannotBeChecked, discover_limits
from harness.tracer.folder import read_folder
from harness.tracer.limits import Effort, Limits
from harness.tracer.model.errors import NotThisTracer
from harness.tracer.model.oracle import Tracer
from harness.tracer.sending import Sender
from harness.tracer.session import Session
from harness.util.errors import UsageError
from harness.verdict.judge import conclude
from harness.verdict.records import Verdict
from harness.verdict.tracer import judge_trace

MAX_LAP_TOKENS = 200_000  # A larger pool is not filled: nothing would confirm that it went round.


def _limits_in_words(limits: Limits) -> list[str]:
    said = [f"{limits.max_tokens:,} tokens", f"{limits.widest} requests at once", f"{limits.top_logprobs} top logprobs"]
    return [", ".join(said) + ("" if limits.echoes else ", no logprobs of prompts")]


async def _verify(
    server: Attached, tracer: Tracer, concurrency: int, seed: int, minutes: float, out: Path
) -> tuple[Trace, Limits]:
    async with Client(server.endpoint) as client:
        limits = await discover_limits(client, tracer, server.max_model_tokens, concurrency)
        effort = Effort(max_lap_tokens=MAX_LAP_TOKENS if (limits.pool_tokens or 0) <= MAX_LAP_TOKENS else 0)
        session = Session(Sender(client, tracer, limits, salt=uuid.uuid4().hex), None, seed, effort)
        return keep_failure(await check_server(session, None, minutes), out), limits


def _result(url: str, view: TraceView, limits: Limits) -> VerdictResult:
    missing = view.trace.coverage.missing
    unconfirmed = [condition for condition in missing if condition not in KNOWN_TO_THE_CLIENT]
    result = verdict_result(
        {url: conclude([judge_trace(view.trace)])},
        finding=list(view.findings()),
        replay=[view.replay_command] if view.replay else [],
        checked=[f"{view.extent} {view.shrunk}".rstrip()],
        limits=_limits_in_words(limits),
        not_covered=[condition for condition in missing if condition in KNOWN_TO_THE_CLIENT],
        unconfirmed=[f"{len(unconfirmed)} conditions of the scheduler, which only a cell's engine reports"],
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
    timeout: float,
    allow_reset: bool,
) -> VerdictResult:
    tracer = read_folder(folder)
    key = os.getenv("OPENAI_API_KEY") or os.getenv("VLLM_API_KEY")
    check_bundle_folder(out)
    try:
        server = attach(url, model, key, allow_reset, timeout)
        trace, limits = asyncio.run(_verify(server, tracer, concurrency, seed, minutes, out))
    except Unreachable as error:
        return verdict_result({url: Verdict("error", str(error))})
    except CannotBeChecked as reason:
        return verdict_result({url: Verdict("unsupported", str(reason))})
    except NotThisTracer as error:
        raise UsageError(f"{url} does not serve the tracer in {folder}: {error}") from error
    return _result(url, TraceView(trace, out), limits)
