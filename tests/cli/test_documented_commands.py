"""Every command in the README and the docs is accepted as written."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from harness.cli.main import parse
from harness.config import cells
from harness.config.grid import expand
from harness.config.keys import ALL_KEYS, spelled

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LLAMA = {"model_type": "llama", "num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 4}


def commands_of(page):
    """Finds those in code blocks, and those in the prose that have an override and no placeholder."""
    text = page.read_text().replace("\\\n", " ")
    blocks = "".join(re.findall(r"^ *```.*?^ *```", text, re.M | re.S))
    found = re.findall(r"^ *(?:\w+=\S+ )*(?:\S*/)?kvharness ([a-z].*)", blocks, re.M)
    found += [
        line for line in re.findall(r"`kvharness ([^`]*=[^`]*)`", text) if not re.search(r"\.\.\.|NAME|KEY", line)
    ]
    return [re.split(r" [|>&[]", line)[0] for line in found]


def with_stand_in(line, folder):
    """Replaces a file or folder of the reader's own by one that exists."""
    key, _, value = line.partition("=")
    if key == "model" and (ROOT / value).is_dir():
        return f"model={ROOT / value}"
    if key == "model" and (value.startswith(("/", ".", "~")) or value.isupper()):
        (folder / "config.json").write_text(json.dumps(LLAMA))
        return f"model={folder}"
    if key.endswith("engine.python"):
        return f"{key}={sys.executable}"
    if key in ("backend", "allocator") and value.endswith(".yaml"):
        (folder / "own.yaml").write_text("class: my.Backend\nproof: {log: [active]}")
        return f"{key}={folder / 'own.yaml'}"
    return line


@pytest.mark.parametrize("command", sorted({line for page in PAGES for line in commands_of(page)}))
def test_a_documented_command_parses_and_gives_a_grid(command, tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "_stated", lambda _: {})  # The docs' models are not downloaded.
    args = parse(shlex.split(command, comments=True))
    if "overrides" in args and "config_dir" not in args and "url" not in args:
        lines = [with_stand_in(line, tmp_path) for line in args.overrides]
        preset = ["experiment=nightly"] if args.command == "nightly" else []
        if "devices=" in command:
            preset.append("platform=gpu")
        assert expand(lines, verify=args.command == "verify", implied=preset).entries


def test_the_configuration_page_names_only_real_keys_and_the_docs_name_them_all():
    tables = re.findall(r"^\| key \|.*?\n\n", (ROOT / "docs" / "configuration.md").read_text(), re.M | re.S)
    first_column = " ".join(re.findall(r"^\| (`.*?) \|", "".join(tables), re.M))
    for key in re.findall(r"`(\w[\w.]*)`", first_column):
        assert spelled(key.replace("KEY", "tp"))
    documented = " ".join(page.read_text() for page in PAGES)
    missing = [key for key in ALL_KEYS if key.rpartition(".")[2] not in documented]
    assert not missing
