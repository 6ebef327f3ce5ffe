"""Judge an OpenAI-compatible server that is already running, against another or a stored run."""

import argparse

from harness.api.check import check
from harness.cli.flags import add_flags, add_json_flag, call
from harness.cli.verdicts import VERDICT_HELP, print_verdicts

HELP = {
    "url": "its key, if any, is read from KVHARNESS_API_KEY",
    "against": "its key, if any, is read from KVHARNESS_AGAINST_KEY",
    "floor": "a second healthy server, with another kernel, for the noise floor; its key is KVHARNESS_FLOOR_KEY",
    "model": "the served name, where a server has several",
    "limit": "how many questions to ask; by default, all",
    "dataset": "by default gsm8k; a stored run brings its own",
    "shared_shots": "the same shots for every question, which is faster",
    "max_tokens": "of an answer; by default the task's own, else 256",
    "concurrency": "the most requests at once",
    "timeout": "the longest wait for a request's next token",
    "allow_reset": "preempt through vLLM's development route: disturbs other users",
    "early_stop": "ask every question, even after an alarm",
    "shots": "by default, the task's own",
    "apply_chat_template": "ask through /v1/chat/completions",
    "fewshot_as_multiturn": "by default, whenever the template is applied",
    "system_instruction": "a system prompt",
    "chat_template_args": "JSON, or such as enable_thinking=false",
    "think_end_token": "what comes before it is reasoning, and is not scored",
    "gen_kwargs": "laid over the task's, such as temperature=0.6,top_p=0.95",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, check, HELP | VERDICT_HELP)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    result = call(check, args)
    print_verdicts(result, args.json)
    return result.exit_code
