"""Tracer folders that version 0776c0b wrote must still open, and stand for the same weights."""

import json
from pathlib import Path

import numpy as np
import pytest

from harness.tracer.folder import read_folder
from harness.tracer.model.adapter import adapter_files
from harness.tracer.model.checkpoint import checkpoint_files
from tests.kinds.released import POSITIONS, SEQUENCE, digest_of

FOLDERS = sorted((Path(__file__).parents[1] / "fixtures" / "tracer-0776c0b").iterdir())


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_released_folder_gives_the_same_weights_and_logits(folder):
    expected = json.loads((folder / "expected.json").read_text())
    tracer = read_folder(folder)
    files = checkpoint_files(tracer)
    assert (tracer.spec.tag, tracer.bound) == (expected["tag"], expected["bound"])
    assert bool(tracer.spec.not_mirrored) == folder.name.endswith("8")  # Their quantised caches have no scales.
    assert json.loads(files["config.json"]) == json.loads((folder / "config.json").read_text())
    assert digest_of(files["model.safetensors"]) == expected["weights"]
    if expected["adapter"]:
        assert digest_of(adapter_files(tracer, "a.1")["adapter_model.safetensors"]) == expected["adapter"]

    exact = tracer.exact(SEQUENCE, POSITIONS)
    np.testing.assert_allclose(exact.logits, expected["logits"], atol=2e-4)
    np.testing.assert_allclose(exact.scales, expected["scales"], rtol=1e-3)
