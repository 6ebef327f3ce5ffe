"""Write a model's tracer: a small model folder with the same KV cache, for `verify --url`."""

import argparse
import json

from harness.api.tracer import DTYPES, tracer
from harness.core.settings import TracerSettings
from harness.util.text import one_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name, a model's folder or a config.json; no weights are read")
    add("--out", required=True, metavar="DIR")
    add("--dtype", type=str.lower, choices=DTYPES, default="auto", help="auto: half precision, as in vLLM")
    add("--kv-cache-dtype", default="auto", help="as the server will be given it")
    add("--max-model-len", type=int, metavar="TOKENS", help="default: the model's, up to 32768")
    add("--layers", type=int, default=TracerSettings.layers, help="keep at least this many (default: %(default)s)")
    add("--all-heads", action="store_true", help="keep every query head and state head, which is slow on a CPU")
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    result = tracer(
        args.model,
        args.out,
        dtype=args.dtype,
        kv_cache_dtype=args.kv_cache_dtype,
        max_model_len=args.max_model_len,
        layers=args.layers,
        all_heads=args.all_heads,
    )
    details = result.details
    if args.json:
        print(json.dumps(details))
    elif not result:
        print(one_line(f"{result.status}: {result.reason}"))
    else:
        print(one_line(f"Wrote the tracer of {args.model} to {args.out}."))
        print(f"Shrunk to: {'; '.join(details['shrunk'])}." if details["shrunk"] else "Nothing was shrunk.")
        print(f"Serve it:   {details['serve']}\nThen check: {details['verify']}")
    return result.exit_code
