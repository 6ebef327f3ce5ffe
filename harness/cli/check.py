"""Judge an OpenAI-compatible server that is already running, against another or a stored run."""

import argparse

from harness.api.check import CONCURRENCY, TIMEOUT_S, check
from harness.cli.verdict_options import add_verdict_options, print_verdicts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="its key, if any, is read from KVHARNESS_API_KEY")
    add("--against", required=True, metavar="URL_OR_RUN", help="its key is read from KVHARNESS_AGAINST_KEY")
    add("--floor", metavar="URL", help="a second healthy server, with another kernel, that gives the noise floor")
    add("--model", help="the served name, where a server has several")
    add("--limit", type=int, help="questions (default: all)")
    add("--dataset", help="default: gsm8k; a stored run brings its own, and its own protocol")
    add("--shared-shots", action="store_true", help="the same shots for every question, which is faster")
    add("--max-tokens", type=int, help="of an answer (default: the task's own, else 256)")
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

    add = parser.add_argument_group("how questions are asked, as in lm-eval").add_argument
    add("--shots", "--num-fewshot", type=int, help="default: the task's own")
    add("--apply-chat-template", action="store_true", help="ask through /v1/chat/completions")
    add("--fewshot-as-multiturn", action=argparse.BooleanOptionalAction, help="default: with the template")
    add("--system-instruction", metavar="TEXT")
    add("--chat-template-args", metavar="ARGS", help="JSON, or such as enable_thinking=false")
    add("--think-end-token", metavar="TEXT", help="what comes before it is reasoning, and is not scored")
    add("--gen-kwargs", metavar="ARGS", help="laid over the task's, such as temperature=0.6,top_p=0.95")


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
        shots=args.shots,
        apply_chat_template=args.apply_chat_template,
        fewshot_as_multiturn=args.fewshot_as_multiturn,
        system_instruction=args.system_instruction,
        chat_template_args=args.chat_template_args,
        think_end_token=args.think_end_token,
        gen_kwargs=args.gen_kwargs,
    )
    print_verdicts(result, args.json)
    return result.exit_code
