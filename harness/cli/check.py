"""Judge an OpenAI-compatible completions server that is already running, against another or a stored run."""

import argparse
import os
from pathlib import Path

from harness.cli.verdict_options import add_verdict_options, announce, rules_of
from harness.core.settings import BUILTIN, GSM8K, AccuracySettings
from harness.util.errors import UsageError
from harness.verdict.records import Verdict

MAX_NUMBER = 2**24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="its key, if any, is read from OPENAI_API_KEY")
    add("--against", required=True, metavar="URL_OR_RUN", help="its key from KVHARNESS_AGAINST_KEY, else the same")
    add("--floor", metavar="URL", help="a second healthy server, with another kernel, that gives the noise floor")
    add("--model", help="the served name, where a server has several")
    add("--limit", type=int, help="questions (default: all)")
    add("--dataset", default="gsm8k", help="a stored run brings its own, and its own protocol")
    add("--shared-shots", action="store_true", help="the same shots for every question, which is faster")
    add("--max-tokens", type=int, default=AccuracySettings.max_tokens)
    add("--concurrency", type=int, default=16)
    add("--timeout", type=float, default=600, metavar="SECONDS", help="the longest wait for a request's next token")
    add("--allow-reset", action="store_true", help="preempt through vLLM's development route: disturbs other users")
    add("--no-early-stop", action="store_true", help="ask every question, even after an alarm")
    add_verdict_options(parser)


def run(args: argparse.Namespace) -> int:
    rules, is_live = rules_of(args), "://" in args.against
    for flag in ("limit", "max_tokens", "concurrency", "timeout"):
        if getattr(args, flag) is not None and not 0 < getattr(args, flag) <= MAX_NUMBER:
            raise UsageError(f"--{flag.replace('_', '-')} must be above 0, at most {MAX_NUMBER}")
    if args.floor and not is_live:
        raise UsageError("--floor goes with --against URL; a stored run brings its own noise floor")

    from harness.engine.attach import Attached, Unreachable, attach, base_url
    from harness.measure.tasks import build_exam, check_dataset
    from harness.store.run import RunFolder, locate_cell

    url = base_url(args.url)
    folder = Path(os.environ["GSM8K_DIR"]).expanduser() if os.getenv("GSM8K_DIR") else None
    dataset_name = args.dataset.lower() if args.dataset.lower() in ("auto", GSM8K, BUILTIN) else args.dataset
    if is_live:
        for address in filter(None, (args.against, args.floor)):
            base_url(address)
        check_dataset(dataset_name, folder)
    elif Path(args.against, "cell.json").exists():
        locate_cell(Path(args.against))
    else:
        RunFolder(Path(args.against)).manifest()

    from harness.analysis.check_server import check, live_reference, stored_reference
    from harness.measure.session import Workload

    key = os.getenv("OPENAI_API_KEY") or os.getenv("VLLM_API_KEY")

    models = []

    def healthy(address: str) -> Attached:
        reference_key = os.getenv("KVHARNESS_AGAINST_KEY", key)
        attached = attach(address, args.model, reference_key, False, args.timeout, exact_name=False)
        models.append(f"{attached.endpoint.model} at {attached.endpoint.url}")
        return attached

    settings = AccuracySettings(
        shared_shots=args.shared_shots, max_tokens=args.max_tokens, concurrency=args.concurrency
    )
    reference = None if is_live else stored_reference(Path(args.against), args.limit, settings)
    try:
        server = attach(url, args.model, key, args.allow_reset, args.timeout)
        models.append(f"{server.endpoint.model} at {url}")
        if reference is None:
            first, second = healthy(args.against), args.floor and healthy(args.floor)
            workload = Workload(*build_exam(dataset_name, folder, args.limit, settings), settings)
            reference = live_reference(first, second, workload)
    except Unreachable as error:
        return announce({url: Verdict("error", str(error))}, args.json)
    verdict, unused, uncovered = check(server, reference, rules, early_stop=not args.no_early_stop)
    dataset = [reference.workload.exam.dataset]
    return announce({url: verdict}, args.json, model=models, dataset=dataset, not_used=unused, not_covered=uncovered)
