"""The tracer of a `vllm serve` command: its model folder, and the command that serves it with the same cache."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.core.evidence import Geometry
from harness.core.serve_command import ServeCommand, Settings, flag_value, settings_of, with_settings
from harness.engine.interpreted import backend_of, interprets_model
from harness.engine.model_layers import layers_of
from harness.engine.tracer_budget import Budget, block_size_of, budget_for
from harness.models.layers import AttentionLayer, DeltaNetLayer, Mamba2Layer, MlaLayer, ModelLayers, UnknownCache
from harness.plugin import settings as plugin
from harness.tracer.folder import cached_folder, write_folder
from harness.tracer.limits import Effort, Limits
from harness.tracer.mirror import FULL, mirror, with_window
from harness.tracer.model.architectures import CannotMirror
from harness.tracer.model.spec import SPEC_FILE, TracerSpec

LARGEST_USUAL_BLOCK = 128
DTYPE_NAMES = {"half": "float16", "float": "float32"}

# Flags, by how they begin, that concern the real model's weights, tokenizer or output, and not its cache.
REAL_MODEL_FLAGS = (
    *("--hf-", "--revision", "--code-revision", "--tokenizer", "--skip-tokenizer", "--config-format", "--model-"),
    *("--quantization", "--load-format", "--lora-modules", "--kv-cache-dtype-skip-layers", "--language-model-only"),
    *("--enable-expert-parallel", "--enable-eplb", "--eplb-", "--moe-", "--limit-mm-", "--mm-", "--chat-template"),
    *("--reasoning-", "--tool-", "--enable-auto-tool", "--generation-config", "--override-generation-config"),
    *("--max-logprobs", "--logprobs-mode", "--logits-processors", "--lora-target-modules", "--max-lora-rank"),
)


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
        attention = geometry.attention
        sizes = (attention.block_tokens, attention.kernel_block_tokens) if attention else ()
        usable_blocks = geometry.blocks and geometry.blocks - 1  # vLLM holds back block 0.
        return Limits(
            max_tokens=geometry.max_model_tokens or self.spec.max_tokens,
            max_requests=geometry.max_requests or Limits.max_requests,
            block_tokens=tuple(dict.fromkeys(size for size in sizes if size)),
            chunk_tokens=geometry.chunk_tokens,
            pool_tokens=usable_blocks and geometry.block_tokens and usable_blocks * geometry.block_tokens,
            pool_requests=usable_blocks and max(usable_blocks // max(len(geometry.groups), 1), 1),
            window=self.spec.window,
            caches_prefixes=geometry.prefix_caching is not False,
            can_preempt=_survives_preemption(geometry) if preempt is None else preempt,
        )


def _survives_preemption(geometry: Geometry) -> bool:
    """After a forced one, vLLM 0.30 fails an assertion if this connector loads the request's blocks."""
    return geometry.kv_connector != "OffloadingConnector" or not str(geometry.vllm_version).startswith("0.30.")


def _json_flag(settings: Settings, flag: str) -> dict[str, Any]:
    """With the keys that are given one by one, as in `--flag.key value`."""
    values = {}
    with suppress(ValueError, TypeError):
        values.update(json.loads(flag_value(settings, flag) or "{}"))
    for key in settings:
        if key.startswith(f"{flag}."):
            values[key.removeprefix(f"{flag}.").replace("-", "_")] = flag_value(settings, key)
    return values


def _served_layers(command: ServeCommand, settings: Settings) -> ModelLayers:
    """The model's, as the command changes them."""
    try:
        model = layers_of(command.model, command.python)
    except UnknownCache as error:
        raise CannotMirror(str(error)) from error
    overrides = _json_flag(settings, "--hf-overrides")
    if str(overrides.get("sliding_window")).isdecimal():
        model = with_window(model, int(overrides["sliding_window"]), overrides.get("layer_types"))
    if "--disable-sliding-window" in settings:
        layers = (replace(each, window=None) if isinstance(each, AttentionLayer) else each for each in model.layers)
        model = replace(model, layers=tuple(layers))
    state_dtype = flag_value(settings, "--mamba-ssm-cache-dtype") or flag_value(settings, "--mamba-cache-dtype")
    return replace(model, state_dtype=state_dtype) if state_dtype not in (None, "auto") else model


def _max_tokens(settings: Settings) -> int | None:
    """vLLM reads 8k as 8,000 and 8K as 8,192."""
    text = flag_value(settings, "--max-model-len") or ""
    unit = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}.get(text[-1:])
    with suppress(ValueError):
        return max(int(float(text[:-1]) * unit if unit else text), 0) or None
    return None


def _drafts_with_a_model(settings: Settings) -> bool:
    speculation = _json_flag(settings, "--speculative-config")
    return bool(speculation) and speculation.get("method") not in ("ngram", "ngram_gpu", "suffix")


def _with_cpu_kernels(command: ServeCommand, model: ModelLayers) -> ServeCommand:
    """For the layers that the CPU platform has no kernels of its own for, it interprets vLLM's."""
    if command.env.get(plugin.PLATFORM) != "cpu":
        return command
    env = dict(command.env)
    speculates = bool(_json_flag(settings_of(command), "--speculative-config"))
    for layer in model.layers:
        if isinstance(layer, DeltaNetLayer) or (isinstance(layer, Mamba2Layer) and speculates):
            env.setdefault(plugin.INTERPRET, "1")
        elif isinstance(layer, MlaLayer) and not backend_of(command):
            env[plugin.BACKEND] = "TRITON_MLA"
        elif isinstance(layer, AttentionLayer) and layer.value_size != layer.head_size and not backend_of(command):
            env[plugin.BACKEND] = "TRITON_ATTN_DIFFKV"
    return replace(command, env=env)


def _needs_half_precision(command: ServeCommand, model: ModelLayers) -> bool:
    """These kernels refuse float32, which is the CPU platform's default."""
    has_delta_net = any(isinstance(layer, DeltaNetLayer) for layer in model.layers)
    return interprets_model(command) and (has_delta_net or backend_of(command) in ("TRITON_MLA", "TRITON_ATTN_DIFFKV"))


def _budget_settings(budget: Budget, spec: TracerSpec, command: ServeCommand) -> Settings:
    settings = settings_of(command)
    limited: Settings = {}
    if budget.pool_tokens:
        for_widest_batch = budget.pool_blocks * min(block_size_of(command), LARGEST_USUAL_BLOCK)
        pool_tokens = max(budget.pool_tokens, for_widest_batch, spec.max_tokens * 3 // 2)
        limited[plugin.HALF_THREADS] = settings.get(plugin.HALF_THREADS, ("1",))
        limited[plugin.POOL_TOKENS] = settings.get(plugin.POOL_TOKENS, (str(pool_tokens),))
    if budget.max_requests:
        asked = flag_value(settings, "--max-num-seqs") or ""
        most = min(int(asked), budget.max_requests) if asked.isdecimal() else budget.max_requests
        limited["--max-num-seqs"] = ("--max-num-seqs", str(most))
    return limited


def cache_flags(spec: TracerSpec) -> dict[str, str]:
    """What vLLM must be told so that it caches as the oracle assumes."""
    flags = {
        "--dtype": spec.dtype,
        "--max-model-len": str(spec.max_tokens),
        "--kv-cache-dtype": spec.kv_cache_dtype,
        "--mamba-ssm-cache-dtype": spec.state_dtype,
    }
    return {flag: value for flag, value in flags.items() if value != "auto"}


def tracer_engine(command: ServeCommand, layers: int = FULL.layers) -> TracerEngine:
    """Raises CannotMirror, with the reason."""
    model = _served_layers(command, settings_of(command))
    command = _with_cpu_kernels(command, model)
    settings = settings_of(command)
    budget = budget_for(command, model, layers)
    dtype = flag_value(settings, "--dtype") or "auto"
    dtype = DTYPE_NAMES.get(dtype, dtype)
    notes = []
    if dtype == "float32" and _needs_half_precision(command, model):
        dtype = "bfloat16"
        notes.append("The tracer ran in bfloat16, since these kernels take no float32.")
    kv_cache_dtype = flag_value(settings, "--kv-cache-dtype") or "auto"
    spec = mirror(model, command.model, budget.size, dtype, kv_cache_dtype, _max_tokens(settings))

    unwanted = REAL_MODEL_FLAGS + ("--speculative-config",) * _drafts_with_a_model(settings)
    dropped = [key for key in settings if key.startswith(unwanted)]
    settings = {key: words for key, words in settings.items() if key not in dropped}
    if set(_json_flag(settings_of(command), "--hf-overrides")) <= {
        "sliding_window",
        "layer_types",
        "use_sliding_window",
    }:
        dropped = [key for key in dropped if not key.startswith("--hf-overrides")]  # The tracer has that window.
    if dropped:
        notes.append(f"The tracer ran without {', '.join(dropped)}, which need the real model.")

    settings |= {flag: (flag, value) for flag, value in cache_flags(spec).items()}
    settings |= _budget_settings(budget, spec, command)
    if "--enable-lora" in settings:
        settings[plugin.LOAD_ADAPTERS] = ("1",)
    tracer_command = replace(with_settings(command, settings), model=str(cached_folder(spec)))
    if command.prefill:
        prefill = settings_of(tracer_engine(command.prefill, layers).command)
        prefill |= {flag: (flag, value) for flag, value in cache_flags(spec).items()}
        prefill_command = replace(with_settings(command.prefill, prefill), model=tracer_command.model)
        tracer_command = replace(tracer_command, prefill=prefill_command)
    return TracerEngine(spec, tracer_command, budget.effort, tuple(notes))
