"""Judges a running server against another server or a stored run."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from harness.api.arguments import StrPath, as_path, checked, verdict_rules
from harness.api.isolation import isolated
from harness.api.verdicts import VerdictResult, verdict_result
from harness.client.keys import Role, api_key_for
from harness.core.evidence import MAX_TOKENS_NAMES, QuestionSet
from harness.core.settings import GSM8K, OWN_DATASETS, AccuracySettings, ProbeSettings
from harness.evals.tasks import parse_kwargs
from harness.util.errors import UsageError
from harness.verdict.records import Rules, Verdict

if TYPE_CHECKING:
    from harness.engine.attach import Attached

MAX_NUMBER = 2**24
CONCURRENCY = 16
TIMEOUT_S = 600.0
REFERENCE_ROLES: tuple[Role, ...] = ("against", "floor")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _refuse_bad_numbers(shots: int | None, **numbers: float | None) -> None:
    for name, value in numbers.items():
        if value is not None and not 0 < value <= MAX_NUMBER:
            raise UsageError(f"{_flag(name)} must be above 0, at most {MAX_NUMBER}")
    if shots is not None and shots < 0:
        raise UsageError("--shots must be 0 or more")


def _typed_protocol(**values: Any) -> dict[str, Any]:
    """Keeps the settings that the user gave, named as in AccuracySettings."""
    protocol = {name: value for name, value in values.items() if value is not None}
    for name in ("chat_template_args", "gen_kwargs"):
        if isinstance(protocol.get(name), str):
            protocol[name] = parse_kwargs(protocol[name], _flag(name))
    if "max_tokens" in protocol and protocol.get("gen_kwargs", {}).keys() & set(MAX_TOKENS_NAMES):
        raise UsageError("--max-tokens and --gen-kwargs both give an answer's length; keep one")
    if protocol.get("shared_shots") and protocol.get("shots") == 0:
        raise UsageError("--shared-shots has no effect with --shots 0")
    return protocol


def _refuse_another_protocol(protocol: dict[str, Any], stored: QuestionSet) -> None:
    for name, value in protocol.items():
        if value != getattr(stored, name, None):
            raise UsageError(f"a stored run is asked again as it was asked then, so leave out {_flag(name)}")


def _refuse_idle_flags(servers: Sequence["Attached"], has_probes: bool, allow_reset: bool) -> None:
    """Refuses the flags that these servers turn out to leave without effect."""
    lacking = [server.endpoint.url for server in servers if not server.endpoint.logprobs]
    has_floor = len(servers) > 2
    if has_floor and lacking:
        raise UsageError(f"--floor has no effect, since {lacking[0]} gives no top logprobs")
    if allow_reset and (lacking or not has_probes):
        raise UsageError("--allow-reset has no effect, since no probe can be sent to both sides")


def _attach_all(
    urls: Sequence[str], model: str | None, allow_reset: bool, timeout_s: float, chat: bool
) -> list["Attached"]:
    """Attaches to the server under test and then to the references, each with its own key."""
    from harness.engine.attach import attach

    tested, *references = urls
    servers = [attach(tested, model, api_key_for(tested), allow_reset, timeout_s, chat=chat)]
    for url, role in zip(references, REFERENCE_ROLES, strict=False):
        servers.append(attach(url, model, api_key_for(url, role), False, timeout_s, exact_name=False, chat=chat))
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
    dataset: StrPath | None = None,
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
    _refuse_bad_numbers(shots, limit=limit, max_tokens=max_tokens, concurrency=concurrency, timeout=timeout)
    protocol = _typed_protocol(
        shots=shots,
        shared_shots=shared_shots or None,
        max_tokens=max_tokens,
        apply_chat_template=apply_chat_template or None,
        fewshot_as_multiturn=fewshot_as_multiturn,
        system_instruction=system_instruction,
        chat_template_args=chat_template_args,
        think_end_token=think_end_token,
        gen_kwargs=gen_kwargs,
    )
    settings = replace(AccuracySettings(max_tokens=None, concurrency=concurrency), **protocol)
    task = os.fspath(dataset or GSM8K)
    if task.lower() in OWN_DATASETS:
        task = task.lower()
    gsm8k_dir = as_path(os.environ["GSM8K_DIR"]) if os.getenv("GSM8K_DIR") else None

    from harness.engine.attach import Unreachable, base_url
    from harness.evals.tasks import build_question_set, check_dataset
    from harness.store.run import require_stored

    urls = [base_url(url)]
    against = os.fspath(against)
    is_live = "://" in against
    if is_live:
        urls += [base_url(address) for address in (against, floor) if address]
        check_dataset(task, gsm8k_dir, shots)
    elif floor:
        raise UsageError("--floor goes with --against URL; a stored run brings its own noise floor")
    else:
        require_stored(as_path(against))

    from harness.analysis import check_server
    from harness.evals.session import EvalWorkload

    reference = None
    if not is_live:
        reference = check_server.stored_reference(as_path(against), limit, settings)
        if dataset:
            protocol["dataset"] = task
        _refuse_another_protocol(protocol, reference.workload.question_set)
        settings = replace(settings, apply_chat_template=reference.workload.question_set.apply_chat_template)
    notes = []
    try:
        servers = _attach_all(urls, model, allow_reset, timeout, settings.apply_chat_template)
        chat_only = [server.endpoint.url for server in servers if server.endpoint.chat_only]
        if chat_only and is_live and not settings.apply_chat_template:
            notes.append(f"{chat_only[0]} offers only chat, so both sides were asked through their chat templates")
            settings = replace(settings, apply_chat_template=True)
            servers = _attach_all(urls, model, allow_reset, timeout, chat=True)
    except Unreachable as error:
        return verdict_result({urls[0]: Verdict("error", str(error))})

    if reference:
        workload = reference.workload
    else:
        question_set, score = build_question_set(task, gsm8k_dir, limit, settings)
        lengths = [server.max_model_tokens for server in servers if server.max_model_tokens]
        probes = ProbeSettings(enabled=not chat_only)
        workload = EvalWorkload(question_set, score, settings, probes, context_tokens=min(lengths, default=None))
    _refuse_idle_flags(servers, bool(workload.probes.enabled) and not chat_only, allow_reset)
    for server in servers:
        check_server.check_fit(server, workload.question_set)
    if reference is None:
        reference = check_server.live_reference(servers[1], servers[2] if floor else None, workload)
    outcome = check_server.judge_server(servers[0], reference, rules, early_stop)
    return verdict_result(
        {urls[0]: outcome.verdict},
        model=[f"{server.endpoint.model} at {server.endpoint.url}" for server in servers],
        dataset=[workload.question_set.dataset],
        not_used=outcome.unused,
        not_covered=outcome.uncovered,
        notes=notes + outcome.notes,
    )
