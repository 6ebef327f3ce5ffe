"""A hub model's weights, fetched before its engine starts, so that the start's timeout does not count the download."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from harness.core.serve_command import ServeCommand, flag_value, settings_of

_attempted: set[tuple[str, ...]] = set()


def fetch_weights(command: ServeCommand, env: dict[str, str]) -> None:
    """Once a process, in the engine's Python and environment. A failure is left for the engine to meet and explain."""
    settings = settings_of(command)
    loads_from_hub = flag_value(settings, "--load-format") in (None, "auto", "safetensors", "hf")
    if Path(command.model).exists() or not loads_from_hub or env.get("VLLM_USE_MODELSCOPE"):
        return
    revision = flag_value(settings, "--revision") or ""
    folder = flag_value(settings, "--download-dir") or ""
    download = (
        command.python or sys.executable,
        "-P",
        "-m",
        "harness.plugin.download",
        command.model,
        revision,
        folder,
    )
    if download not in _attempted:
        with suppress(OSError):
            subprocess.run(download, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        _attempted.add(download)
