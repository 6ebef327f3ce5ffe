"""Turns the config files of vLLM's `tests/evals/gsm8k` and `.buildkite/lm-eval-harness` into sweeps."""

import json
import re
from collections.abc import Collection
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, ClassVar, cast

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from harness.config.engine_args import words_of
from harness.config.keys import KEY_OF
from harness.config.schema import SweepConfig
from harness.config.yaml_model import Section, validated
from harness.core.cell import AUTO, FLAG_PREFIX, NONE
from harness.core.serve_command import ServeCommand, flag_value, settings_of
from harness.core.settings import VLLM_GSM8K
from harness.evals.gsm8k import VLLM_FILTER
from harness.evals.tasks import METRIC, parse_kwargs
from harness.store.records import Gate
from harness.util.errors import UsageError, warn
from harness.util.files import lower_keys, read_text
from harness.util.yaml_file import MAX_YAML_BYTES, NOT_A_MAPPING, YAML_SUFFIXES, plain, read_yaml, refusal

MAX_LISTED_FILES = 500
SECTION = re.compile(r"common|cuda|rocm|cpu|xpu|cdna\d+")
SECTIONS_RUN = ("common", "cuda")
COUNTS = ("tp", "pp", "engine.max_model_len", "engine.chunk_tokens")
# A baseline leaves these to vLLM unless it is told otherwise, and some models start only with the file's values.
CACHE_KEYS = ("backend", "block_size", "kv_cache_dtype")
VLLM_DEFAULTS = {
    "dtype": AUTO,
    "backend": AUTO,
    "block_size": AUTO,
    "padding": NONE,
    "engine.max_model_len": None,
    "engine.chunk_tokens": None,
}

Share = Annotated[float, Field(ge=0, le=1)]
TextOrMapping = Annotated[str | dict[str, Any], BeforeValidator(plain)]


class _GateFile(Section):
    """Holds what both formats share. Each has the defaults of vLLM's test.

    A format's `protocol` gives the keys that decide what is asked, for which alone its `minimums` hold.
    `UNCHECKED` names the conditions of vLLM's test that we do not check.
    """

    UNCHECKED: ClassVar[tuple[str, ...]] = ()

    model_name: str
    num_fewshot: Annotated[int, Field(ge=0)]

    def unchecked(self) -> tuple[str, ...]:
        return tuple(name for name in self.UNCHECKED if getattr(self, name))

    def _lm_eval_defaults(self) -> dict[str, Any]:
        return {
            "limit": None,
            "accuracy.shots": self.num_fewshot,
            "accuracy.shared_shots": False,
            "accuracy.min_tokens": 0,
            "accuracy.system_instruction": None,
        }


class Gsm8kFile(_GateFile):
    UNCHECKED = ("expect_prefix_cache_hits", "startup_rpc_checks")

    accuracy_threshold: Share
    tolerance: Share = 0.08
    num_questions: PositiveInt
    server_args: str = ""
    env: dict[str, str] = Field({})
    max_tokens: PositiveInt = 256
    gen_prefix: str = ""
    temperature: Annotated[float, Field(ge=0)] = 0.0
    seed: int | None = 42
    use_chat_completions: bool = False
    max_concurrency: PositiveInt | None = None
    startup_max_wait_seconds: PositiveFloat | None = None
    request_timeout_seconds: PositiveFloat | None = None
    rocm_request_timeout_seconds: PositiveFloat | None = None
    min_acceptance_length: float | None = None
    expect_prefix_cache_hits: bool = False
    startup_rpc_checks: Any = None

    def protocol(self) -> dict[str, Any]:
        return self._lm_eval_defaults() | {
            "dataset": VLLM_GSM8K,
            "accuracy.first_per_task": self.num_questions,
            "accuracy.max_tokens": self.max_tokens,
            "accuracy.gen_prefix": self.gen_prefix or None,
            "accuracy.gen_kwargs": {"temperature": self.temperature, "seed": self.seed} if self.temperature else {},
            "accuracy.apply_chat_template": self.use_chat_completions,
            "accuracy.fewshot_as_multiturn": False,
        }

    def engine_keys(self) -> dict[str, Any]:
        env = dict(self.env)
        if self.startup_max_wait_seconds:
            env["VLLM_ENGINE_READY_TIMEOUT_S"] = str(int(self.startup_max_wait_seconds))
        keys = {
            "engine.env": env,
            "accuracy.concurrency": self.max_concurrency,
            "start_timeout_s": self.startup_max_wait_seconds,
            "request_timeout_s": self.request_timeout_seconds,
        }
        return {key: value for key, value in keys.items() if value}

    def server_words(self) -> list[str]:
        return list(words_of(self.server_args))

    def minimums(self) -> dict[str, float]:
        return {VLLM_FILTER: self.accuracy_threshold - self.tolerance}


class RequiredScore(Section):
    name: str  # As in `exact_match,strict-match`.
    value: Share


class Task(Section):
    name: str
    metrics: Annotated[list[RequiredScore], Field(min_length=1)]


class LmEvalFile(_GateFile):
    tasks: Annotated[list[Task], Field(min_length=1)]
    rtol: Share = 0.08
    limit: PositiveInt | None
    backend: str = "vllm"
    apply_chat_template: bool = False
    fewshot_as_multiturn: bool = False
    gen_kwargs: TextOrMapping = ""
    max_model_len: PositiveInt = 4096
    enforce_eager: bool = True
    trust_remote_code: bool = False
    kv_cache_dtype: str = "auto"
    moe_backend: str | None = None
    tokenizer_mode: str | None = None
    hf_overrides: TextOrMapping | None = None
    env_vars: dict[str, str] = Field({})
    batch_size: Any = None  # A server batches by itself.
    required_gpu_arch: list[str] = Field([])  # These two count on ROCm alone.
    rocm_safetensors_load_strategy: str | None = None

    def _task(self) -> Task:
        if self.backend != "vllm":
            raise UsageError(f"backend: {self.backend} is not lm-eval's text model `vllm`; only text is sent")
        if len(self.tasks) > 1:
            raise UsageError(f"it lists {len(self.tasks)} tasks, and a file may have one; give each its own file")
        return self.tasks[0]

    def protocol(self) -> dict[str, Any]:
        gen_kwargs = self.gen_kwargs
        if isinstance(gen_kwargs, str):
            gen_kwargs = parse_kwargs(gen_kwargs, "gen_kwargs")
        return self._lm_eval_defaults() | {
            "dataset": self._task().name,
            "accuracy.first_per_task": self.limit,
            "accuracy.max_tokens": None,
            "accuracy.default_max_tokens": 256,
            "accuracy.gen_kwargs": gen_kwargs,
            "accuracy.apply_chat_template": self.apply_chat_template,
            "accuracy.fewshot_as_multiturn": self.fewshot_as_multiturn,
        }

    def engine_keys(self) -> dict[str, Any]:
        return {"engine.env": self.env_vars}

    def server_words(self) -> list[str]:
        hf_overrides = json.dumps(self.hf_overrides) if isinstance(self.hf_overrides, dict) else self.hf_overrides
        values = {
            "--max-model-len": self.max_model_len,
            "--kv-cache-dtype": self.kv_cache_dtype,
            "--moe-backend": self.moe_backend,
            "--tokenizer-mode": self.tokenizer_mode,
            "--hf-overrides": hf_overrides,
        }
        switches = {
            "--enforce-eager": self.enforce_eager,
            "--trust-remote-code": self.trust_remote_code,
            "--allow-deprecated-quantization": True,
        }
        words = []
        for flag, value in values.items():
            if value:
                words += [flag, str(value)]
        return words + [flag for flag, is_on in switches.items() if is_on]

    def minimums(self) -> dict[str, float]:
        minimums = {}
        for metric in self._task().metrics:
            name, _, filter_name = metric.name.partition(",")
            if name != METRIC or not filter_name:
                raise UsageError(f"the metric {metric.name} is not of the form {METRIC},FILTER")
            minimums[filter_name] = metric.value * (1 - self.rtol)
        return minimums


GateFile = Gsm8kFile | LmEvalFile


def _read_mapping(path: Path) -> dict[str, Any]:
    values = read_yaml(path)
    if not values:
        raise UsageError(f"{path}: the file sets nothing")
    if not isinstance(values, dict):
        raise refusal(path, values, NOT_A_MAPPING)
    return values


def read_gate_file(path: Path) -> GateFile:
    values = _read_mapping(path)
    kind = LmEvalFile if "tasks" in lower_keys(values) else Gsm8kFile
    return cast(GateFile, validated(path, values, kind, tuple(kind.model_fields)))


def _listed_names(path: Path) -> list[str] | None:
    if path.suffix.lower() not in YAML_SUFFIXES:
        lines = [line.strip() for line in read_text(path, MAX_YAML_BYTES).splitlines()]
        return [line for line in lines if line and not line.startswith("#")]
    sections = lower_keys(_read_mapping(path))
    if not all(SECTION.fullmatch(name) for name in sections):
        return None
    names: list[str] = []
    for section in SECTIONS_RUN:
        listed = sections.get(section) or []
        if not isinstance(listed, list):
            raise UsageError(f"{path}: expected a list of file names under {' and '.join(SECTIONS_RUN)}")
        names += map(str, listed)
    return names


def listed_files(path: Path) -> list[Path] | None:
    """Returns the files that a list names, or None if `path` is a config file itself."""
    names = _listed_names(path)
    if names is None:
        return None
    if not 0 < len(names) <= MAX_LISTED_FILES:
        raise UsageError(f"{path} lists {len(names)} files to run; the limits are 1 and {MAX_LISTED_FILES}")
    return [path.parent / name for name in dict.fromkeys(names)]


def _server_keys(path: Path, gate_file: GateFile, user_keys: Collection[str]) -> dict[str, Any]:
    """Turns each flag that has a key of ours into that key, so that an override can sweep it."""
    settings = settings_of(ServeCommand(gate_file.model_name, tuple(gate_file.server_words())))
    keys: dict[str, Any] = dict(VLLM_DEFAULTS)
    args: list[str] = []
    for flag, words in settings.items():
        name = flag.removeprefix("--no-").removeprefix("--")
        option = name.partition(".")[0]
        key = KEY_OF.get(f"--{option}", "")
        value = flag_value(settings, flag) or ""
        if flag.startswith("--trust-rem"):  # vLLM takes abbreviations.
            warn(f"{path.name}: its {flag} counts only if you add it with +engine.args")
        elif key in (*CACHE_KEYS, "dtype") or (key in COUNTS and value.isdecimal()):  # vLLM also reads `32K`.
            keys[key] = int(value) if value.isdecimal() else value
            if key in CACHE_KEYS:
                keys[f"baseline.{key}"] = keys[key]
        elif not {key, FLAG_PREFIX + name, FLAG_PREFIX + option} & set(user_keys):
            args += words
    return keys | {"engine.args": args}


def sweep_keys(path: Path, user_keys: Collection[str] = ()) -> dict[str, Any]:
    """Describes the file's own server, asked all of its questions. `user_keys` are those that overrides will set."""
    gate_file = read_gate_file(path)
    return {
        "gate": path.absolute(),
        "model": gate_file.model_name,
        "early_stop": False,
        **gate_file.protocol(),
        **gate_file.engine_keys(),
        **_server_keys(path, gate_file, user_keys),
    }


def gate_of(config: SweepConfig) -> Gate | None:
    if not config.gate:
        return None
    path = Path(config.gate).expanduser()
    gate_file = read_gate_file(path)
    departures = [key for key, value in gate_file.protocol().items() if attrgetter(key)(config) != value]
    local_model = Path(gate_file.model_name).expanduser()
    model = str(local_model.resolve()) if local_model.is_dir() else gate_file.model_name
    least_length = gate_file.min_acceptance_length if isinstance(gate_file, Gsm8kFile) else None
    return Gate(path.name, model, gate_file.minimums(), tuple(departures), gate_file.unchecked(), least_length)
