"""Write a model's tracer: a small model folder with the same KV cache, for `verify --url`."""

import argparse
import json

from harness.api.tracer import tracer
from harness.cli.flags import add_flags, add_json_flag, call, show
from harness.util.text import one_line

HELP = {
    "model": "a hub name, a model's folder or a config.json; no weights are read",
    "out": "a new or an empty folder",
    "dtype": "bfloat16, float16, float32, or auto for half precision as in vLLM",
    "kv_cache_dtype": "as the server will be given it",
    "max_model_len": "by default the model's, up to 32768",
    "layers": "keep at least this many",
    "all_heads": "keep every query head and state head, which is slow on a CPU",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, tracer, HELP)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    result = call(tracer, args)
    details = result.details
    if args.json:
        print(json.dumps(details))
    elif not result:
        show(one_line(f"{result.status}: {result.reason}"))
    else:
        show(one_line(f"Wrote the tracer of {args.model} to {args.out}."))
        show(f"Shrunk to: {'; '.join(details['shrunk'])}." if details["shrunk"] else "Nothing was shrunk.")
        show(f"Serve it:   {details['serve']}\nThen check: {details['verify']}")
    return result.exit_code
