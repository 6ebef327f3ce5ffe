"""Connects a sweep with its workers, through a folder that lasts as long as the sweep."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from harness.engine.build import PACKAGE
from harness.engine.logs import cause, read_log
from harness.store.run import RunFolder
from harness.util.files import write_atomic
from harness.util.text import last_lines

LEASE_POLL_S = 0.5


class WorkerLost(Exception):
    pass


@dataclass(frozen=True)
class JobFolder:
    """A job is named by its entry's position in the plan."""

    path: Path

    @property
    def spec(self) -> Path:
        return self.path / "spec.json"

    @property
    def locks(self) -> Path:
        """Returns the folder of the locks on this machine's devices."""
        return Path(tempfile.gettempdir(), f"kvharness-devices-{self.path.name}")

    def log(self, position: int) -> Path:
        return self.path / f"{position}.log"

    def log_tail(self, position: int) -> str:
        return last_lines(read_log(self.log(position)))

    def place(self, position: int, hardware: str) -> None:
        write_atomic(self.path / f"{position}.hardware", hardware)

    def placement(self, position: int) -> str | None:
        path = self.path / f"{position}.hardware"
        return path.read_text() if path.exists() else None

    def post_phase(self, phase: str) -> None:
        """Leaves a line to print in a file of its own: appending is unsafe on a shared disk."""
        write_atomic(self.path / "phases" / f"{time.time_ns()}-{os.getpid()}.txt", phase)

    def take_phases(self) -> Iterator[str]:
        for path in sorted(self.path.glob("phases/*.txt")):
            yield path.read_text()
            path.unlink()

    @property
    def leased(self) -> bool:
        """Says whether the sweep still lives, by a lock that not even SIGKILL leaves behind."""
        try:
            with (self.path / "lease").open("r+") as lease:
                fcntl.flock(lease, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False


@contextmanager
def job_folder(run: RunFolder) -> Iterator[JobFolder]:
    """Makes the folder, and removes it afterwards. The run has to be locked."""
    root = run.path.absolute() / ".jobs"
    shutil.rmtree(root, ignore_errors=True)
    path = root / uuid.uuid4().hex[:12]
    path.mkdir(parents=True)
    try:
        with (path / "lease").open("w") as lease:
            fcntl.flock(lease, fcntl.LOCK_EX)
            yield JobFolder(path)
    finally:
        shutil.rmtree(root, ignore_errors=True)
        shutil.rmtree(JobFolder(path).locks, ignore_errors=True)


def run_job(jobs: JobFolder, position: int, env: Mapping[str, str], _hydra_config: object = None) -> None:
    """Runs one worker on this machine. It ends with this process, and with the sweep."""
    if not jobs.leased:
        raise WorkerLost(f"it sees no sweep holding {jobs.path}; runs_dir must be shared, with working file locks")
    start = f"import sys; sys.path.insert(0, {str(PACKAGE.parent)!r}); "
    start += "from harness.sweep.workers.worker import main; main()"
    with (
        jobs.log(position).open("wb") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-c", start, jobs.path, str(position)],
            env=os.environ | dict(env),
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as worker,
    ):
        while worker.returncode is None and jobs.leased:
            with suppress(subprocess.TimeoutExpired):
                worker.wait(LEASE_POLL_S)
    if code := worker.returncode:
        ending = f"killed by signal {-code}" if code < 0 else f"exit code {code}"
        raise WorkerLost(cause(read_log(jobs.log(position))) or ending)
