"""Summarises a tracer, so that a fixture can stand for its weights without holding them."""

import hashlib

import numpy as np
from safetensors.numpy import load

SEQUENCE = np.random.RandomState(0).randint(0, 2048, 300)
POSITIONS = np.array([0, 25, 299])


def digest_of(safetensors):
    """Hashes the tensors' names, shapes and values. Adding zero makes -0 and 0 alike."""
    digest = hashlib.sha256()
    for name, tensor in sorted(load(safetensors).items()):
        digest.update(f"{name}{tensor.shape}{tensor.dtype}".encode() + (tensor + 0.0).tobytes())
    return digest.hexdigest()
