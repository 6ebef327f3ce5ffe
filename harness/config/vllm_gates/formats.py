"""Declares the formats of `tests/evals/gsm8k` and `.buildkite/lm-eval-harness`, and puts each into our keys."""

import json
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from harness.config.engine_args import words_of
from harness.config.yaml_model import Section
from harness.core.settings import VLLM_GSM8K
from harness.evals.gsm8k import VLLM_FILTER
from harness.evals.tasks import METRIC, parse_kwargs
from harness.util.errors import UsageError
from harness.util.yaml_file import plain

Share = Annotated[float, Field(ge=0, le=1)]
TextOrMapping = Annotated[str | dict[str, Any], BeforeValidator(plain)]


class GateFile(Section):
    """Has the defaults of vLLM's test. `UNCHECKED` names the conditions of that test that we do not check."""

    UNCHECKED: ClassVar[tuple[str, ...]] = ()

    model_name: str
    num_fewshot: Annotated[int, Field(ge=0)]

    @model_validator(mode="after")
    def _can_be_run(self) -> Self:
        self.protocol()
        self.server_words()
        self.minimums()
        return self

    def protocol(self) -> dict[str, Any]:
        """Returns the keys that decide what is asked. The thresholds hold for these values alone."""
        raise NotImplementedError

    def engine_keys(self) -> dict[str, Any]:
        raise NotImplementedError

    def server_words(self) -> list[str]:
        raise NotImplementedError

    def minimums(self) -> dict[str, float]:
        raise NotImplementedError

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


class Gsm8kFile(GateFile):
    UNCHECKED = ("min_acceptance_length", "expect_prefix_cache_hits", "startup_rpc_checks")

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


class Metric(Section):
    name: str  # As in `exact_match,strict-match`.
    value: Share


class Task(Section):
    name: str
    metrics: Annotated[list[Metric], Field(min_length=1)]


class LmEvalFile(GateFile):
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
        words = [str(word) for flag, value in values.items() if value for word in (flag, value)]
        return words + [flag for flag, is_on in switches.items() if is_on]

    def minimums(self) -> dict[str, float]:
        minimums = {}
        for metric in self._task().metrics:
            name, _, filter_name = metric.name.partition(",")
            if name != METRIC or not filter_name:
                raise UsageError(f"the metric {metric.name} is not of the form {METRIC},FILTER")
            minimums[filter_name] = metric.value * (1 - self.rtol)
        return minimums
