"""Writes a tracer as a model folder that any engine can load."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from harness.kinds import tokens
from harness.kinds.base import NORM_EPSILON, Architecture, Config, Tensors
from harness.kinds.rope import PLAIN_ROPE, ROPE_THETA
from harness.kinds.scales import quantization_keys
from harness.kinds.tokens import BANK_BITS, BANK_SIZE, NEXT_BANK, ONE, READ_SIZE, VOCABULARY_SIZE
from harness.tracer.model.draft import Drafter
from harness.tracer.model.oracle import BANK_PENALTY, Tracer
from harness.tracer.model.spec import SPEC_FILE

DRAFT_FOLDER = "draft"
FLOAT32_WRITE_GAIN = 2.0**-6  # Nothing underflows in float32, and a norm would notice more.
VOCABULARY_STEP = 64  # vLLM pads a vocabulary to a multiple of this, and then divides it among the workers.
TOKENIZER_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "chat_template": "{% for message in messages %}{{ message['content'] }} {% endfor %}",  # It adds no token.
}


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


def _column_gains(tracer: Tracer) -> np.ndarray:
    readout_gains = np.array([_write_gain(tracer, readout.layer) for readout in tracer.readouts])
    return readout_gains[tracer.readout_of_column]


def _output_head(tracer: Tracer) -> np.ndarray:
    weights = np.zeros((_padded_vocabulary_size(tracer), tracer.hidden_size))
    every_token = np.arange(VOCABULARY_SIZE)
    columns = tracer.columns.ravel()
    gains = _column_gains(tracer)[columns]
    weights[every_token, READ_SIZE + columns] = tracer.signs.ravel() / gains
    weights[every_token, NEXT_BANK] = tokens.bank_bits(every_token // BANK_SIZE) * BANK_PENALTY / 2
    weights[every_token, ONE] = -BANK_BITS * BANK_PENALTY / 2
    weights[VOCABULARY_SIZE:, ONE] = -BANK_BITS * BANK_PENALTY
    return weights


def _embedding(tracer: Tracer) -> np.ndarray:
    embedding = np.zeros((_padded_vocabulary_size(tracer), tracer.hidden_size))
    embedding[:VOCABULARY_SIZE, :READ_SIZE] = tokens.embedding()
    return embedding


def model_tensors(tracer: Tracer) -> Tensors:
    layers = []
    for index, mixer in enumerate(tracer.mixers):
        layers.append(tracer.architecture.layer_tensors(mixer, _output_projection(tracer, index)))
    return tracer.architecture.tensors(_embedding(tracer), layers, _output_head(tracer))


def _draft_tensors(drafter: Drafter) -> Tensors:
    tracer = drafter.tracer
    draft = drafter.draft
    output = _output_projection(tracer, draft.layer)
    gains = drafter.weights * _column_gains(tracer) / _write_gain(tracer, draft.layer)
    output[READ_SIZE : READ_SIZE + tracer.write_size] = gains[:, None] * output[READ_SIZE + drafter.sources]
    layer = draft.architecture.layer_tensors(drafter.mixer, output)
    return draft.tensors(_embedding(tracer), layer, _output_head(tracer))


def _config_json(tracer: Tracer, architecture: Architecture) -> Config:
    spec = tracer.spec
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
    config = common | architecture.config() | quantization_keys(spec)
    if architecture.HAS_TEXT_CONFIG:
        config["text_config"] = {key: value for key, value in config.items() if key != "model_type"}
    return config


def _tokenizer_json(tag: str) -> dict[str, Any]:
    """Gives each token a word. There are no special ones, so no prompt is added to and no answer ends by itself.

    It only looks words up, but in the form of Llama's tokenizer, since llama.cpp's converter takes no plainer one.
    """
    vocabulary = {token_name(tag, token): token for token in range(VOCABULARY_SIZE)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "decoder": {"type": "Sequence", "decoders": [{"type": "WordPiece", "prefix": "##", "cleanup": False}]},
        "model": {
            "type": "BPE",
            "vocab": vocabulary,
            "merges": [],
            "ignore_merges": True,
            "byte_fallback": True,
            "unk_token": token_name(tag, 0),
            "fuse_unk": True,
        },
    }


def _weights_file(tensors: Tensors) -> bytes:
    in_float32 = {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in tensors.items()}
    return save(in_float32, metadata={"format": "pt"})


def checkpoint_files(tracer: Tracer) -> dict[str, bytes]:
    """Returns the folder's files. The spec comes last, so a folder that has one is complete."""
    config = _config_json(tracer, tracer.architecture)
    files = {}
    if draft := tracer.draft:
        config |= draft.TARGET_KEYS
        draft_config = _config_json(tracer, draft.architecture) | draft.config()
        files[f"{DRAFT_FOLDER}/config.json"] = json.dumps(draft_config, indent=1).encode()
        files[f"{DRAFT_FOLDER}/model.safetensors"] = _weights_file(_draft_tensors(Drafter(tracer, draft)))
    return files | {
        "model.safetensors": _weights_file(model_tensors(tracer)),
        "tokenizer.json": json.dumps(_tokenizer_json(tracer.spec.tag)).encode(),
        "tokenizer_config.json": json.dumps(TOKENIZER_CONFIG).encode(),
        "config.json": json.dumps(config, indent=1).encode(),
        SPEC_FILE: tracer.spec.to_json().encode(),
    }


def write_checkpoint(tracer: Tracer, folder: Path) -> None:
    for name, content in checkpoint_files(tracer).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
