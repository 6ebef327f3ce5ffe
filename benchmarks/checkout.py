"""Runs `kvharness verify --checkout`, with no other argument, on edits in a repository of the installed vLLM."""

import shutil
import subprocess
from pathlib import Path

from benchmarks.common import run_command
from benchmarks.edits.edit import installed_vllm
from benchmarks.table import Options, Table
from harness.util.errors import EXIT_NO_VERDICT, EXIT_OK, EXIT_REGRESSION, choose

REPEATS = 5
KERNEL = "v1/attention/ops/triton_unified_attention.py"
MANAGERS = "v1/core/single_type_kv_cache_manager.py"
GIT = ("git", "-c", "user.name=kvharness", "-c", "user.email=", "-c", "commit.gpgsign=false")
# Each has the file, the text that stands once in it, its replacement, and the right exit code.
CASES = {
    "page-id-once-a-tile": (
        KERNEL,
        "block_table_offset + seq_offset // BLOCK_SIZE",
        "block_table_offset + (seq_offset * 0 + j * TILE_SIZE) // BLOCK_SIZE",
        EXIT_REGRESSION,
    ),
    "values-take-the-keys-scale": (
        KERNEL,
        "    value_scale = 1.0\n",
        "    value_scale = 1.0\n    v_scale = k_scale\n",
        EXIT_REGRESSION,
    ),
    "window-skips-one-more": (
        MANAGERS,
        "self.sliding_window + 1 - self.extra_retained_tokens,\n        )",
        "self.sliding_window + 2 - self.extra_retained_tokens,\n        )",
        EXIT_REGRESSION,
    ),
    "block-table-is-a-copy": (
        "v1/attention/backends/triton_attn.py",
        "block_table=block_table_tensor,",
        "block_table=block_table_tensor.clone(),",
        EXIT_REGRESSION,
    ),
    "comment": (KERNEL, "# iterate through tiles (now", "# Go through the tiles (now", EXIT_OK),
    "cuda-only": (
        "v1/attention/backends/flash_attn.py",
        "num_actual_tokens = attn_metadata.num_actual_tokens",
        "num_actual_tokens = attn_metadata.num_actual_tokens - 1",
        EXIT_NO_VERDICT,
    ),
    "sound-kernel": (KERNEL, "seq_offset = j * TILE_SIZE + offs_t", "seq_offset = offs_t + j * TILE_SIZE", EXIT_OK),
    "sound-scheduler": (
        "v1/core/sched/scheduler.py",
        "token_budget = self.max_num_scheduled_tokens",
        "token_budget = int(self.max_num_scheduled_tokens)",
        EXIT_OK,
    ),
}


def write_repository(folder: Path) -> None:
    """Commits the installed vLLM's Python, without what only a build has."""

    def not_in_git(parent: str, names: list[str]) -> list[str]:
        left_out = ["__pycache__"]
        if Path(parent) == installed_vllm():
            left_out += ["_version.py", "third_party", "vllm_flash_attn"]
        return left_out + [name for name in names if Path(parent, name).is_file() and not name.endswith(".py")]

    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(installed_vllm(), folder / "vllm", ignore=not_in_git)
    for words in (["init", "--initial-branch=main"], ["add", "."], ["commit", "--message=The release"]):
        subprocess.run([*GIT, *words], cwd=folder, check=True, capture_output=True)


def _verify(name: str, repository: Path, table: Table, options: Options) -> None:
    file, old, new, expected = CASES[name]
    path = repository / "vllm" / file
    source = path.read_text()
    assert source.count(old) == 1, f"{name} does not fit this vLLM"
    path.write_text(source.replace(old, new))
    runs = (options.sample or REPEATS) if expected == EXIT_REGRESSION else 1
    misses = len(table.misses)
    words = ["verify", "--checkout", str(repository), *options.overrides]
    seconds = [run_command(table, options.folder / name, words, expected) for _ in range(runs)]
    path.write_text(source)
    right = runs - (len(table.misses) - misses)
    table.rows.append([name, expected, f"{right} of {runs}", ", ".join(f"{each:.0f}" for each in seconds)])
    table.figures[name] = f"exit code {expected} in {right} of {runs}, within {max(seconds):.0f} s"


def measure(options: Options) -> Table:
    table = Table("`verify --checkout`", ["edit", "right exit code", "runs with it", "seconds"])
    repository = options.folder / "vllm"
    write_repository(repository)
    for name in options.names or CASES:
        _verify(choose("edit", name, CASES), repository, table, options)
    table.notes.append(
        "Each edit is left uncommitted, and the command is timed whole. The four bugs were known when the cells were "
        "listed, so this is no rate for unseen bugs."
    )
    return table
