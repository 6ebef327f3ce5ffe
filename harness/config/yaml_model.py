"""Validates a user's YAML file by a pydantic model."""

from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError, model_validator

from harness.util.errors import unknown_key
from harness.util.files import lower_keys
from harness.util.yaml_file import NOT_A_MAPPING, read_yaml, refusal

Model = TypeVar("Model", bound=BaseModel)


class Section(BaseModel, extra="forbid", protected_namespaces=()):
    """Takes keys in any letter case. A key without a value counts as absent, unless it may be null."""

    @model_validator(mode="before")
    @classmethod
    def _given_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError(NOT_A_MAPPING)
        if len(lower_keys(values)) < len(values):
            raise ValueError("a key is there twice, in different letter case")
        given = {}
        for key, value in lower_keys(values).items():
            field = cls.model_fields.get(key)
            if value is not None or (field and type(None) in get_args(field.annotation)):
                given[key] = value
        return given


def _innermost_key(data: Any, place: tuple[str | int, ...]) -> object:
    """Follows pydantic's location of an error as far as the file goes."""
    key = None
    for step in place:
        if isinstance(data, list) and isinstance(step, int):
            data = data[step]
            key = next(iter(data), key) if isinstance(data, dict) else data
        elif isinstance(data, dict):
            key = next((typed for typed in data if typed.lower() == str(step).lower()), key)
            data = data.get(key)
    return key


def validated(path: Path, data: Any, model: type[Model], keys: tuple[str, ...]) -> Model:
    """Refuses bad data with its key and line. `keys` are suggested in place of an unknown one."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[-1]  # An unknown key is listed last, and explains a missing one.
    key = ".".join(step for step in problem["loc"] if isinstance(step, str))
    cause = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        cause = str(unknown_key(key, keys))
    elif key:
        cause = f"{key}: {cause}"
    raise refusal(path, _innermost_key(data, problem["loc"]), cause)


def read_model(path: Path, model: type[Model], keys: tuple[str, ...]) -> Model:
    """Reads and validates a file. An empty one gives the model's defaults."""
    data = read_yaml(path)
    return validated(path, data, model, keys) if data else model()
