"""`check`."""

import os
from pathlib import Path

from harness.api.arguments import StrPath, as_path, checked, verdict_rules
from harness.api.isolation import isolated
from harness.api.verdicts import VerdictResult, verdict_result
from harness.core.settings import BUILTIN, GSM8K, AccuracySettings
from harness.util.errors import UsageError
from harness.verdict.records import Rules, Verdict

MAX_NUMBER = 2**24
CONCURRENCY = 16
TIMEOUT_S = 600.0


def _refuse_unless_stored(path: Path) -> None:
    from harness.store.run import RunFolder, locate_cell

    if (path / "cell.json").exists():
        locate_cell(path)
    else:
        RunFolder(path).manifest()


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
    max_tokens: int = AccuracySettings.max_tokens,
    concurrency: int = CONCURRENCY,
    timeout: float = TIMEOUT_S,
    allow_reset: bool = False,
    early_stop: bool = True,
    margin: float = Rules.margin_points,
    require: str = "any",
) -> VerdictResult:
    """Judges a running server against another's URL, a stored run, or one cell's folder.

    The keywords are the flags of `kvharness check`. A server that cannot be reached gives the status "error".
    """
    rules = verdict_rules(margin, require)
    numbers = {"--limit": limit, "--max-tokens": max_tokens, "--concurrency": concurrency, "--timeout": timeout}
    for flag, value in numbers.items():
        if value is not None and not 0 < value <= MAX_NUMBER:
            raise UsageError(f"{flag} must be above 0, at most {MAX_NUMBER}")
    against = os.fspath(against)
    is_live = "://" in against
    if floor and not is_live:
        raise UsageError("--floor goes with --against URL; a stored run brings its own noise floor")

    from harness.engine.attach import Unreachable, attach, base_url
    from harness.measure.tasks import build_exam, check_dataset

    url = base_url(url)
    gsm8k_dir = as_path(os.environ["GSM8K_DIR"]) if os.getenv("GSM8K_DIR") else None
    dataset = os.fspath(dataset)
    if dataset.lower() in ("auto", GSM8K, BUILTIN):
        dataset = dataset.lower()
    reference_urls = []
    if is_live:
        reference_urls = [base_url(address) for address in (against, floor) if address]
        check_dataset(dataset, gsm8k_dir)
    else:
        _refuse_unless_stored(as_path(against))

    from harness.analysis import check_server
    from harness.measure.session import Workload

    key = os.getenv("OPENAI_API_KEY") or os.getenv("VLLM_API_KEY")
    reference_key = os.getenv("KVHARNESS_AGAINST_KEY", key)
    settings = AccuracySettings(shared_shots=shared_shots, max_tokens=max_tokens, concurrency=concurrency)
    reference = None if is_live else check_server.stored_reference(as_path(against), limit, settings)
    try:
        server = attach(url, model, key, allow_reset, timeout)
        healthy = [attach(each, model, reference_key, False, timeout, exact_name=False) for each in reference_urls]
        if reference is None:
            questions, score = build_exam(dataset, gsm8k_dir, limit, settings)
            floor_server = healthy[1] if floor else None
            reference = check_server.live_reference(healthy[0], floor_server, Workload(questions, score, settings))
    except Unreachable as error:
        return verdict_result({url: Verdict("error", str(error))})
    verdict, unused, uncovered = check_server.check(server, reference, rules, early_stop)
    return verdict_result(
        {url: verdict},
        model=[f"{each.endpoint.model} at {each.endpoint.url}" for each in (server, *healthy)],
        dataset=[reference.workload.exam.dataset],
        not_used=unused,
        not_covered=uncovered,
    )
