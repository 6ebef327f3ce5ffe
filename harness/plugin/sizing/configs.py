"""Provides configuration classes for any config.json. No code of the model's own is run."""

import json
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PretrainedConfig, dynamic_module_utils
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm.transformers_utils.config import _CONFIG_REGISTRY

KNOWN_TYPES = {name.lower(): name for name in [*CONFIG_MAPPING, *_CONFIG_REGISTRY]}


class Refused(Exception):
    pass


class Fields(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class StatedConfig(PretrainedConfig):
    """Stands for a class that only the model's own code defines. It has the file's values and no others."""

    def __init__(self, **values: Any) -> None:
        for key, value in values.items():
            if key.endswith("_config") and isinstance(value, dict) and "model_type" in value:
                values[key] = _config_class(value["model_type"])(**value)
            elif key.endswith("_configs"):  # One for each layer.
                values[key] = json.loads(json.dumps(value), object_hook=Fields)
        if values.get("use_sliding_window") is False:
            values["sliding_window"] = None
        if "max_position_embeddings" in values:  # The base class reads it before it takes the other values.
            self.max_position_embeddings = values["max_position_embeddings"]
        super().__init__(**values)


def _config_class(model_type: str) -> Any:
    if model_type in _CONFIG_REGISTRY:
        return _CONFIG_REGISTRY[model_type]
    if model_type in CONFIG_MAPPING:
        return CONFIG_MAPPING[model_type]
    # transformers would give a subclass an `__init__` of its own making.
    return type("StatedConfig", (StatedConfig,), {"model_type": model_type, "__init__": StatedConfig.__init__})


def _refuse_remote_code(*_: Any, **__: Any) -> None:
    raise Refused("vLLM can build it only by running the model's own code")


def without_own_code(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the values as vLLM is to read them. A model_type that nobody knows gets a StatedConfig."""
    vars(dynamic_module_utils)["get_class_in_module"] = _refuse_remote_code  # Some models ask whatever the flag says.
    model_type = KNOWN_TYPES.get(values["model_type"].lower(), values["model_type"])
    if model_type.lower() not in KNOWN_TYPES:
        AutoConfig.register(model_type, _config_class(model_type), exist_ok=True)
    return {key: value for key, value in values.items() if key != "auto_map"} | {"model_type": model_type}


def text_model(values: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the config of the language model inside a multimodal one, if that is a model in its own right."""
    text = values.get("text_config") or values.get("llm_config")
    if not isinstance(text, dict) or "model_type" not in text or values.get("is_encoder_decoder"):
        return None
    architectures = text.get("architectures") or [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(text["model_type"])]
    if architectures == [None]:
        return None
    inherited = {key: values[key] for key in ("dtype", "torch_dtype", "quantization_config") if values.get(key)}
    return text | inherited | {"architectures": architectures}
