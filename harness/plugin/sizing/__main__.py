"""Standard input holds the questions as JSON. Standard output gets one answer a line."""

import json
import os
import re
import sys
import traceback
from typing import Any

from harness.plugin.sizing import platform

MAX_REASON_CHARS = 300


def _reason(error: BaseException) -> str:
    """Returns vLLM's own words, without pydantic's wrapping or the list of every architecture."""
    message = str(error)
    if hasattr(error, "errors"):
        first = error.errors()[0]
        message = ": ".join(map(str, [*first["loc"], first["msg"]]))
    message = re.sub(r"^Value error, | Supported architectures:.*", "", " ".join(message.split()))
    if not message:
        message = f"`{traceback.extract_tb(error.__traceback__)[-1].line}` fails"
    if not isinstance(error, ValueError):
        message = f"{type(error).__name__}: {message}"
    return message[:MAX_REASON_CHARS].rstrip(".")


def answer(values: dict[str, Any], options: dict[str, Any], kernel_block_tokens: int) -> dict[str, Any]:
    from vllm.config import CacheConfig, set_current_vllm_config

    from harness.plugin.sizing import build, configs, describe

    CacheConfig.DEFAULT_BLOCK_SIZE = kernel_block_tokens  # It differs between versions.
    try:
        if architecture := build.stand_in_architecture(values | options["hf_overrides"]):
            values = values | {"architectures": [architecture]}
        with platform.first_device(options["tensor_parallel_size"]):
            config, model, notes = build.build(values, options)
        with set_current_vllm_config(config):
            return describe.describe(config, model, notes) | {"built_as": architecture}
    except configs.Refused as refusal:
        return {"refusal": str(refusal)}
    except Exception as error:  # A model's code fails in any way on a config that it does not expect.
        traceback.print_exc()
        return {"refusal": f"vLLM could not build it without weights or a GPU ({_reason(error)})"}


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    questions = json.load(sys.stdin)
    platform.install()
    for question in questions:
        print(json.dumps(answer(**question), default=str), file=replies)


if __name__ == "__main__":
    main()
