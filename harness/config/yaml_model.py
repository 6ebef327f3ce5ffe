"""A user's YAML file, validated by a pydantic model."""

from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError, model_validator

from harness.util.errors import UsageError, unknown_key
from harness.util.yaml_file import NOT_A_MAPPING, as_typed, compose_yaml, is_null, node_at, refusal

Model = TypeVar("Model", bound=BaseModel)


class Section(BaseModel, extra="forbid"):
    """A mapping whose keys may have any letter case. A key without a value counts as absent."""

    @model_validator(mode="before")
    @classmethod
    def _lower_case_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError(NOT_A_MAPPING)
        if len({key.lower() for key in values}) < len(values):
            raise ValueError("a key is there twice, in different letter case")
        return {key.lower(): value for key, value in values.items() if value != ""}


def read_model(path: Path, model: type[Model], keys: tuple[str, ...]) -> Model:
    """An empty file gives the model's defaults. `keys` are suggested in place of an unknown one."""
    root = compose_yaml(path)
    if root is None or is_null(root) or not root.value:
        return model()
    try:
        return model.model_validate(as_typed(path, root))
    except ValidationError as error:
        raise validation_refusal(path, root, error, keys) from error


def validation_refusal(path: Path, root: yaml.Node, error: ValidationError, keys: tuple[str, ...]) -> UsageError:
    """Names the key and its line."""
    problem = error.errors()[-1]  # An unknown key is listed last, and explains a missing one.
    key = ".".join(step for step in problem["loc"] if isinstance(step, str))
    cause = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        cause = str(unknown_key(key, keys))
    elif key:
        cause = f"{key}: {cause}"
    return refusal(path, node_at(root, problem["loc"]), cause)
