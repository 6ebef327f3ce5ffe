"""Records what a server was asked and what it answered. Detectors see nothing else."""

import re
from dataclasses import dataclass, field
from typing import Any

BASELINE = "baseline"
STRICT = "strict-match"
FLEXIBLE = "flexible-extract"
# lm-eval's names for the length of an answer, by their priority.
MAX_TOKENS_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")

BEYOND_WINDOW = "beyond the window"
PROBED_CONDITIONS = (
    "recycled pool",
    "prompt ends on a block boundary",
    "decode crosses a block boundary",
    "mixed batch",
    "prompt beyond one chunk",
    "preemption",
    "prefixes that part inside a block",
    "repeated pass",
    "high block ids",
    BEYOND_WINDOW,
)
PROTOCOL_OPTIONS = (
    "apply_chat_template",
    "fewshot_as_multiturn",
    "system_instruction",
    "chat_template_args",
    "think_end_token",
    "gen_prefix",
    "sampling",
    "subtasks",
)
OPTION_TITLES = {
    "apply_chat_template": "chat template",
    "fewshot_as_multiturn": "shots as turns",
    "system_instruction": "a system prompt",
    "think_end_token": "reasoning left unscored",
}
# What messages call the batches of probes that are stored under these names.
BATCH_TITLES = {"ledger": "marked-lines", "residue": "attention-sinks", "tour": "pool-filling", "audit": "last-block"}


def letters(text: str) -> str:
    """Keeps what a text and its tokens share, however a server labels spaces and partial characters."""
    return re.sub(r"[^A-Za-z0-9]+", "", text)


@dataclass(frozen=True, slots=True)
class Step:
    """Holds one generated token, with the logprobs of the likeliest tokens at that place."""

    token: str
    top: dict[str, float]


@dataclass(frozen=True, slots=True)
class Completion:
    text: str = ""
    steps: tuple[Step, ...] = ()
    token_ids: tuple[int, ...] = ()
    prompt_tokens: int = 0
    output_tokens: int = 0
    finish_reason: str | None = None
    nan: bool = False
    error: str | None = None
    retries: int = 0  # How often the server answered 429 or 503 first.
    lacks_logprobs: bool = False  # They were asked for, and some text came without them.
    reasoning: str = ""  # What came before `text`. It is not scored.
    sampled: bool = False  # Not the likeliest token at each step, so only its score can be compared.
    chat: bool = False  # The server made the prompt, with its chat template.
    prompt_digest: str = ""  # Of that prompt's token ids, where the server gave them.

    @property
    def generated(self) -> str:
        return self.reasoning + self.text

    @property
    def ended_in_reasoning(self) -> bool:
        return bool(self.reasoning) and not self.text.strip()

    @property
    def failure(self) -> str | None:
        if self.nan and not self.error:
            return "the server sent NaN logprobs"
        if self.lacks_logprobs:
            return "the server sent text without the logprobs that were asked for"
        return self.error


@dataclass(frozen=True)
class Question:
    """Holds one question. Under a chat template, `prompt` is the messages as JSON."""

    id: int
    prompt: str
    text: str
    target: str
    doc: dict[str, Any]
    subtask: str = ""  # Within a group.


@dataclass(frozen=True)
class Generation:
    """Says how to generate. `sampling` holds a request's other fields, such as `temperature`."""

    max_tokens: int
    stop: tuple[str, ...]
    sampling: dict[str, Any]


@dataclass(frozen=True)
class QuestionSet:
    """Holds the frozen prompts of one dataset, in the seeded order in which every cell gets them."""

    dataset: str
    task: str
    shots: int
    shared_shots: bool
    seed: int
    min_tokens: int
    max_tokens: int
    stop: tuple[str, ...]
    questions: tuple[Question, ...]
    task_version: str | None = None  # As in lm-eval's table.
    sampling: dict[str, Any] = field(default_factory=dict)
    subtasks: dict[str, Generation] = field(default_factory=dict)  # Those of a group that generate otherwise.
    # As in AccuracySettings.
    apply_chat_template: bool = False
    fewshot_as_multiturn: bool = False
    system_instruction: str | None = None
    chat_template_args: dict[str, Any] = field(default_factory=dict)
    think_end_token: str | None = None
    gen_prefix: str | None = None

    def generation(self, question: Question) -> Generation:
        return self.subtasks.get(question.subtask) or Generation(self.max_tokens, self.stop, self.sampling)

    @property
    def options(self) -> dict[str, Any]:
        """Returns those of PROTOCOL_OPTIONS that are set."""
        return {name: getattr(self, name) for name in PROTOCOL_OPTIONS if getattr(self, name)}

    @property
    def manner(self) -> list[str]:
        """Says how the questions were asked, in a few words each. Plain greedy completions give none."""
        words = [title for name, title in OPTION_TITLES.items() if getattr(self, name)]
        return words + [f"{name}={value}" for name, value in (self.chat_template_args | self.sampling).items()]


@dataclass(frozen=True, slots=True)
class Sample:
    """Holds the answer to a question. `correct` is keyed by filter, and empty if the request failed."""

    id: int
    prompt_hash: str
    completion: Completion
    correct: dict[str, bool] = field(default_factory=dict)
    extracted: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Probe:
    """Holds one probe. Those with the same `salt` share cached blocks, and one not `scored` only fills."""

    prompt: str
    max_tokens: int
    salt: str | None = None
    scored: bool = True


@dataclass(frozen=True)
class ProbeBatch:
    """Holds requests that are in flight together. The rest join once the first has a token.

    With `preempt`, the engine preempts all of them once each has begun to decode. A `tour` batch is
    part of the pool fill, which repeats planned probes as often as this engine's pool needs.
    """

    name: str
    probes: tuple[Probe, ...]
    preempt: bool = False
    tour: bool = False

    @property
    def title(self) -> str:
        return BATCH_TITLES.get(self.name, self.name)


@dataclass(frozen=True)
class ProbeBatchResult:
    wave: ProbeBatch
    completions: tuple[Completion, ...]
    counters: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Condition:
    """Says whether the engine's own counters show that a probed condition occurred."""

    name: str
    covered: bool
    detail: str


@dataclass(frozen=True, slots=True)
class TimedRequest:
    ttft_ms: float
    latency_ms: float
    itl_ms: tuple[float, ...]
    prompt_tokens: int
    output_tokens: int
    error: str | None = None


@dataclass(frozen=True)
class Contention:
    """Says how a cell's cores were spent during one batch. "Own" is its servers and our client."""

    cores: int
    elapsed_s: float
    busy_s: float  # CPU time of all processes on these cores.
    own_s: float
    waited_s: float | None  # Of own threads that were ready to run. None where the kernel does not say.
    stolen_s: float  # By the hypervisor.
    throttled_s: float  # By a cgroup's quota.
    gpu_processes: int | None  # Others on the cell's GPUs. None where nvidia-smi cannot tell.


@dataclass(frozen=True)
class TimedBatch:
    concurrency: int
    repeat: int
    window_s: float
    requests: tuple[TimedRequest, ...]
    contention: Contention | None = None  # None: not measured.
    start: int = 0  # Counts the starts of its engine.
    reference: str = ""  # Whose batch it is, unless the cell's own: `baseline`, or the id of a twin.

    @property
    def error(self) -> str | None:
        return next((request.error for request in self.requests if request.error), None)


@dataclass(frozen=True)
class GroupGeometry:
    """Describes one cache group as the worker holds it. What vLLM does not expose is None."""

    kind: str
    layers: int
    backend: str | None = None
    block_tokens: int | None = None
    kernel_block_tokens: int | None = None
    metadata_block_tokens: int | None = None
    window_tokens: int | None = None
    page_bytes: int | None = None
    padded_page_bytes: int | None = None
    page_stride_bytes: int | None = None
    view_shape: tuple[int, ...] | None = None
    view_strides_bytes: tuple[int, ...] | None = None
    declared_layouts: tuple[str, ...] | None = None
    decode_kernel: str | None = None  # Of FlashInfer, which has several.


@dataclass(frozen=True)
class Geometry:
    """Says what one worker really used. A deployment's is that of the first worker that decodes."""

    vllm_version: str | None = None
    torch_version: str | None = None
    model_revision: str | None = None
    runner: str | None = None
    allocator: str | None = None
    padding: str | None = None
    block_policy: str | None = None
    layout: str | None = None
    dtype: str | None = None
    kv_cache_dtype: str | None = None
    tp: int | None = None
    blocks: int | None = None
    pool_bytes: int | None = None
    chunk_tokens: int | None = None
    max_model_tokens: int | None = None
    prefix_caching: bool | None = None
    groups: tuple[GroupGeometry, ...] = ()
    max_requests: int | None = None  # In one batch.
    cuda_graphs: str | None = None  # The mode, or `off`.
    chunked_prefill: bool | None = None
    async_scheduling: bool | None = None
    speculation: str | None = None  # The method, or `off`.
    draft_tokens: int | None = None
    lookup_tokens: int | None = None  # The longest n-gram by which drafts are found.
    cascade_attention: bool | None = None
    kv_connector: str | None = None  # Its class, or `off`.
    max_loras: int | None = None  # In one batch. 0 without LoRA.
    pp: int | None = None
    dcp: int | None = None
    graph_sizes: tuple[int, ...] = ()  # The batch sizes, in tokens, for which graphs were captured.
    rank: int = 0
    role: str = "server"  # Or `prefill` or `decode`.
    dcp_interleave: int | None = None  # How many tokens in a row one rank holds under dcp.
    recomputes_failed_loads: bool | None = None
    peers: tuple["Geometry", ...] = ()  # Every other worker of the deployment.
    layer_indices: tuple[int, ...] = ()  # The layers whose caches this worker holds.
    follows_cues: bool | None = None  # Its scheduler times a tracer's requests by their cues.
    can_sleep: bool | None = None
    match_tokens: int | None = None  # Its --prefix-match-unit.

    @property
    def workers(self) -> tuple["Geometry", ...]:
        """Returns this worker and its peers."""
        return (self, *self.peers)

    @property
    def features(self) -> dict[str, str | None]:
        """Gives the features in use, as the keys of a cell would ask for them."""
        switch: dict[bool | None, str] = {True: "on", False: "off"}
        chunk_size = None if self.chunk_tokens is None else str(self.chunk_tokens)
        return {
            "runner": self.runner,
            "prefix_caching": switch.get(self.prefix_caching),
            "cuda_graphs": self.cuda_graphs,
            "chunk_size": "off" if self.chunked_prefill is False else chunk_size,
            "async_scheduling": switch.get(self.async_scheduling),
            "speculation": f"{self.speculation}-{self.draft_tokens}" if self.draft_tokens else self.speculation,
            "cascade_attention": switch.get(self.cascade_attention),
            "kv_connector": self.kv_connector,
            "lora": None if self.max_loras is None else switch[self.max_loras > 0],
        }

    @property
    def attention(self) -> GroupGeometry | None:
        """Returns the first group that pages tokens, which stands for the engine in tables.

        MLA's windows come last, since their blocks are not the scheduler's.
        """
        paging = [group for group in self.groups if group.kind != "MambaSpec"]
        return min(paging, key=lambda group: bool(group.window_tokens) and "MLA" in str(group.kind), default=None)

    @property
    def block_tokens(self) -> int | None:
        return self.attention.block_tokens if self.attention else None

    @property
    def window_tokens(self) -> int | None:
        """Returns the smallest window of attention. A compressor keeps its states in a window too."""
        attending = [group for group in self.groups if group.backend != "CompressorBackend"]
        return min((group.window_tokens for group in attending if group.window_tokens), default=None)

    @property
    def lacks_window(self) -> bool:
        """Tells whether the model is known to have no sliding window."""
        return bool(self.groups) and not self.window_tokens


@dataclass(frozen=True)
class Acceptance:
    """Counts the steps that verified drafts while the questions were answered, and the drafts that they accepted."""

    steps: int
    accepted: int

    @property
    def length(self) -> float:
        """Returns the mean acceptance length, which counts the one token that every step adds."""
        return 1 + self.accepted / max(self.steps, 1)


@dataclass(frozen=True)
class Evidence:
    geometry: Geometry | None = None
    samples: tuple[Sample, ...] = ()
    waves: tuple[ProbeBatchResult, ...] = ()
    conditions: tuple[Condition, ...] = ()
    timings: tuple[TimedBatch, ...] = ()
    stopped_early: bool = False
    acceptance: Acceptance | None = None
    reference_timings: tuple[TimedBatch, ...] = ()  # The counterparts of `timings`, on other engines.
    side_by_side: bool = False  # Those engines were up together with the cell's, and took turns with it.

    @property
    def completions(self) -> list[Completion]:
        completions = [sample.completion for sample in self.samples]
        for result in self.waves:
            completions += result.completions
        return completions

    @property
    def uncovered(self) -> list[Condition]:
        """Lists the conditions that this model can meet and that no probe was shown to reach."""
        conditions = self.conditions
        if not conditions and (self.geometry or self.samples):
            conditions = tuple(Condition(name, False, "no probe was sent") for name in PROBED_CONDITIONS)
        if self.geometry and self.geometry.lacks_window:
            conditions = tuple(condition for condition in conditions if condition.name != BEYOND_WINDOW)
        return [condition for condition in conditions if not condition.covered]

    @property
    def retries(self) -> int:
        return sum(completion.retries for completion in self.completions)

    @property
    def failures(self) -> list[str]:
        failures = [completion.failure for completion in self.completions if completion.failure]
        for batch in self.timings:
            failures += [request.error for request in batch.requests if request.error]
        return failures
