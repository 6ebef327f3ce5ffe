"""Decides which `vllm serve` commands need Triton's interpreter on the CPU platform."""

import ast
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from harness.core.cell import AUTO, Cell
from harness.core.serve_command import ServeCommand, Settings, flag_value, json_flag, settings_of
from harness.engine.build import find_build, locate
from harness.engine.command import V2_RUNNER, serve_command
from harness.plugin import settings

SPECULATION = "--speculative-config"
# vLLM's modules, by a part of their name, whose kernels a backend of your own may inherit or call.
VLLM_KERNEL_MODULES = (".backends.triton_", ".mla.triton_", ".ops.triton_", ".rocm_attn", ".flex_attention")


def backend_of(command: ServeCommand) -> str | None:
    """Returns a name or a class path, or None if the platform chooses."""
    flag = (flag_value(settings_of(command), "--attention-backend") or "").upper()
    return flag if flag not in ("", "AUTO", "CUSTOM") else command.env.get(settings.BACKEND)


@cache
def _import_folder(package: str, python: str | None, python_path: str) -> Path | None:
    place = locate([package], python, python_path).get(package)
    return place.parent if place else None


def _imports(tree: ast.AST, package: list[str]) -> Iterator[str]:
    """Yields each name that may be a module: for `from a import b`, both `a` and `a.b`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) + 1 - node.level] if node.level else []
            module = ".".join(filter(None, [*parents, node.module]))
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _defines_a_kernel(tree: ast.AST) -> bool:
    for node in ast.walk(tree):
        for decorator in getattr(node, "decorator_list", ()):
            if ast.unparse(decorator).startswith("triton.jit"):
                return True
    return False


def _reaches_a_kernel(module: str, folder: Path | None, seen: set[str]) -> bool:
    """Follows imports within `folder`, or among installed packages within the first one's own."""
    if module.startswith("vllm."):
        return any(part in module for part in VLLM_KERNEL_MODULES)
    if folder is None or not module or module in seen:
        return False
    package = module.partition(".")[0]
    if folder.name.endswith("-packages") and any(other.partition(".")[0] != package for other in seen):
        return False
    seen.add(module)
    path = folder.joinpath(*module.split("."))
    for source in (path / "__init__.py", path.with_suffix(".py")):
        with suppress(OSError, SyntaxError, ValueError):  # If it is broken, the engine will say so.
            tree = ast.parse(source.read_bytes())
            imported = _imports(tree, list(source.parent.relative_to(folder).parts))
            return _defines_a_kernel(tree) or any(_reaches_a_kernel(name, folder, seen) for name in imported)
    return False


def _has_triton_backend(command: ServeCommand) -> bool:
    backend = backend_of(command) or ""
    module = backend.rpartition(".")[0]
    if not module or module.startswith("harness."):
        return backend in settings.INTERPRETED_BACKENDS
    python_path = os.pathsep.join(filter(None, [command.env.get("PYTHONPATH"), os.getenv("PYTHONPATH")]))
    folder = _import_folder(module.partition(".")[0], command.python, python_path)
    return _reaches_a_kernel(module, folder, set())


def interprets_model(command: ServeCommand) -> bool:
    """Says whether the model's layers run Triton kernels on a CPU. Triton's own variable settles it, if given."""
    if command.env.get(settings.PLATFORM) != "cpu":
        return False
    if settings.INTERPRET in command.env:
        return settings.switched_on(command.env[settings.INTERPRET])
    return _has_triton_backend(command)


def drafts_with_a_model(given: Settings) -> bool:
    speculation = json_flag(given, SPECULATION)
    return bool(speculation) and speculation.get("method") not in ("ngram", "ngram_gpu", "suffix")


def interprets_runner(command: ServeCommand) -> bool:
    """Says whether Triton kernels prepare the batches: for a draft model, in 0.30's V2 runner, and later for graphs."""
    if command.env.get(settings.PLATFORM) != "cpu":
        return False
    if drafts_with_a_model(settings_of(command)):
        return True
    asks_for_v2 = command.env.get(V2_RUNNER, os.getenv(V2_RUNNER)) == "1"
    has_graphs = command.env.get(settings.BREAKABLE_GRAPHS) == "1"
    if not (asks_for_v2 or has_graphs):
        return False
    build = find_build(command.python, command.env.get("PYTHONPATH"))
    return asks_for_v2 if (build.folder / settings.V1_RUNNER_FILE).exists() else has_graphs


def is_interpreted(command: ServeCommand) -> bool:
    return interprets_model(command) or interprets_runner(command)


def too_slow_for_questions(cell: Cell) -> str | None:
    if not cell.is_evaluated or cell.platform != "cpu":
        return None
    command = serve_command(cell)
    if not is_interpreted(command):
        return None
    if interprets_model(command):
        setting = f"backend={cell.backend}"
    elif drafts_with_a_model(settings_of(command)):
        setting = f"speculation={cell.speculation}"
    elif cell.runner != "v2" and cell.cuda_graphs != AUTO:
        setting = f"cuda_graphs={cell.cuda_graphs}"
    else:
        setting = "runner=v2"
    return (
        f"on a CPU, {setting} runs under Triton's interpreter, which is too slow for a real model. "
        f"Check it with `kvharness verify {setting}`"
    )
