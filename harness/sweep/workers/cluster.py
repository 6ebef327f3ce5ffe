"""Hands each job to a Hydra launcher by itself, since a launch ends at its first lost worker.

"Launcher" here is Hydra's word for the plugin that submits jobs to Ray or Slurm.
It has nothing to do with harness.engine.launchers, which start vLLM inside a job.
"""

import os
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any
from unittest import mock

from hydra import compose, initialize
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import OmegaConf, open_dict

from harness.config.grid import literal
from harness.config.parallelism import has_private_ray, launched_by
from harness.config.schema import SweepConfig
from harness.core.cell import Cell
from harness.engine.devices import VISIBLE, visible_gpus
from harness.sweep.workers.jobs import JobFolder, run_job
from harness.sweep.workers.slots import gpus_needed

Submit = Callable[[int, Cell], None]
QUIET = ("hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.output_subdir=null", "hydra.job.name=kvharness")
SLURM_GPU_KEYS = ("gpus_per_node", "gpus_per_task", "gres")
PRIVATE_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps Ray on loopback, on Linux too.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # Ray reads it once in a process.
}


def launcher_settings(config: SweepConfig, cell: Cell) -> dict[str, Any]:
    """Returns the preset's settings, with this cell's GPUs where the preset asks for none."""
    settings = deepcopy(config.cluster)
    gpus = gpus_needed(cell) if cell.platform == "gpu" else 0
    if launched_by(config, "RayLauncher"):
        resources = {"num_gpus": gpus, "num_cpus": config.cores or 1}
        settings["ray"]["remote"] = resources | settings["ray"]["remote"]
    asks_for_gpus = any(settings.get(key) for key in SLURM_GPU_KEYS)
    if launched_by(config, "SlurmLauncher") and gpus and not asks_for_gpus:
        settings["gpus_per_node"] = gpus
    return settings


@contextmanager
def _ray(config: SweepConfig) -> Iterator[dict[str, str]]:
    """Connects once, before threads race to, and yields the variables that workers restore."""
    options = {name: value for name, value in config.cluster["ray"]["init"].items() if value is not None}
    private = has_private_ray(config)
    home = str(Path.home())
    with tempfile.TemporaryDirectory(prefix="kvharness-") as scratch:
        variables = {}
        if private:
            # Without this file in its home, Ray queries the clouds' metadata addresses.
            Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
            variables = {"HOME": scratch} | PRIVATE_RAY
            local = {"address": "local", "include_dashboard": False, "object_store_memory": 2**27}
            options = local | options
        with mock.patch.dict(os.environ, variables):
            import ray

            try:
                ray.init(**options)
            except (ConnectionError, RuntimeError, ValueError) as error:
                verb = "started" if private else "reached"
                raise ConnectionError(f"Ray could not be {verb}: {error}") from error
        try:
            yield {"HOME": home} if private else {}
        finally:
            ray.shutdown()


@contextmanager
def cluster(config: SweepConfig, jobs: JobFolder) -> Iterator[Submit]:
    """Yields a function that runs one job and waits for it. Threads may call it at once."""
    with ExitStack() as stack:
        env = stack.enter_context(_ray(config)) if launched_by(config, "RayLauncher") else {}
        if launched_by(config, "LocalLauncher"):  # It would give every job the same GPUs.
            env = {VISIBLE: ",".join(gpu.token for gpu in visible_gpus())}
        with initialize(config_path=None, version_base="1.3"):
            overrides = [*QUIET, literal("hydra.sweep.dir", jobs.path)]
            base = compose(overrides=overrides, return_hydra_config=True)
            context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks())
        one_at_a_time = Lock()

        def submit(position: int, cell: Cell) -> None:
            with one_at_a_time:
                task = partial(run_job, jobs, position, env)
                job_config = deepcopy(base)
                with open_dict(job_config):
                    job_config.hydra.launcher = OmegaConf.create(launcher_settings(config, cell))
                hydra_launcher = Plugins.instance().instantiate_launcher(deepcopy(context), task, job_config)
            (returned,) = hydra_launcher.launch([[]], position)
            _ = returned.return_value  # Raises what the job raised.

        yield submit
