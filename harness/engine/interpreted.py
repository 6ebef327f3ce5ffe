"""Which `vllm serve` commands need Triton's interpreter on the CPU platform."""

import ast
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from harness.core.cell import Cell
from harness.core.serve_command import ServeCommand, flag_value, settings_of
from harness.core.settings import TRACER
from harness.engine.build import find_build
from harness.engine.command import V2_RUNNER, serve_command
from harness.plugin import settings

# vLLM's modules, by a part of their name, whose kernels a backend of your own may inherit or call.
VLLM_KERNEL_MODULES = (".backends.triton_", ".mla.triton_", ".ops.triton_", ".rocm_attn", ".flex_attention")
FIND_PACKAGE = """
import importlib.util, sys
spec = importlib.util.find_spec(sys.argv[1])
print(next(iter(spec.submodule_search_locations or [spec.origin])))
"""


def backend_of(command: ServeCommand) -> str | None:
    """A name or a class path. None leaves the choice to the platform."""
    flag = (flag_value(settings_of(command), "--attention-backend") or "").upper()
    return flag if flag not in ("", "AUTO", "CUSTOM") else command.env.get(settings.BACKEND)


@cache
def _import_folder(package: str, python: str, python_path: str) -> Path | None:
    """The folder from which the engine's Python would import it. None of the package's code runs."""
    env = os.environ | {"PYTHONPATH": python_path}
    found = subprocess.run([python, "-P", "-c", FIND_PACKAGE, package], capture_output=True, text=True, env=env)
    return Path(found.stdout.splitlines()[-1]).parent if found.returncode == 0 else None


def _imports(tree: ast.AST, package: list[str]) -> Iterator[str]:
    """Whatever may be a module: of `from a import b`, both `a` and `a.b`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) + 1 - node.level] if node.level else []
            module = ".".join(filter(None, [*parents, node.module]))
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _defines_a_kernel(tree: ast.AST) -> bool:
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    decorators = [ast.unparse(decorator) for function in functions for decorator in function.decorator_list]
    return any(decorator.startswith("triton.jit") for decorator in decorators)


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
    folder = _import_folder(module.partition(".")[0], command.python or sys.executable, python_path)
    return _reaches_a_kernel(module, folder, set())


def interprets_model(command: ServeCommand) -> bool:
    """Whether the model's layers run Triton kernels on a CPU. Triton's own variable settles it, if it is given."""
    if command.env.get(settings.PLATFORM) != "cpu":
        return False
    if settings.INTERPRET in command.env:
        return settings.switched_on(command.env[settings.INTERPRET])
    return _has_triton_backend(command)


def interprets_runner(command: ServeCommand) -> bool:
    """vLLM 0.30's V2 runner prepares its batches with Triton kernels. Later versions have a CPU runner in its place."""
    if command.env.get(settings.PLATFORM) != "cpu" or command.env.get(V2_RUNNER, os.getenv(V2_RUNNER)) != "1":
        return False
    return (find_build(command.python, command.env.get("PYTHONPATH")).folder / settings.V1_RUNNER_FILE).exists()


def is_interpreted(command: ServeCommand) -> bool:
    return interprets_model(command) or interprets_runner(command)


def too_slow_for_questions(cell: Cell) -> str | None:
    if cell.dataset == TRACER or cell.platform != "cpu":
        return None
    command = serve_command(cell)
    if not is_interpreted(command):
        return None
    setting = f"backend={cell.backend}" if interprets_model(command) else "runner=v2"
    return (
        f"on a CPU, {setting} runs under Triton's interpreter, which is too slow for a real model. "
        f"Check it with `kvharness verify {setting}`"
    )
