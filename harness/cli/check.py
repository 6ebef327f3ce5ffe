"""Judge an OpenAI-compatible completions server that is already running, against another or a stored run."""

import argparse

from harness.api.check import CONCURRENCY, TIMEOUT_S, check
from harness.cli.verdict_options import add_verdict_options, print_verdicts
from harness.core.settings import GSM8K, AccuracySettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="its key, if any, is read from OPENAI_API_KEY")
    add("--against", required=True, metavar="URL_OR_RUN", help="its key from KVHARNESS_AGAINST_KEY, else the same")
    add("--floor", metavar="URL", help="a second healthy server, with another kernel, that gives the noise floor")
    add("--model", help="the served name, where a server has several")
    add("--limit", type=int, help="questions (default: all)")
    add("--dataset", default=GSM8K, help="a stored run brings its own, and its own protocol")
    add("--shared-shots", action="store_true", help="the same shots for every question, which is faster")
    add("--max-tokens", type=int, default=AccuracySettings.max_tokens)
    add("--concurrency", type=int, default=CONCURRENCY)
    add(
        "--timeout",
        type=float,
        default=TIMEOUT_S,
        metavar="SECONDS",
        help="the longest wait for a request's next token",
    )
    add("--allow-reset", action="store_true", help="preempt through vLLM's development route: disturbs other users")
    add("--no-early-stop", action="store_true", help="ask every question, even after an alarm")
    add_verdict_options(parser)


def run(args: argparse.Namespace) -> int:
    result = check(
        args.url,
        args.against,
        floor=args.floor,
        model=args.model,
        limit=args.limit,
        dataset=args.dataset,
        shared_shots=args.shared_shots,
        max_tokens=args.max_tokens,
        concurrency=args.concurrency,
        timeout=args.timeout,
        allow_reset=args.allow_reset,
        early_stop=not args.no_early_stop,
        margin=args.margin,
        require=args.require,
    )
    print_verdicts(result, args.json)
    return result.exit_code
