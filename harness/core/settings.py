"""How much to measure. These are also the schemas of the config groups of the same names."""

from dataclasses import dataclass, field

GSM8K = "gsm8k"
BUILTIN = "builtin-word-problems"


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
    enabled: bool = True
    copy_tokens: int = 20
    max_tour_tokens: int = 20_000  # The largest pool that the probes cycle through.


@dataclass
class TimingSettings:
    concurrency: list[int] = field(default_factory=list)
    input_tokens: int = 512
    output_tokens: int = 128
    rounds: int = 1
    repeats: int = 3
