"""Applies one edit to a linked copy of the installed vLLM."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path


@dataclass(frozen=True)
class Edit:
    """Replaces `old`, which stands once in `file` under the `vllm` package. `overrides` is a cell that meets it."""

    name: str
    file: str
    old: str
    new: str
    overrides: str


def installed_vllm() -> Path:
    spec = find_spec("vllm")
    assert spec and spec.origin, "vLLM is not installed"
    return Path(spec.origin).parent


def edited_source(edit: Edit) -> str:
    source = (installed_vllm() / edit.file).read_text()
    if source.count(edit.old) != 1:
        raise ValueError(f"{edit.name}: its text stands {source.count(edit.old)} times in {edit.file}, not once")
    return source.replace(edit.old, edit.new)


def write_edited_vllm(edit: Edit, folder: Path) -> None:
    """Makes `folder/vllm`, in which everything but the edited file is a link. `folder` goes on PYTHONPATH."""
    original = installed_vllm()
    copy = folder / "vllm"
    for step in Path(edit.file).parts:
        copy.mkdir(parents=True)
        for child in original.iterdir():
            if child.name not in (step, "__pycache__"):
                (copy / child.name).symlink_to(child)
        original = original / step
        copy = copy / step
    copy.write_text(edited_source(edit))
