"""How many configs `plan` sizes. It may refuse one with a reason; a crash ends the count.

The first row is transformers' default config for each generating architecture that vLLM registers.
Each folder that is named gives another, from the files `*/config.json` in it.
"""

import argparse
import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import kvharness
from benchmarks.common import print_table
from harness.engine.model_layers import Question, ask_vllm
from harness.models.config import read_model
from harness.util.errors import UsageError


def write_default_configs(folder: Path) -> None:
    import transformers
    from vllm.model_executor.models import registry

    for architecture in {**registry._TEXT_GENERATION_MODELS, **registry._MULTIMODAL_MODELS}:
        try:
            values = getattr(transformers, architecture).config_class().to_dict()
        except Exception:  # transformers lacks the architecture, or its config has no default.
            continue
        (folder / architecture).mkdir()
        (folder / architecture / "config.json").write_text(json.dumps(values | {"architectures": [architecture]}))


def _ask_ahead(configs: list[Path]) -> None:
    """One import of vLLM then serves all. `plan` finds the answers that are kept."""
    questions = []
    for config in configs:
        with suppress(UsageError):
            questions.append(Question(read_model(str(config))))
    ask_vllm(questions)


def _row(label: str, folder: Path) -> list[object]:
    configs = sorted(folder.glob("*/config.json"))
    _ask_ahead(configs)
    refused = 0
    for config in configs:
        try:
            kvharness.plan(config)
        except UsageError as refusal:
            print(refusal, file=sys.stderr)
            refused += 1
    return [label, len(configs), len(configs) - refused, refused]


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench-plan", description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path)
    folders = parser.parse_args().folders
    if empty := [folder for folder in folders if not any(folder.glob("*/config.json"))]:
        parser.error(f"{empty[0]} has no file */config.json")
    with tempfile.TemporaryDirectory() as defaults:
        write_default_configs(Path(defaults))
        rows = [_row("transformers' defaults", Path(defaults))]
    rows += [_row(folder.name, folder) for folder in folders]
    print_table(["configs", "files", "sized", "refused"], rows)


if __name__ == "__main__":
    main()
