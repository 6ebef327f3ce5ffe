"""Finds this installation's configs, and the command that adds an extra to it."""

import json
import re
import shlex
import sys
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import unquote, urlsplit

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def pip_command(*arguments: str, python: str | None = None) -> str:
    """Uses the installer that put kvharness here, since an environment that uv made has no pip."""
    python = python or sys.executable
    by_uv = (distribution("kvharness").read_text("INSTALLER") or "").strip() == "uv"
    words = ["uv", "pip", "install", "--python", python] if by_uv else [python, "-m", "pip", "install"]
    return shlex.join([*words, *arguments])


def requirements(extra: str) -> list[str]:
    lines = (line.partition(";") for line in distribution("kvharness").requires or ())
    return [requirement.strip() for requirement, _, marker in lines if extra in re.findall(r"\w+", marker)]


def install_command(extra: str) -> str:
    """Names the folder, wheel or git commit that kvharness came from (PEP 610), since it is on no index."""
    origin = json.loads(distribution("kvharness").read_text("direct_url.json") or "{}")
    url = urlsplit(origin.get("url", ""))
    if vcs := origin.get("vcs_info"):
        source = [f"kvharness[{extra}] @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"]
    elif url.scheme not in ("", "file"):
        source = [f"kvharness[{extra}] @ {origin['url']}"]
    elif url.path and (path := Path(unquote(url.path))).exists():
        source = ["--editable"] * bool(origin.get("dir_info", {}).get("editable")) + [f"{path}[{extra}]"]
    else:
        source = [f"/path/to/kvharness[{extra}]"]
    return pip_command(*source)
