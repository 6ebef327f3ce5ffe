"""Builds random-weight models of real hybrid architectures, small enough for a CPU.

As in the real ones, a state is worth hundreds of one attention layer's tokens.
"""

import math
import os
import shutil
from pathlib import Path
from typing import Any

from harness.util.errors import UsageError
from harness.util.files import digest

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_COMMON = {
    "vocab_size": 49152,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
    "max_position_embeddings": 2048,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "mamba_n_heads": 4,
    "mamba_chunk_size": 32,
    "initializer_range": 0.1,
}
CONFIGS: dict[str, dict[str, Any]] = {
    "tiny-granite-4.0-h": {
        **_COMMON,
        "model_type": "granitemoehybrid",
        "num_hidden_layers": 24,
        "layer_types": ["mamba", "mamba", "mamba", "attention", "mamba", "mamba"] * 4,
        "mamba_d_state": 120,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 128,
        "position_embedding_type": "nope",
        "residual_multiplier": 0.22,
    },
    "tiny-falcon-h1": {
        **_COMMON,
        "model_type": "falcon_h1",
        "num_hidden_layers": 16,
        "head_dim": 8,
        "mamba_d_ssm": 128,
        "mamba_d_state": 128,
        "mamba_n_groups": 2,
        "key_multiplier": 2.0,
    },
}


def cached(name: str) -> Path:
    """Returns the model's folder in the user's cache. It is built on first use, and again when this file changes."""
    cache = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "kvharness")
    folder = cache / digest(Path(__file__).read_text())[:8] / name
    if not folder.exists():
        try:
            _build(name, folder)
        except (ImportError, OSError) as error:
            raise UsageError(f"model={name} needs transformers, torch and {TOKENIZER}: {error}") from error
    return folder


def _build(name: str, folder: Path) -> None:
    """Draws the same weights every time. The folder appears whole or not at all."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIGS[name]), dtype=torch.float32)
        for parameter_name, parameter in model.named_parameters():
            # Heads forget over ten to a thousand tokens, so that a damaged state shows long afterwards.
            if parameter_name.endswith("A_log"):
                parameter.copy_(torch.linspace(math.log(0.01), 0, len(parameter)))
            elif parameter_name.endswith("dt_bias"):
                parameter.fill_(-2.5)
            elif "conv1d" in parameter_name:
                parameter.normal_(std=0.3)
    partial = folder.with_name(f".{folder.name}.{os.getpid()}.partial")
    try:
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        if not folder.exists():
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
