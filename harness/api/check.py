"""`check`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.api.arguments import StrPath, as_path, checked, verdict_rules
from harness.api.isolation import isolated
from harness.api.verdicts import VerdictResult, verdict_result
from harness.core.evidence import QuestionSet
from harness.core.settings import GSM8K, OWN_DATASETS, AccuracySettings, ProbeSettings
from harness.evals.generation import parse_kwargs
from harness.util.errors import UsageError
from harness.verdict.records import Rules, Verdict

if TYPE_CHECKING:
    from harness.engine.attach import Attached

MAX_NUMBER = 2**24
CONCURRENCY = 16
TIMEOUT_S = 600.0


def _refuse_unless_stored(path: Path) -> None:
    from harness.store.run import RunFolder, locate_cell

    if (path / "cell.json").exists():
        locate_cell(path)
    else:
        RunFolder(path).manifest()


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _as_mapping(value: str | dict[str, Any] | None, flag: str) -> dict[str, Any] | None:
    return parse_kwargs(value, flag) if isinstance(value, str) else value


def _refuse_another_protocol(protocol: dict[str, Any], stored: QuestionSet) -> None:
    for name, value in protocol.items():
        if value != getattr(stored, name, None):
            flag = "--" + name.replace("_", "-")
            raise UsageError(f"a stored run is asked again as it was asked then, so leave out {flag}")


def _attach_all(
    url: str, reference_urls: Sequence[str], model: str | None, allow_reset: bool, timeout_s: float, *, chat: bool
) -> list["Attached"]:
    """The server under test, then the references."""
    from harness.engine.attach import attach

    key = os.getenv("OPENAI_API_KEY") or os.getenv("VLLM_API_KEY")
    reference_key = os.getenv("KVHARNESS_AGAINST_KEY", key)
    servers = [attach(url, model, key, allow_reset, timeout_s, chat=chat)]
    for reference_url in reference_urls:
        servers.append(attach(reference_url, model, reference_key, False, timeout_s, exact_name=False, chat=chat))
    return servers


@checked
@isolated()
def check(
    url: str,
    against: StrPath,
    *,
    floor: str | None = None,
    model: str | None = None,
    limit: int | None = None,
    dataset: StrPath = GSM8K,
    shared_shots: bool = False,
    max_tokens: int | None = None,
    concurrency: int = CONCURRENCY,
    timeout: float = TIMEOUT_S,
    allow_reset: bool = False,
    early_stop: bool = True,
    margin: float = Rules.margin_points,
    require: str = "any",
    shots: int | None = None,
    apply_chat_template: bool = False,
    fewshot_as_multiturn: bool | None = None,
    system_instruction: str | None = None,
    chat_template_args: str | dict[str, Any] | None = None,
    think_end_token: str | None = None,
    gen_kwargs: str | dict[str, Any] | None = None,
) -> VerdictResult:
    """Judges a running server against another's URL, a stored run, or one cell's folder.

    The keywords are the flags of `kvharness check`. A server that cannot be reached gives the status "error".
    """
    rules = verdict_rules(margin, require)
    numbers = {"--limit": limit, "--max-tokens": max_tokens, "--concurrency": concurrency, "--timeout": timeout}
    for flag, value in numbers.items():
        if value is not None and not 0 < value <= MAX_NUMBER:
            raise UsageError(f"{flag} must be above 0, at most {MAX_NUMBER}")
    if shots is not None and shots < 0:
        raise UsageError("--shots must be 0 or more")
    against = os.fspath(against)
    is_live = "://" in against
    if floor and not is_live:
        raise UsageError("--floor goes with --against URL; a stored run brings its own noise floor")

    protocol = _given(
        shots=shots,
        apply_chat_template=apply_chat_template or None,
        fewshot_as_multiturn=fewshot_as_multiturn,
        system_instruction=system_instruction,
        chat_template_args=_as_mapping(chat_template_args, "--chat-template-args"),
        think_end_token=think_end_token,
        gen_kwargs=_as_mapping(gen_kwargs, "--gen-kwargs"),
    )
    settings = AccuracySettings(shared_shots=shared_shots, max_tokens=max_tokens, concurrency=concurrency, **protocol)

    from harness.engine.attach import Unreachable, base_url
    from harness.evals.tasks import build_exam, check_dataset

    url = base_url(url)
    gsm8k_dir = as_path(os.environ["GSM8K_DIR"]) if os.getenv("GSM8K_DIR") else None
    dataset = os.fspath(dataset)
    if dataset.lower() in OWN_DATASETS:
        dataset = dataset.lower()
    reference_urls = []
    if is_live:
        reference_urls = [base_url(address) for address in (against, floor) if address]
        check_dataset(dataset, gsm8k_dir, shots)
    else:
        _refuse_unless_stored(as_path(against))

    from harness.analysis import check_server
    from harness.evals.session import Workload

    reference = None
    if not is_live:
        reference = check_server.stored_reference(as_path(against), limit, settings)
        _refuse_another_protocol(protocol, reference.workload.exam)
        settings = replace(settings, apply_chat_template=reference.workload.exam.apply_chat_template)
    attach_all = partial(_attach_all, url, reference_urls, model, allow_reset, timeout)
    notes = []
    try:
        servers = attach_all(chat=settings.apply_chat_template)
        chat_only = [server.endpoint.url for server in servers if server.endpoint.chat_only]
        if chat_only and is_live and not settings.apply_chat_template:
            notes.append(f"{chat_only[0]} offers only chat, so both sides were asked through their chat templates")
            settings = replace(settings, apply_chat_template=True)
            servers = attach_all(chat=True)
    except Unreachable as error:
        return verdict_result({url: Verdict("error", str(error))})

    if reference:
        workload = reference.workload
    else:
        exam, score = build_exam(dataset, gsm8k_dir, limit, settings)
        workload = Workload(exam, score, settings, ProbeSettings(enabled=not chat_only))
    for server in servers:
        check_server.check_fit(server, workload.exam)
    reference = reference or check_server.live_reference(servers[1], servers[2] if floor else None, workload)
    outcome = check_server.judge_server(servers[0], reference, rules, early_stop)
    return verdict_result(
        {url: outcome.verdict},
        model=[f"{server.endpoint.model} at {server.endpoint.url}" for server in servers],
        dataset=[workload.exam.dataset],
        not_used=outcome.unused,
        not_covered=outcome.uncovered,
        notes=notes + outcome.notes,
    )
