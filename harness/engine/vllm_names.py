"""The flags, connectors and methods of speculation that a vLLM has, read from its source. Empty if it has moved."""

import re
from functools import lru_cache
from pathlib import Path

from harness.engine.build import Build


@lru_cache(maxsize=16)
def _source(folder: Path, *patterns: str) -> str:
    return "\n".join(path.read_text(encoding="utf-8") for pattern in patterns for path in folder.glob(pattern))


def flag_names(build: Build) -> list[str]:
    """Without their dashes in front. The API server's flags are the fields of its dataclasses."""
    of_server = _source(build.folder, "entrypoints/*/cli_args.py")
    of_engine = _source(build.folder, "engine/arg_utils.py")
    names = re.findall(r'"--([a-z][a-z0-9_-]*)"', of_engine + of_server)
    names += re.findall(r"^    ([a-z]\w*): ", of_server, re.MULTILINE)
    return sorted({name.replace("_", "-") for name in names})


def connector_names(build: Build) -> list[str]:
    factory = _source(build.folder, "distributed/kv_transfer/kv_connector/factory.py")
    return re.findall(r'register_connector\(\s*"(\w+)"', factory)


def speculation_methods(build: Build) -> list[str]:
    config = _source(build.folder, "config/speculative.py")
    literals = re.findall(r"^(?:\w+Types|SpeculativeMethod) = Literal\[([^\]]*)\]", config, re.MULTILINE)
    return sorted(set(re.findall(r'"(\w+)"', "".join(literals))))
