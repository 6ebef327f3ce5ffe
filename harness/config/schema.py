"""Declares every config key, with its type and default."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from harness.core.settings import AccuracySettings, ProbeSettings, TimingSettings, TracerSettings


@dataclass
class EngineConfig:
    python: str | None = None
    args: Any = field(default_factory=list)  # A list, or one string that is split as a shell would.
    env: dict[str, str] = field(default_factory=dict)
    max_model_len: int | None = None
    chunk_tokens: int | None = None
    pool_tokens: int | None = None


@dataclass
class CellConfig:
    """Holds the keys that describe a cell. Any of them can be swept."""

    model: str = MISSING
    dataset: str = "gsm8k"
    dtype: str | None = None  # None is `evaluation_dtype`, or the model's own where only the tracer runs.
    kv_cache_dtype: str = "auto"
    tp: int = 1
    pp: int = 1
    dcp: int = 1
    devices: Any = None
    backend: str = "auto"
    block_size: Any = "auto"
    block_policy: str = "stock"
    padding: str = "none"
    layout: str = "auto"
    allocator: str = "integrated"
    fault: str | None = "none"
    window: int | None = None
    window_layers: str = "all"
    runner: str = "auto"
    prefix_caching: str = "auto"
    cuda_graphs: str = "auto"
    chunk_size: str = "auto"
    async_scheduling: str = "auto"
    speculation: str = "auto"
    cascade_attention: str = "auto"
    kv_connector: str = "auto"
    lora: str = "auto"
    flags: dict[str, Any] = field(default_factory=dict)
    prefill: dict[str, Any] = field(default_factory=dict)  # Keys of a cell, for its prefill server alone.
    engine: EngineConfig = field(default_factory=EngineConfig)


@dataclass
class SweepConfig(CellConfig):
    name: str = "default"
    runs_dir: str = "runs"
    reports_dir: str = "reports"
    device_kind: str = MISSING
    evaluation_dtype: str = "auto"  # The platform sets this and `verify_parts`.
    verify_parts: list[Any] = field(default_factory=list)
    gsm8k_dir: str | None = "${oc.env:GSM8K_DIR,null}"
    limit: int | None = None
    against: str | None = None
    margin: float = 4.0
    require: str = "any"
    false_alarm_rate: float = 0.01
    speed_margin: float = 10.0
    early_stop: bool = True
    transformers_reference: bool = False
    fork: bool = True
    start_timeout_s: float = 1800.0
    request_timeout_s: float = 600.0
    baseline: dict[str, Any] = field(default_factory=dict)
    floor: dict[str, Any] = field(default_factory=dict)
    accuracy: AccuracySettings = field(default_factory=AccuracySettings)
    probes: ProbeSettings = field(default_factory=ProbeSettings)
    timing: TimingSettings = field(default_factory=TimingSettings)
    anchor: str | None = None
    canary: str | None = None
    known_failures: str | None = None
    budget_minutes: float | None = None
    compute_capability: str | None = None
    reuse_baselines: bool = True
    parallel: int | None = None
    cores: int | None = None
    cluster: dict[str, Any] = field(default_factory=dict)  # Filled from `hydra.launcher`, unless that is the basic one.
    parts: list[Any] = field(default_factory=list)  # Grids that are run as one: each maps keys to their values.
    remeasure: bool = False
    tracer: TracerSettings = field(default_factory=TracerSettings)
    gate: str | None = None  # One of vLLM's config files, whose threshold is shown beside each verdict.
