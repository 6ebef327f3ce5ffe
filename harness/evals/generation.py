"""Works out what each request asks for, from a task's `generation_kwargs` and the user's settings."""

import json
from collections.abc import Mapping
from typing import Any

from harness.core.evidence import MAX_TOKENS_NAMES, Generation
from harness.core.settings import AccuracySettings
from harness.util.errors import UsageError

SAMPLING_SEED = 1234  # What lm-eval sends to a server.
SET_BY_THE_CLIENT = ("model", "prompt", "messages", "stream", "stream_options", "logprobs", "top_logprobs", "echo")
ONE_SEQUENCE = ("n", "best_of", "num_beams", "num_return_sequences")


def parse_kwargs(text: str, where: str) -> dict[str, Any]:
    """Parses JSON or `a=1,b=2`, the two forms that lm-eval's command line takes."""
    try:
        if text.lstrip().startswith("{"):
            return json.loads(text)
        if not all("=" in pair for pair in text.split(",") if pair.strip()):
            raise ValueError("an item has no =")
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where}: expected a JSON object or key=value,key=value ({error})") from error

    from lm_eval.utils import simple_parse_args_string

    return {key.strip(): value for key, value in simple_parse_args_string(text).items()}


def _merged(task_kwargs: Mapping[str, Any], user_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Lets the user's value win, also over one that the task gives under another name."""
    kwargs = dict(task_kwargs)
    if any(name in user_kwargs for name in MAX_TOKENS_NAMES):
        for name in MAX_TOKENS_NAMES:
            kwargs.pop(name, None)
    if "temperature" in user_kwargs:
        kwargs.pop("do_sample", None)
    return kwargs | dict(user_kwargs)


def generation_of(task: str, task_kwargs: Mapping[str, Any], settings: AccuracySettings) -> Generation:
    from lm_eval.models.utils import normalize_gen_kwargs

    try:
        kwargs = dict(normalize_gen_kwargs(_merged(task_kwargs, settings.gen_kwargs), settings.default_max_tokens))
        temperature = float(kwargs.pop("temperature", 0))
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"the generation settings of {task} cannot be read: {error}") from error
    del kwargs["do_sample"]
    stops = [str(stop) for stop in kwargs.pop("until") if stop not in (None, "")]
    own_max_tokens = kwargs.pop("max_gen_toks")
    max_tokens = settings.max_tokens or own_max_tokens
    if max_tokens < max(settings.min_tokens, 1):
        raise UsageError(f"{task}: an answer may have {max_tokens} tokens, and needs {max(settings.min_tokens, 1)}")
    for name in ONE_SEQUENCE:
        if kwargs.pop(name, 1) != 1:
            raise UsageError(f"{task} sets {name}, but only one sequence is generated for a question")
    for name in SET_BY_THE_CLIENT:
        if name in kwargs:
            raise UsageError(f"{task}: {name} is no generation setting; the harness sets it")
    if temperature:
        kwargs = {"temperature": temperature, "seed": SAMPLING_SEED} | kwargs
    sampling = {name: value for name, value in kwargs.items() if value is not None}
    return Generation(max_tokens, tuple(dict.fromkeys(stops)), sampling)
