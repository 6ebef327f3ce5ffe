"""A failure of the tracer as a folder that replays it, for a bug report or `git bisect run`."""

import io
import json
import sys
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from harness import kinds
from harness.cases import replay, tracer_replay
from harness.cases.readme import readme
from harness.cases.reduce import Rounds
from harness.client.http import Endpoint
from harness.core.serve_command import ServeCommand
from harness.engine.build import PACKAGE
from harness.engine.launchers import house_env
from harness.tracer import model
from harness.tracer.limits import Limits
from harness.tracer.model.spec import TracerSpec
from harness.util.errors import UsageError
from harness.util.files import write_atomic

FORMAT = 1
HOW_TO_REPLAY = (
    "`python replay.py` sends the requests in `case.json` to a tracer model and holds the answers against its exact "
    "logits. It exits 1 while the bug is there, 0 once it is gone and 125 if it cannot tell, as `git bisect run` "
    "expects. A command with `KVHARNESS_*` variables needs kvharness installed beside vLLM.\n"
)


def _oracle_zip() -> bytes:
    """The modules that replay.py imports, in packages that are otherwise empty."""
    files = [
        *Path(model.__file__).parent.glob("*.py"),
        *Path(kinds.__file__).parent.glob("*.py"),
        Path(replay.__file__),
    ]
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for package in ("harness", "harness/cases", "harness/tracer"):
            archive.writestr(f"{package}/__init__.py", "")
        for file in files:
            archive.write(file, file.relative_to(PACKAGE.parent).as_posix())
    return content.getvalue()


def _server(server: ServeCommand | Endpoint) -> dict[str, Any]:
    if isinstance(server, Endpoint):
        return {"url": server.url, "served_model": server.model}
    return asdict(replace(server, model="", env=house_env(server) | server.env, python=server.python or sys.executable))


def remove_tracer_bundle(folder: Path) -> None:
    """That of an earlier failure. Refuses a folder in which a bundle would replace other files."""
    files = [folder / name for name in ("README.md", "replay.py", "case.json", "oracle.zip")]
    if any(file.exists() for file in files) and not files[-1].exists():
        raise UsageError(f"{folder} holds files that a replay script would replace; name another folder")
    for file in files:
        file.unlink(missing_ok=True)


def write_tracer_bundle(
    folder: Path,
    server: ServeCommand | Endpoint,
    spec: TracerSpec,
    limits: Limits,
    attempts: Sequence[Rounds],
    finding: str,
    symptom: str = tracer_replay.WRONG,
) -> None:
    """`attempts` are replayed in turn until one shows the symptom. `server` is to be started, or runs already."""
    case = {
        "format": FORMAT,
        **_server(server),
        "tracer": json.loads(spec.to_json()),
        "symptom": symptom,
        "top_logprobs": limits.top_logprobs,
        "takes_token_ids": limits.takes_token_ids,
        "takes_salts": limits.takes_salts,
        "attempts": [[asdict(each) for each in rounds] for rounds in attempts],
    }
    write_atomic(folder / "oracle.zip", _oracle_zip())
    write_atomic(folder / "case.json", json.dumps(case))
    write_atomic(folder / "README.md", readme(finding, HOW_TO_REPLAY))
    write_atomic(folder / "replay.py", Path(tracer_replay.__file__).read_bytes())
    (folder / "replay.py").chmod(0o755)
