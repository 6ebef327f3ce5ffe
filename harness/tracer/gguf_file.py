"""Writes a tracer in llama.cpp's format."""

from pathlib import Path

import gguf
import numpy as np

from harness.kinds.attention import Attention
from harness.kinds.base import NORM_EPSILON, Tensors
from harness.kinds.decoders import Llama
from harness.kinds.rope import ROPE_THETA
from harness.kinds.rounding import ROUNDOFF
from harness.kinds.tokens import BANK_BITS, ONE, VOCABULARY_SIZE
from harness.tracer.model.checkpoint import model_tensors, token_name
from harness.tracer.model.oracle import BANK_PENALTY, Tracer
from harness.tracer.model.spec import GGUF_FILE
from harness.util.errors import UsageError

END_TOKEN = VOCABULARY_SIZE  # llama.cpp needs one. It is never likely, so no answer ends by itself.
STILL = 2.0**100  # A pair whose frequency is divided by this does not turn.


def _check(tracer: Tracer) -> None:
    """Refuses a tracer that llama.cpp's Llama cannot compute."""
    if type(tracer.architecture) is not Llama:
        raise UsageError(f"--gguf needs full attention in every layer; this tracer is a {tracer.architecture.NAME}")
    if tracer.spec.kv_cache_dtype not in ("auto", *ROUNDOFF):
        raise UsageError(f"--gguf cannot be used with a cache in {tracer.spec.kv_cache_dtype}, which llama.cpp lacks")


def _in_pairs(weights: np.ndarray, mixer: Attention) -> np.ndarray:
    """Puts the two dimensions of each turning pair side by side, and multiplies them by the rotation's gain."""
    rotary = mixer.rotary
    by_head = weights.reshape(-1, len(rotary.order), weights.shape[1])[:, rotary.order]
    by_head[:, : len(rotary.turning)] *= rotary.gain
    return by_head.reshape(weights.shape)


def _frequency_divisors(mixer: Attention, theta: float) -> np.ndarray:
    """Says how much slower than in plain RoPE each pair turns, which describes every kind of scaling."""
    pairs = len(mixer.rotary.order) // 2
    turning = np.arange(len(mixer.rotary.frequencies))
    divisors = np.full(pairs, STILL)
    divisors[turning] = theta ** (-turning / pairs) / np.array(mixer.rotary.frequencies)
    return divisors


def _tensors(tracer: Tracer, theta: float) -> Tensors:
    mixer = tracer.mixers[0]  # All layers rotate alike.
    assert isinstance(mixer, Attention)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(tracer.mixers))
    tensors = {"rope_freqs.weight": _frequency_divisors(mixer, theta)}
    for name, weights in model_tensors(tracer).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weights = _in_pairs(weights, mixer)
        tensors[names[name.removesuffix(".weight")] + ".weight"] = weights
    for name in ("token_embd.weight", "output.weight"):
        tensors[name] = np.pad(tensors[name], ((0, 1), (0, 0)))
    tensors["output.weight"][END_TOKEN, ONE] = -BANK_BITS * BANK_PENALTY
    return tensors


def _add_tokenizer(writer: gguf.GGUFWriter, tag: str) -> None:
    """Gives each token its word, as a unigram model, which of llama.cpp's kinds needs no tokens for bytes."""
    words = [f"▁{token_name(tag, token)}" for token in range(VOCABULARY_SIZE)]
    writer.add_tokenizer_model("t5")
    writer.add_token_list([*words, "</s>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(words) + [gguf.TokenType.CONTROL])
    writer.add_unk_token_id(0)
    writer.add_eos_token_id(END_TOKEN)
    writer.add_add_eos_token(False)
    writer.add_add_space_prefix(True)


def write_gguf(tracer: Tracer, folder: Path) -> None:
    _check(tracer)
    folder.mkdir(parents=True, exist_ok=True)
    config = tracer.architecture.config()
    theta = config.get("rope_theta", ROPE_THETA)
    unfinished = folder / f"{GGUF_FILE}.part"
    writer = gguf.GGUFWriter(unfinished, "llama")
    writer.add_context_length(tracer.spec.max_tokens)
    writer.add_block_count(len(tracer.mixers))
    writer.add_embedding_length(tracer.hidden_size)
    writer.add_feed_forward_length(tracer.architecture.mlp_size)
    writer.add_layer_norm_rms_eps(NORM_EPSILON)
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(theta)
    _add_tokenizer(writer, tracer.spec.tag)
    for name, weights in _tensors(tracer, theta).items():
        writer.add_tensor(name, np.ascontiguousarray(weights, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.replace(folder / GGUF_FILE)
