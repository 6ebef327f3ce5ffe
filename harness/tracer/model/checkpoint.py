"""A tracer as a model folder that any engine can load."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from harness.tracer.model import tokens
from harness.tracer.model.architectures import MLP_SIZE, NORM_EPSILON, config_json
from harness.tracer.model.attention import Attention
from harness.tracer.model.oracle import BANK_PENALTY, Tracer
from harness.tracer.model.recurrent import DeltaNet, Mamba2
from harness.tracer.model.spec import SPEC_FILE
from harness.tracer.model.tokens import BANK_BITS, BANK_SIZE, NEXT_BANK, ONE, READ_SIZE, VOCABULARY_SIZE

Tensors = dict[str, np.ndarray]

NORM_DIVISOR = math.sqrt(NORM_EPSILON)
# Qwen3.5's norms multiply by 1 + weight. This weight is large enough to hide the 1.
OFFSET_NORM_WEIGHT = 2.0**15
GATE = 32.0  # SiLU leaves it as it is, and its sigmoid is 1.


def token_name(tag: str, token: int) -> str:
    return f"t{tag}_{token}"


class _Checkpoint:
    """Every factor here is a power of two, so that it changes no rounding."""

    def __init__(self, tracer: Tracer, model_type: str) -> None:
        self.tracer = tracer
        self.model_type = model_type
        self.hidden_size = tracer.hidden_size
        self.norm_weight = OFFSET_NORM_WEIGHT if model_type == "qwen3_5_text" else NORM_DIVISOR
        self.norm_gain = self.norm_weight / NORM_DIVISOR

    def write_gain(self, layer: int) -> float:
        """Too small to move a norm by a rounding step, yet not so small that a norm's output underflows in float16."""
        if self.tracer.spec.dtype == "float32":
            return 2.0**-6
        # After a run of one token, a Mamba-2 state writes up to a hundred times as much as usual.
        return 2.0**-2 if isinstance(self.tracer.mixers[layer], Mamba2) else 2.0

    def norm(self, size: int | None = None) -> np.ndarray:
        return np.full(size or self.hidden_size, self.norm_weight)

    def reading(self, weights: np.ndarray) -> np.ndarray:
        """A projection of the embedding, as one of the normed hidden state."""
        rows = weights.reshape(-1, READ_SIZE) / self.norm_gain
        return np.pad(rows, ((0, 0), (0, self.hidden_size - READ_SIZE)))

    def writing(self, layer: int) -> np.ndarray:
        mixer = self.tracer.mixers[layer]
        weights = np.zeros((self.hidden_size, mixer.heads, mixer.output_size))
        for readout in self.tracer.readouts:
            if readout.layer == layer:
                weights[READ_SIZE + readout.columns, readout.heads] = mixer.readout[readout.heads].transpose(2, 0, 1)
        return self.write_gain(layer) * weights.reshape(self.hidden_size, -1)

    def output_head(self) -> np.ndarray:
        weights = np.zeros((VOCABULARY_SIZE, self.hidden_size))
        every_token = np.arange(VOCABULARY_SIZE)
        columns = self.tracer.columns.ravel()
        readout_gains = np.array([self.write_gain(readout.layer) for readout in self.tracer.readouts])
        gains = readout_gains[self.tracer.readout_of_column[columns]]
        weights[every_token, READ_SIZE + columns] = self.tracer.signs.ravel() / gains
        weights[:, NEXT_BANK] = tokens.bank_bits(every_token // BANK_SIZE) * BANK_PENALTY / 2
        weights[:, ONE] = -BANK_BITS * BANK_PENALTY / 2
        return weights / self.norm_gain

    def attention(self, layer: int, mixer: Attention) -> Tensors:
        if mixer.latent is not None and mixer.from_latent is not None:
            rope_key = mixer.key[0, mixer.rotary.order[0] :]
            return {
                "q_proj.weight": self.reading(mixer.query),
                "kv_a_proj_with_mqa.weight": self.reading(np.concatenate([mixer.latent, rope_key])),
                "kv_a_layernorm.weight": self.norm(len(mixer.latent)),
                "kv_b_proj.weight": mixer.from_latent,
                "o_proj.weight": self.writing(layer),
            }
        tensors = {
            "q_proj.weight": self.reading(mixer.query),
            "k_proj.weight": self.reading(mixer.key),
            "v_proj.weight": self.reading(mixer.value),
            "o_proj.weight": self.writing(layer),
        }
        if mixer.sinks is not None:
            tensors["sinks" if self.model_type == "granite_swa" else "attention_sink_bias"] = mixer.sinks
        if self.model_type == "qwen3_5_text":  # Queries and keys are normed, and each query has a gate after it.
            gated = np.concatenate([mixer.query / self.norm_gain, _constant(mixer.query.shape[:2], GATE)], axis=1)
            tensors["q_proj.weight"] = self.reading(gated)
            tensors["k_proj.weight"] /= self.norm_gain
            tensors["q_norm.weight"] = self.norm(mixer.query.shape[1])
            tensors["k_norm.weight"] = self.norm(mixer.query.shape[1])
        return tensors

    def mamba2(self, layer: int, mixer: Mamba2) -> Tensors:
        inner_size = mixer.heads * mixer.output_size
        return {
            "in_proj.weight": self.reading(np.concatenate([_constant((inner_size,), GATE), mixer.inputs, mixer.step])),
            "conv1d.weight": mixer.taps[:, None],
            "conv1d.bias": np.zeros(len(mixer.taps)),
            "dt_bias": mixer.step_bias,
            "A_log": mixer.log_rate,
            "D": np.zeros(mixer.heads),
            "norm.weight": np.full(inner_size, NORM_DIVISOR / GATE),
            "out_proj.weight": self.writing(layer),
        }

    def delta_net(self, layer: int, mixer: DeltaNet) -> Tensors:
        return {
            "in_proj_qkv.weight": self.reading(mixer.inputs),
            "in_proj_z.weight": self.reading(_constant((mixer.heads * mixer.output_size,), GATE)),
            "in_proj_b.weight": self.reading(mixer.strength),
            "in_proj_a.weight": self.reading(mixer.step),
            "conv1d.weight": mixer.taps[:, None],
            "dt_bias": mixer.step_bias,
            "A_log": mixer.log_rate,
            "norm.weight": np.full(mixer.output_size, NORM_DIVISOR / GATE),
            "out_proj.weight": self.writing(layer),
        }

    def layer(self, layer: int) -> Tensors:
        mixer = self.tracer.mixers[layer]
        if isinstance(mixer, Attention):
            name, mixer_tensors = "self_attn", self.attention(layer, mixer)
        elif isinstance(mixer, Mamba2):
            name, mixer_tensors = "mixer", self.mamba2(layer, mixer)
        else:
            name, mixer_tensors = "linear_attn", self.delta_net(layer, mixer)
        if self.model_type == "nemotron_h":
            return _under("mixer", mixer_tensors) | {"norm.weight": self.norm()}

        return _under(name, mixer_tensors) | {
            "input_layernorm.weight": self.norm(),
            "post_attention_layernorm.weight": self.norm(),
            "mlp.gate_proj.weight": np.zeros((MLP_SIZE, self.hidden_size)),
            "mlp.up_proj.weight": np.zeros((MLP_SIZE, self.hidden_size)),
            "mlp.down_proj.weight": np.zeros((self.hidden_size, MLP_SIZE)),
        }

    def tensors(self) -> Tensors:
        body, embedding_name, norm_name = "model", "embed_tokens", "norm"
        if self.model_type == "nemotron_h":
            body, embedding_name, norm_name = "backbone", "embeddings", "norm_f"
        embedding = np.pad(tokens.embedding(), ((0, 0), (0, self.hidden_size - READ_SIZE)))
        tensors = {f"{body}.{embedding_name}.weight": embedding, f"{body}.{norm_name}.weight": self.norm()}
        for layer in range(len(self.tracer.mixers)):
            tensors |= _under(f"{body}.layers.{layer}", self.layer(layer))
        return tensors | {"lm_head.weight": self.output_head()}


def _constant(shape: tuple[int, ...], value: float) -> np.ndarray:
    """A projection that gives every token this value."""
    weights = np.zeros((*shape, READ_SIZE))
    weights[..., ONE] = value
    return weights


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _tokenizer_json(tag: str) -> dict[str, Any]:
    """A word for each token, and no special ones: nothing is added to a prompt, and no answer ends by itself."""
    vocabulary = {token_name(tag, token): token for token in range(VOCABULARY_SIZE)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": token_name(tag, 0)},
    }


def checkpoint_files(tracer: Tracer) -> dict[str, bytes]:
    """The spec comes last, so a folder that has one is complete."""
    config = config_json(tracer.spec, tracer.hidden_size)
    tensors = _Checkpoint(tracer, config["model_type"]).tensors()
    in_float32 = {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in tensors.items()}
    return {
        "model.safetensors": save(in_float32, metadata={"format": "pt"}),
        "tokenizer.json": json.dumps(_tokenizer_json(tracer.spec.tag)).encode(),
        "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}).encode(),
        "config.json": json.dumps(config, indent=1).encode(),
        SPEC_FILE: tracer.spec.to_json().encode(),
    }


def write_checkpoint(tracer: Tracer, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in checkpoint_files(tracer).items():
        (folder / name).write_bytes(content)
