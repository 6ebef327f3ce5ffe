"""Says how much to measure. These are also the schemas of the config groups of the same names."""

from dataclasses import dataclass, field
from typing import Any

GSM8K = "gsm8k"
VLLM_GSM8K = "vllm-gsm8k"  # gsm8k as vLLM's tests/evals/gsm8k asks and scores it.
BUILTIN = "builtin-word-problems"
OWN_DATASETS = ("auto", GSM8K, VLLM_GSM8K, BUILTIN)
STARTS_SIDE_BY_SIDE = 1
ALTERNATING_STARTS = 2  # The fewest that give an interval.
KEPT_STARTS = 3  # Of a baseline. An idle engine still polls, and a dozen of them disturb the timings.
TRACER = "tracer"  # As a cell's dataset: it serves only its tracer, and is asked no questions.
MAX_TRACER_MINUTES = 7 * 24 * 60
MAX_TRACER_LAYERS = 32


@dataclass
class AccuracySettings:
    shots: int | None = None  # None: the task's own number
    shared_shots: bool = False
    seed: int = 0
    min_tokens: int = 0
    max_tokens: int | None = 256  # None, as in a sweep and in `check`: the task's own number.
    concurrency: int = 64
    logprob_questions: int = 64
    default_max_tokens: int = 256  # For a task that names none.
    first_per_task: int | None = None  # lm-eval's --limit. A sweep's `limit` then draws from these.
    # These are named as in lm-eval.
    apply_chat_template: bool = False
    fewshot_as_multiturn: bool | None = None  # None: whenever the template is applied.
    system_instruction: str | None = None
    chat_template_args: dict[str, Any] = field(default_factory=dict)
    think_end_token: str | None = None
    gen_kwargs: dict[str, Any] = field(default_factory=dict)
    gen_prefix: str | None = None  # For VLLM_GSM8K: what follows each "Answer:".

    @property
    def multiturn(self) -> bool:
        return self.apply_chat_template and self.fewshot_as_multiturn is not False


@dataclass
class ProbeSettings:
    enabled: bool | None = True  # None: in a sweep, only for the baseline and where the tracer cannot run.
    copy_tokens: int = 20
    max_tour_tokens: int = 20_000  # The largest pool that the probes cycle through.


@dataclass
class TimingSettings:
    concurrency: list[int] = field(default_factory=list)
    input_tokens: int = 512
    output_tokens: int = 128
    rounds: int = 1
    repeats: int = 3
    starts: int | None = None  # Of each engine. None is STARTS_SIDE_BY_SIDE or ALTERNATING_STARTS.


@dataclass
class TracerSettings:
    enabled: bool = True
    seed: int = 0
    minutes: float = 0.0  # Goes on drawing requests for this long.
    layers: int = 4
    effort: float = 1.0  # Scales the workload.
    preempt: bool | None = None  # None forces preemptions unless they are known to crash this vLLM.
    full_map: bool = False  # Goes on after the first alarm.
