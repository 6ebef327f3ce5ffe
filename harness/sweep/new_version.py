"""Checks that the newest adapter fits a vLLM that is newer than any we know.

A hook that has moved does nothing and raises no error. So a healthy tracer has to pass, and a fault has to be caught.
"""

import json
from collections.abc import Callable
from dataclasses import replace

from harness.analysis.judging import tracer_comparison
from harness.checks.tracer import run_tracer
from harness.core.cell import Cell
from harness.core.settings import TracerSettings
from harness.engine.build import find_build
from harness.engine.command import needs_plugin
from harness.engine.launchers import Launchers
from harness.engine.server import Timeouts
from harness.store.run import CellFolder
from harness.util.files import write_atomic
from harness.verdict.records import Comparison

FAULT = "layout-swap"
SETTINGS = TracerSettings(layers=2, effort=0.2)
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "torch_dtype": "bfloat16",
}


class VersionCheck:
    """Runs once for each build of vLLM, however many cells use it."""

    def __init__(self, launchers: Launchers, timeouts: Timeouts) -> None:
        self.launchers = launchers
        self.timeouts = timeouts
        self.problems: dict[object, str | None] = {}

    def problem(self, cell: Cell, folder: CellFolder, say: Callable[[str], None]) -> str | None:
        """Says why no verdict on this cell could be trusted, or returns None."""
        build = find_build(cell.python, cell.env.get("PYTHONPATH"))
        if not (build.is_newer and needs_plugin(cell)):
            return None
        if build.folder not in self.problems:
            say(f"vLLM {build.version} is newer than kvharness knows, so a self-check comes first")
            self.problems[build.folder] = self._check(cell, CellFolder(folder.path / "self-check"))
        if problem := self.problems[build.folder]:
            return f"the self-check on the unknown vLLM {build.version} failed: {problem}"
        return None

    def _check(self, cell: Cell, folder: CellFolder) -> str | None:
        model = folder.path / "model"
        write_atomic(model / "config.json", json.dumps(MODEL))
        healthy = Cell(str(model), cell.platform, allocator="integrated", pool_tokens=4096, chunk_tokens=128)
        healthy = replace(healthy, python=cell.python, env=cell.env, devices=cell.devices)

        verdict = self._run(healthy, CellFolder(folder.path / "healthy"))
        if verdict.status != "pass":
            cause = "that vLLM is broken or the adapter does not fit it"
            return f"the simplest cell did not pass, so {cause} ({verdict.reason})"
        verdict = self._run(replace(healthy, fault=FAULT), CellFolder(folder.path / "faulty"))
        if verdict.status != "regression":
            return f"the injected fault {FAULT} was not caught, so the adapter does not fit ({verdict.reason})"
        return None

    def _run(self, cell: Cell, folder: CellFolder) -> Comparison:
        folder.begin(cell)
        result = run_tracer(cell, SETTINGS, self.launchers, folder, self.timeouts, lambda phase: None, reduce=False)
        return tracer_comparison(result)
