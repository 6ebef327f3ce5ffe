"""Builds a model from its config.json, without weights."""

import json
import re
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype

from harness.plugin.sizing.configs import Refused, StatedConfig, text_model, without_own_code

PLAIN_CACHE_DTYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla")
# For a file that leaves them out. Any value will do: they shape norms, rotations and feed-forward layers, and no cache.
WEIGHTS_ONLY = {
    "attention_bias": False,
    "block_auto_adjust_ff_dim": False,
    "block_dim": 1024,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
    "first_k_dense_replace": 0,
    "hidden_act": "silu",
    "layer_norm_epsilon": 1e-5,
    "layernorm_epsilon": 1e-5,
    "n_group": 1,
    "norm_topk_prob": False,
    "num_experts_per_tok": 1,
    "pad_token_id": 0,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default"},
    "rope_theta": 10000.0,
    "routed_scaling_factor": 1.0,
    "swiglu_alpha": 1.0,
    "swiglu_beta": 1.0,
    "swiglu_limit": 1.0,
    "tie_word_embeddings": False,
    "topk_group": 1,
}
WITHOUT_STATES = {"intermediate_size": 1024}  # In some models it sizes a state.
OWN_CODE_NOTE = "The model's own configuration code was not run: only what its config.json states was read."
TEXT_ONLY_NOTE = "Only its language model was built: the whole needs more than this config.json."


def _engine_config(folder: str, options: dict[str, Any]) -> Any:
    registry._run_in_subprocess = lambda inspect: inspect()  # Another interpreter would be on another platform.
    arguments = EngineArgs(
        model=folder,
        skip_tokenizer_init=True,
        language_model_only=True,
        mm_device_do_normalize=False,  # It would read the image processor's file.
        enforce_eager=True,
        enable_prefix_caching=False,
        distributed_executor_backend="mp",
        **options,
    )
    return arguments.create_engine_config()


def _drop_weight_quantization(config: Any) -> None:
    """Drops what would need a GPU's kernels, and keeps the cache dtype that it implies."""
    cache = config.cache_config
    has_scheme = getattr(config.quant_config, "kv_cache_scheme", None) is not None
    if has_scheme and cache.cache_dtype == "auto" and not config.model_config.use_mla:
        cache.cache_dtype = "fp8"
    config.quant_config = None
    config.model_config.quantization = None


def _fill_in(model_config: Any) -> None:
    has_states = model_config.is_hybrid or model_config.is_attention_free
    model_config.hf_text_config.moe_intermediate_size = 1024  # A class's default may not divide among devices.
    for key, value in (WEIGHTS_ONLY if has_states else WEIGHTS_ONLY | WITHOUT_STATES).items():
        if getattr(model_config.hf_text_config, key, None) is None:
            setattr(model_config.hf_text_config, key, value)


def _build_once(values: dict[str, Any], options: dict[str, Any], fill_in: bool) -> tuple[Any, Any]:
    with TemporaryDirectory(prefix="kvharness-") as folder:
        Path(folder, "config.json").write_text(json.dumps(without_own_code(values)))
        config = _engine_config(folder, options)
        _drop_weight_quantization(config)
        if config.cache_config.cache_dtype not in PLAIN_CACHE_DTYPES:
            raise Refused(f"its cache is in {config.cache_config.cache_dtype}, whose pages depend on the GPU's backend")
        if fill_in:
            _fill_in(config.model_config)
        with set_default_torch_dtype(config.model_config.dtype), set_current_vllm_config(config):
            model = initialize_model(config)
    return config, model


def _build(values: dict[str, Any], options: dict[str, Any]) -> tuple[Any, Any]:
    with suppress(Exception):  # The second try fails in the same way, unless a key was missing.
        return _build_once(values, options, fill_in=False)
    return _build_once(values, options, fill_in=True)


def _known_cause(error: Exception, values: dict[str, Any]) -> str | None:
    for architecture in values.get("architectures") or ():
        if last_version := registry._PREVIOUSLY_SUPPORTED_MODELS.get(architecture):
            return f"vLLM lists {last_version} as its last version with {architecture}"
    if missing := re.search(r"Config' object has no attribute '(\w+)'", str(error)):
        return f"vLLM needs its {missing[1]}, which the file does not state"
    return None


def stand_in_architecture(values: dict[str, Any]) -> str | None:
    """If vLLM knows none of the file's architectures, returns the language model of its package for the model_type."""
    named = set(values.get("architectures") or ())
    if not named or named & set(registry.ModelRegistry.get_supported_archs()):
        return None
    for architecture, (module, _) in registry._TEXT_GENERATION_MODELS.items():
        if module == f"vllm.models.{values['model_type']}":
            return str(architecture)
    return None


def build(values: dict[str, Any], options: dict[str, Any]) -> tuple[Any, Any, list[str]]:
    """Returns the configuration, the model and notes for people. `options` are vLLM's engine arguments."""
    try:
        config, model = _build(values, options)
    except Exception as error:  # A model's code fails in any way on a config that it does not expect.
        if text_values := text_model(values):
            with suppress(Exception):
                return *_build(text_values, options), [TEXT_ONLY_NOTE]
        if cause := _known_cause(error, values):
            raise Refused(cause) from error
        raise
    return config, model, [OWN_CODE_NOTE] if isinstance(config.model_config.hf_config, StatedConfig) else []
