"""Decides how many cells of a sweep run at once, and where."""

import os

from harness.config.schema import SweepConfig
from harness.engine.devices import visible_gpus
from harness.util.errors import UsageError

QUEUED_JOBS = 64


def launched_by(config: SweepConfig, launcher: str) -> bool:
    return str(config.cluster.get("_target_")).endswith(f".{launcher}")


def has_private_ray(config: SweepConfig) -> bool:
    """Says whether the sweep starts a Ray cluster for itself."""
    if not launched_by(config, "RayLauncher"):
        return False
    return (config.cluster["ray"]["init"].get("address") or os.getenv("RAY_ADDRESS") or "local") == "local"


def stays_local(config: SweepConfig) -> bool:
    return not config.cluster or launched_by(config, "LocalLauncher") or has_private_ray(config)


def _local_slots(config: SweepConfig) -> int:
    if config.device_kind == "gpu":
        return max(1, len(visible_gpus()))
    cores = len(os.sched_getaffinity(0))
    if (config.cores or 0) > cores:
        raise UsageError(f"cores={config.cores}: this machine offers {cores}")
    return cores // (config.cores or cores)


def width(config: SweepConfig) -> int:
    if not stays_local(config):
        return config.parallel or QUEUED_JOBS
    slots = _local_slots(config)
    return min(config.parallel or slots, slots)


def needs_workers(config: SweepConfig) -> bool:
    return bool(config.cluster or (config.cores and config.device_kind == "cpu")) or _local_slots(config) > 1
