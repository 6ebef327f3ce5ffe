"""Turns a `vllm serve` command into one that serves the model's tracer with the same cache."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from harness.core.evidence import Geometry
from harness.core.serve_command import (
    ServeCommand,
    Settings,
    flag_value,
    json_flag,
    parallel_sizes,
    settings_of,
    with_settings,
)
from harness.engine.build import find_build
from harness.engine.interpreted import SPECULATION, backend_of, drafts_with_a_model, interprets_model
from harness.engine.model_layers import layers_of
from harness.engine.tracer_budget import CellBudget, block_size_of, budget_for
from harness.kinds.attention import AttentionLayer
from harness.kinds.base import CannotMirror, ModelLayers, OnCpu, Workers
from harness.kinds.draft import METHODS
from harness.models.shapes import UnknownCache
from harness.plugin import settings as plugin
from harness.tracer.folder import cached_folder, write_folder
from harness.tracer.limits import Effort, Limits
from harness.tracer.mirror import FULL, mirror, with_window
from harness.tracer.model.checkpoint import DRAFT_FOLDER
from harness.tracer.model.oracle import tracer_of
from harness.tracer.model.spec import SPEC_FILE, TracerSpec

LARGEST_USUAL_BLOCK = 128
DEFAULT_CPU_TOKENS = 32_768
DTYPE_NAMES = {"half": "float16", "float": "float32"}

# Flags, by how they begin, that concern the real model's weights, tokenizer or output, and not its cache.
REAL_MODEL_FLAGS = (
    *("--hf-", "--revision", "--code-revision", "--tokenizer", "--skip-tokenizer", "--config-format", "--model-"),
    *("--quantization", "--load-format", "--lora-modules", "--kv-cache-dtype-skip-layers", "--language-model-only"),
    *("--enable-expert-parallel", "--enable-eplb", "--eplb-", "--moe-", "--limit-mm-", "--mm-", "--chat-template"),
    *("--reasoning-", "--tool-", "--enable-auto-tool", "--generation-config", "--override-generation-config"),
    *("--max-logprobs", "--logprobs-mode", "--logits-processors", "--lora-target-modules", "--max-lora-rank"),
)
# Those of the dropped flags that do concern the cache, with what the tracer then lacks.
CACHE_FLAGS_LEFT_OUT = {
    SPECULATION: "the draft model",
    "--kv-cache-dtype-skip-layers": "the layers that are left out of the cache's quantisation",
    "--hf-config-path": "the config of --hf-config-path",
    "--revision": "the config of --revision",
    "--model-impl": "the model code that --model-impl chooses",
}
# The keys of --speculative-config under which a draft model drafts as the oracle assumes.
DRAFT_OPTIONS = {"method", "model", "num_speculative_tokens", "attention_backend", "disable_padded_drafter_batch"}
ATTENTION = "--attention-config"
WINDOW_KEYS = ("sliding_window", "layer_types", "use_sliding_window")


@dataclass(frozen=True)
class TracerEngine:
    """`command.model` is a folder that `write_model` fills."""

    spec: TracerSpec
    command: ServeCommand
    effort: Effort
    notes: tuple[str, ...]

    def write_model(self) -> None:
        folder = Path(self.command.model)
        if not (folder / SPEC_FILE).exists():
            write_folder(self.spec, folder)

    def limits(self, geometry: Geometry, preempt: bool | None = None) -> Limits:
        return Limits.of(geometry, tracer_of(self.spec), preempt)


def _served_layers(command: ServeCommand) -> ModelLayers:
    """Returns the model's layers, as the command changes them."""
    settings = settings_of(command)
    overrides = json_flag(settings, "--hf-overrides")
    window = overrides.get("sliding_window")
    layer_types = overrides.get("layer_types")
    has_window = str(window).isdecimal()
    if has_window:  # One answer of vLLM's then serves every window.
        overrides = {key: value for key, value in overrides.items() if key not in WINDOW_KEYS}
    try:
        model = layers_of(command.model, command.python, overrides)
    except UnknownCache as error:
        raise CannotMirror(str(error)) from error
    if has_window:
        model = with_window(model, int(str(window)), layer_types)
    if "--disable-sliding-window" in settings:
        model = with_window(model, None)
    state_dtype = flag_value(settings, "--mamba-ssm-cache-dtype") or flag_value(settings, "--mamba-cache-dtype")
    if state_dtype and state_dtype != "auto":
        model = replace(model, state_dtype=state_dtype)
    return model


def _workers(servers: list[ServeCommand]) -> Workers:
    """Returns counts that every server's own counts divide."""
    tp, pp, dcp = zip(*map(parallel_sizes, servers), strict=True)
    return Workers(math.lcm(*tp), math.lcm(*pp), math.lcm(*dcp))


def _max_tokens(settings: Settings) -> int | None:
    """vLLM reads 8k as 8,000 and 8K as 8,192."""
    text = flag_value(settings, "--max-model-len") or ""
    unit = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}.get(text[-1:])
    with suppress(ValueError):
        return max(int(float(text[:-1]) * unit if unit else text), 0) or None
    return None


def _with_draft(spec: TracerSpec, command: ServeCommand) -> TracerSpec:
    """Gives the tracer a draft model, if there is one for the command's method, options and workers."""
    speculation = json_flag(settings_of(command), SPECULATION)
    workers = _workers([command])
    if not speculation.keys() <= DRAFT_OPTIONS or command.prefill or workers.pp * workers.dcp > 1:
        return spec
    method = str(speculation.get("method"))
    drafted = replace(spec, draft="mtp" if method.endswith("_mtp") else method)
    if drafted.draft not in METHODS or not tracer_of(drafted).draft:
        return spec
    if speculation.get("model"):
        return replace(drafted, not_mirrored=(*spec.not_mirrored, "the named draft model's own shape"))
    return drafted


def _needs_on_cpu(command: ServeCommand, model: ModelLayers) -> list[OnCpu]:
    speculates = bool(json_flag(settings_of(command), SPECULATION))
    return [layer.on_cpu(speculates) for layer in model.layers]


def _with_cpu_kernels(command: ServeCommand, model: ModelLayers) -> ServeCommand:
    """Interprets vLLM's Triton kernels for the layers that the CPU platform has no kernels of its own for."""
    if command.env.get(plugin.PLATFORM) != "cpu":
        return command
    env = dict(command.env)
    for needs in _needs_on_cpu(command, model):
        if needs.interpreted:
            env.setdefault(plugin.INTERPRET, "1")
        if needs.backend and not backend_of(command):
            env[plugin.BACKEND] = needs.backend
    return replace(command, env=env)


def _takes_float32(command: ServeCommand, model: ModelLayers) -> bool:
    if not interprets_model(command):
        return True
    for needs in _needs_on_cpu(command, model):
        if not needs.takes_float32 and needs.backend in (None, backend_of(command)):
            return False
    return True


def _budget_settings(budget: CellBudget, spec: TracerSpec, command: ServeCommand) -> Settings:
    settings = settings_of(command)
    limited: Settings = {}
    if not budget.pool_tokens or plugin.POOL_TOKENS in settings:  # Such a pool may be too large to fill.
        limited[plugin.NARROW_POOL] = ("1",)
    if budget.pool_tokens:
        for_widest_batch = budget.pool_blocks * min(block_size_of(command), LARGEST_USUAL_BLOCK)
        pool_tokens = max(budget.pool_tokens, for_widest_batch, spec.max_tokens * 3 // 2)
        limited[plugin.HALF_THREADS] = settings.get(plugin.HALF_THREADS, ("1",))
        limited[plugin.POOL_TOKENS] = settings.get(plugin.POOL_TOKENS, (str(pool_tokens),))
    if interprets_model(command) and command.env.get(plugin.BREAKABLE_GRAPHS) == "1":
        longest = max(spec.max_tokens, *(needs.graph_tokens for needs in _needs_on_cpu(command, spec)))
        limited["--max-model-len"] = ("--max-model-len", str(longest))
    if budget.max_requests:
        asked = flag_value(settings, "--max-num-seqs") or ""
        most = min(int(asked), budget.max_requests) if asked.isdecimal() else budget.max_requests
        limited["--max-num-seqs"] = ("--max-num-seqs", str(most))
    return limited


def cache_flags(spec: TracerSpec) -> dict[str, str]:
    """Returns what vLLM must be told so that it caches as the oracle assumes."""
    flags = {
        "--dtype": spec.dtype,
        "--max-model-len": str(spec.max_tokens),
        "--kv-cache-dtype": spec.kv_cache_dtype,
        "--mamba-ssm-cache-dtype": spec.state_dtype,
    }
    return {flag: value for flag, value in flags.items() if value != "auto"}


def _dropped_flags(command: ServeCommand) -> list[str]:
    settings = settings_of(command)
    dropped = [key for key in settings if key.startswith(REAL_MODEL_FLAGS)]
    if drafts_with_a_model(settings):
        dropped += [key for key in settings if key.startswith(SPECULATION)]
    return dropped


def _set_attention_option(settings: Settings, command: ServeCommand, name: str, value: object) -> None:
    """Adds it to the command's own options, if this vLLM has it."""
    build = find_build(command.python, command.env.get("PYTHONPATH"))
    if name not in (build.folder / "config" / "attention.py").read_text(encoding="utf-8"):
        return
    options = json_flag(settings, ATTENTION) | {name: value}
    for key in [key for key in settings if key.startswith(ATTENTION)]:
        del settings[key]
    settings[ATTENTION] = (ATTENTION, json.dumps(options))


def _serving(spec: TracerSpec, command: ServeCommand, budget: CellBudget) -> ServeCommand:
    """Turns the real model's command into the tracer's."""
    settings = settings_of(command)
    for flag in _dropped_flags(command):
        del settings[flag]
    if spec.draft:
        speculation = json_flag(settings_of(command), SPECULATION)
        speculation["model"] = str(cached_folder(spec) / DRAFT_FOLDER)
        settings[SPECULATION] = (SPECULATION, json.dumps(speculation, ensure_ascii=False))
    for flag, value in cache_flags(spec).items():
        settings[flag] = (flag, value)
    settings |= _budget_settings(budget, spec, command)
    settings[plugin.SERVES_TRACER] = ("1",)
    # For DeepSeek's architectures, vLLM would put its own chat format in the place of the tracer's template.
    settings["--tokenizer-mode"] = ("--tokenizer-mode", "hf")
    head_sizes = {layer.head_size for layer in spec.of_kind(AttentionLayer)}
    if len(head_sizes) > 1 and command.env.get(plugin.PLATFORM) == "cpu":
        # Without this flag, vLLM would put TRITON_ATTN in the place of the CPU platform's backend.
        settings.setdefault("--attention-backend", ("--attention-backend", "CUSTOM"))
    for layer in spec.layers:
        for name, option in layer.ATTENTION_OPTIONS.items():
            _set_attention_option(settings, command, name, option)
    if "--enable-lora" in settings:
        settings[plugin.LOAD_ADAPTERS] = ("1",)
    return replace(with_settings(command, settings), model=str(cached_folder(spec)))


def tracer_engine(command: ServeCommand, layers: int = FULL.layers) -> TracerEngine:
    """Makes one tracer that both sides of a prefill/decode pair can serve. Raises CannotMirror, with the reason."""
    settings = settings_of(command)
    if "fp4" in str(json_flag(settings, ATTENTION).get("indexer_kv_dtype")):
        raise CannotMirror("its index keys are in fp4, in which no tracer's scores are exact")
    model = _served_layers(command)
    servers = [_with_cpu_kernels(server, model) for server in (command, command.prefill) if server]
    budget = budget_for(max(servers, key=interprets_model), model, layers)

    notes = []
    dtype = flag_value(settings, "--dtype") or "auto"
    dtype = DTYPE_NAMES.get(dtype, dtype)
    if dtype == "float32" and not all(_takes_float32(server, model) for server in servers):
        dtype = "bfloat16"
        notes.append("The tracer ran in bfloat16, since these kernels take no float32.")

    block_tokens = math.lcm(*(block_size_of(server) or LARGEST_USUAL_BLOCK for server in servers))
    size = replace(budget.size, workers=_workers(servers), block_tokens=block_tokens)
    kv_cache_dtype = flag_value(settings, "--kv-cache-dtype") or "auto"
    if command.env.get(plugin.PLATFORM) == "cpu":
        model = replace(model, max_tokens=min(model.max_tokens, DEFAULT_CPU_TOKENS))
    spec = mirror(model, command.model, size, dtype, kv_cache_dtype, _max_tokens(settings))
    spec = _with_draft(spec, command)
    dropped = []
    for flag in _dropped_flags(command):
        name = flag.partition(".")[0]
        if name == SPECULATION and spec.draft:
            continue
        if name in CACHE_FLAGS_LEFT_OUT:
            spec = replace(spec, not_mirrored=(*spec.not_mirrored, CACHE_FLAGS_LEFT_OUT[name]))
        if name != "--hf-overrides":  # They are in the tracer's layers.
            dropped.append(flag)
    if dropped:
        notes.append(f"The tracer ran without {', '.join(dropped)}, which need the real model.")

    tracer_command, *prefill = (_serving(spec, server, budget) for server in servers)
    if prefill:
        tracer_command = replace(tracer_command, prefill=prefill[0])
    return TracerEngine(spec, tracer_command, budget.effort, tuple(notes))
