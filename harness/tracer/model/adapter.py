"""Makes LoRA adapters that change the values of every attention layer, so that blocks cached under another show.

An adapter is called `NAME.VERSION`, and its weights follow from that. A server knows it by NAME alone.
"""

import copy
import json
import zlib
from dataclasses import replace
from functools import lru_cache

import numpy as np
from safetensors.numpy import load, save

from harness.kinds.attention import Attention, AttentionLayer
from harness.kinds.tokens import CONTENT, READ_SIZE, sparse_signs
from harness.tracer.model.checkpoint import checkpoint_files
from harness.tracer.model.oracle import Tracer

RANK = 8
# Four signs times this are as large as a value itself. The sums are halves up to 6, which bfloat16 holds exactly.
GAIN = 0.5
LOAD_ROUTE = "/v1/load_lora_adapter"
UNLOAD_ROUTE = "/v1/unload_lora_adapter"


def served_name(adapter: str) -> str:
    return adapter.partition(".")[0]


def adaptable_layers(tracer: Tracer) -> dict[int, Attention]:
    """Returns the layers that have a projection of values alone, which MLA has not."""
    layers = {}
    for index, mixer in enumerate(tracer.mixers):
        if isinstance(mixer, Attention) and mixer.keeps_cache and isinstance(tracer.spec.layers[index], AttentionLayer):
            layers[index] = mixer
    return layers


def _factors(adapter: str, layer: int, mixer: Attention) -> tuple[np.ndarray, np.ndarray]:
    """Returns A, which picks signs from the embedding, and B, which adds four of them to each value."""
    rng = np.random.RandomState([zlib.crc32(adapter.encode()), layer])
    down = np.eye(READ_SIZE, dtype=np.float32)[rng.permutation(range(CONTENT.start, CONTENT.stop))[:RANK]]
    up = GAIN * sparse_signs(rng, mixer.value.size // READ_SIZE, slice(0, RANK), RANK, terms=4)
    by_head = up.reshape(*mixer.value.shape[:2], RANK) * mixer.value_unit
    return down, by_head.reshape(up.shape)


@lru_cache(maxsize=8)
def adapted(tracer: Tracer, adapter: str | None) -> Tracer:
    """Returns the oracle for requests under this adapter."""
    if adapter is None:
        return tracer
    changed = copy.copy(tracer)
    changed.mixers = list(tracer.mixers)
    adaptable = adaptable_layers(tracer)
    for index, mixer in enumerate(tracer.mixers):
        source = tracer.spec.layers[index].reads
        source = index if source is None else source
        if source in adaptable and isinstance(mixer, Attention):
            down, up = _factors(adapter, source, mixer)
            changed.mixers[index] = replace(mixer, value=mixer.value + (up @ down).reshape(mixer.value.shape))
            changed.mixers[index].readout = mixer.readout
    return changed


@lru_cache(maxsize=1)
def _value_projections(tracer: Tracer) -> dict[str, np.ndarray]:
    tensors = load(checkpoint_files(tracer)["model.safetensors"])
    return {name.removesuffix(".weight"): tensor for name, tensor in tensors.items() if name.endswith("v_proj.weight")}


def adapter_files(tracer: Tracer, adapter: str) -> dict[str, bytes]:
    """Returns a folder in PEFT's format."""
    tensors = {}
    for layer, mixer in adaptable_layers(tracer).items():
        ((module, weights),) = (item for item in _value_projections(tracer).items() if f".layers.{layer}." in item[0])
        down, up = _factors(adapter, layer, mixer)
        against_norm = np.abs(weights).max() / np.abs(mixer.value).max()
        down = np.pad(down, ((0, 0), (0, tracer.hidden_size - READ_SIZE))) * against_norm
        tensors[f"base_model.model.{module}.lora_A.weight"] = down
        tensors[f"base_model.model.{module}.lora_B.weight"] = up
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["v_proj"], "bias": "none"}
    return {"adapter_model.safetensors": save(tensors), "adapter_config.json": json.dumps(config).encode()}
