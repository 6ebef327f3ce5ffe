"""How much to measure. These are also the schemas of the config groups of the same names."""

from dataclasses import dataclass, field

GSM8K = "gsm8k"
BUILTIN = "builtin-word-problems"
TRACER = "tracer"  # As a cell's dataset: it serves only its tracer, and is asked no questions.
MAX_TRACER_MINUTES = 7 * 24 * 60
MAX_TRACER_LAYERS = 32


@dataclass
class AccuracySettings:
    shots: int | None = None  # None: the task's own number
    shared_shots: bool = False
    seed: int = 0
    min_tokens: int = 0
    max_tokens: int = 256
    concurrency: int = 64
    logprob_questions: int = 64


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


@dataclass
class TracerSettings:
    enabled: bool = True
    seed: int = 0
    minutes: float = 0.0  # Goes on drawing requests for this long.
    layers: int = 4
