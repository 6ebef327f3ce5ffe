"""Writes a tracer as a model folder that any engine can load."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from harness.kinds import tokens
from harness.kinds.base import NORM_EPSILON, Config, Tensors
from harness.kinds.rope import PLAIN_ROPE, ROPE_THETA
from harness.kinds.scales import quantization_keys
from harness.kinds.tokens import BANK_BITS, BANK_SIZE, NEXT_BANK, ONE, READ_SIZE, VOCABULARY_SIZE
from harness.tracer.model.oracle import BANK_PENALTY, Tracer
from harness.tracer.model.spec import SPEC_FILE

FLOAT32_WRITE_GAIN = 2.0**-6  # Nothing underflows in float32, and a norm would notice more.
VOCABULARY_STEP = 64  # vLLM pads a vocabulary to a multiple of this, and then divides it among the workers.


def token_name(tag: str, token: int) -> str:
    return f"t{tag}_{token}"


def _padded_vocabulary_size(tracer: Tracer) -> int:
    step = math.lcm(VOCABULARY_STEP, tracer.spec.tp)
    return -(-VOCABULARY_SIZE // step) * step


def _write_gain(tracer: Tracer, layer: int) -> float:
    if tracer.spec.dtype == "float32":
        return FLOAT32_WRITE_GAIN
    return tracer.mixers[layer].write_gain


def _output_projection(tracer: Tracer, layer: int) -> np.ndarray:
    mixer = tracer.mixers[layer]
    weights = np.zeros((tracer.hidden_size, mixer.heads, mixer.output_size))
    for readout in tracer.readouts:
        if readout.layer == layer:
            weights[READ_SIZE + readout.columns, readout.heads] = mixer.readout[readout.heads].transpose(2, 0, 1)
    return _write_gain(tracer, layer) * weights.reshape(tracer.hidden_size, -1)


def _output_head(tracer: Tracer) -> np.ndarray:
    weights = np.zeros((_padded_vocabulary_size(tracer), tracer.hidden_size))
    every_token = np.arange(VOCABULARY_SIZE)
    columns = tracer.columns.ravel()
    readout_gains = np.array([_write_gain(tracer, readout.layer) for readout in tracer.readouts])
    gains = readout_gains[tracer.readout_of_column[columns]]
    weights[every_token, READ_SIZE + columns] = tracer.signs.ravel() / gains
    weights[every_token, NEXT_BANK] = tokens.bank_bits(every_token // BANK_SIZE) * BANK_PENALTY / 2
    weights[every_token, ONE] = -BANK_BITS * BANK_PENALTY / 2
    weights[VOCABULARY_SIZE:, ONE] = -BANK_BITS * BANK_PENALTY
    return weights


def _tensors(tracer: Tracer) -> Tensors:
    output_head = _output_head(tracer)
    embedding = np.zeros(output_head.shape)
    embedding[:VOCABULARY_SIZE, :READ_SIZE] = tokens.embedding()
    layers = []
    for index, mixer in enumerate(tracer.mixers):
        layers.append(tracer.architecture.layer_tensors(mixer, _output_projection(tracer, index)))
    return tracer.architecture.tensors(embedding, layers, output_head)


def _config_json(tracer: Tracer) -> Config:
    spec = tracer.spec
    architecture = tracer.architecture
    common = {
        "architectures": [architecture.NAME],
        "model_type": architecture.MODEL_TYPE,
        "dtype": spec.dtype,
        "torch_dtype": spec.dtype,
        "vocab_size": _padded_vocabulary_size(tracer),
        "hidden_size": tracer.hidden_size,
        "intermediate_size": architecture.mlp_size,
        "num_hidden_layers": len(spec.layers),
        "max_position_embeddings": spec.max_tokens,
        "rms_norm_eps": NORM_EPSILON,
        "rope_theta": ROPE_THETA,
        "rope_parameters": PLAIN_ROPE,
        "attention_bias": False,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    return common | architecture.config() | quantization_keys(spec)


def _tokenizer_json(tag: str) -> dict[str, Any]:
    """Gives each token a word. There are no special ones, so no prompt is added to and no answer ends by itself."""
    vocabulary = {token_name(tag, token): token for token in range(VOCABULARY_SIZE)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": token_name(tag, 0)},
    }


def checkpoint_files(tracer: Tracer) -> dict[str, bytes]:
    """Returns the folder's files. The spec comes last, so a folder that has one is complete."""
    tensors = _tensors(tracer)
    in_float32 = {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in tensors.items()}
    return {
        "model.safetensors": save(in_float32, metadata={"format": "pt"}),
        "tokenizer.json": json.dumps(_tokenizer_json(tracer.spec.tag)).encode(),
        "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}).encode(),
        "config.json": json.dumps(_config_json(tracer), indent=1).encode(),
        SPEC_FILE: tracer.spec.to_json().encode(),
    }


def write_checkpoint(tracer: Tracer, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in checkpoint_files(tracer).items():
        (folder / name).write_bytes(content)
