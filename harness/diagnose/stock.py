"""A command as this machine runs it, and what is left of it on stock vLLM."""

from collections.abc import Iterable

from harness.core.serve_command import ServeCommand, Settings, settings_of, with_settings
from harness.engine.build import gpus
from harness.engine.command import CPU_ENV
from harness.plugin.settings import PLATFORM

# What decides the function that the model computes.
DEFINES_THE_MODEL = (
    *("--dtype", "--quantization", "-q", "--load-format", "--hf-overrides", "--seed", "--model-impl"),
    *("--revision", "--code-revision", "--config-format", "--hf-config-path", "--trust-remote-code", "--download-dir"),
    *("--tokenizer", "--tokenizer-mode", "--tokenizer-revision", "--disable-sliding-window"),
    *("--mamba-cache-dtype", "--mamba-ssm-cache-dtype", "--max-model-len", "VLLM_ALLOW_LONG_MAX_MODEL_LEN"),
)
# What gives an engine its place on this machine.
PLACES_THE_ENGINE = ("--gpu-memory-utilization", "CUDA_VISIBLE_DEVICES", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE")
# What the real weights may not fit without. A tracer fits anyway, and its oracle follows the cache's dtype.
FOR_REAL_WEIGHTS = (
    *("--kv-cache-dtype", "--tensor-parallel-size", "-tp", "--pipeline-parallel-size", "-pp"),
    *("--data-parallel-size", "--enable-expert-parallel", "--distributed-executor-backend"),
    *("--decode-context-parallel-size", "--prefill-context-parallel-size"),
    *("--cpu-offload-gb", "--cpu-offload-params", "--offload-backend", "--offload-params"),
    *("--offload-group-size", "--offload-num-in-group", "--offload-prefetch-step"),
    *("--language-model-only", "--limit-mm-per-prompt"),
)
# A reference keeps these and no others.
ESSENTIAL = (*DEFINES_THE_MODEL, *PLACES_THE_ENGINE, *FOR_REAL_WEIGHTS)
CPU_NEEDS: Settings = {name: (value,) for name, value in CPU_ENV.items()} | {"--enforce-eager": ("--enforce-eager",)}
CPU_DEFAULTS: Settings = {"--max-model-len": ("--max-model-len", "2048")}


def is_on_cpu(command: ServeCommand) -> bool:
    return command.env.get(PLATFORM) == "cpu"


def on_this_machine(command: ServeCommand) -> ServeCommand:
    """Without a GPU it runs on the CPU platform."""
    if not is_on_cpu(command) and gpus():
        return command
    return with_settings(command, CPU_DEFAULTS | settings_of(command) | CPU_NEEDS)


def keeping(command: ServeCommand, keys: Iterable[str]) -> ServeCommand:
    """With only these settings, their dotted forms, and what its platform needs."""
    kept = {*keys, *(CPU_NEEDS if is_on_cpu(command) else ())}
    settings = {key: words for key, words in settings_of(command).items() if key.partition(".")[0] in kept}
    return with_settings(command, settings)
