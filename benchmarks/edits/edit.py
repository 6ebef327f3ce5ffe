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
    fixes: tuple["Edit", ...] = ()  # Of other files, for released bugs that would fail the cell anyway.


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
    """Makes `folder/vllm`, in which everything but the edited files is a link. `folder` goes on PYTHONPATH."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vllm").symlink_to(installed_vllm())
    for change in (*edit.fixes, edit):
        path = folder / "vllm"
        for step in Path(change.file).parts:
            if path.is_symlink():
                _link_children(path)
            path = path / step
        path.unlink()
        path.write_text(edited_source(change))


def _link_children(link: Path) -> None:
    """Turns a link to a folder into a folder of links."""
    original = link.resolve()
    link.unlink()
    link.mkdir()
    for child in original.iterdir():
        if child.name != "__pycache__":
            (link / child.name).symlink_to(child)
