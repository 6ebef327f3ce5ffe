"""A model's cache, from its config.json alone."""

from harness.models.common import common_layers
from harness.models.config import read_model
from harness.models.layers import ModelLayers


def layers_of(model: str, python: str | None = None) -> ModelLayers:
    """`model` is a hub name, a folder or a config.json, and `python` the one that has vLLM.

    Raises UsageError for bad input, and UnknownCache if the cache of a sound config cannot be determined.
    """
    return common_layers(read_model(model))
