"""A stored run as heavy as one from a GPU, made without one.

Its probes come from the real planner and cycle the pool as real ones do, under the GPU platform's defaults. Only the
answers are made up. A few distinct cells are written, and the others are hard links to their large files.
"""

import asyncio
import math
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib.resources import files
from itertools import islice, product
from pathlib import Path
from typing import Any, cast

import numpy as np
from omegaconf import OmegaConf

from harness.client.http import TOP_LOGPROBS, Client
from harness.core.cell import Cell, Result
from harness.core.evidence import (
    FLEXIBLE,
    STRICT,
    Completion,
    Evidence,
    Geometry,
    GroupGeometry,
    Question,
    QuestionSet,
    Sample,
    Step,
    TimedBatch,
    TimedRequest,
)
from harness.core.known_failure import KnownFailure
from harness.core.settings import AccuracySettings, TimingSettings
from harness.evals.conditions import confirm
from harness.evals.probe_plan import calm_waves, plan_waves
from harness.evals.probes import run_probes
from harness.evals.session import FLOOR_QUESTIONS
from harness.evals.words import Vocabulary
from harness.kv.geometry import padded_bytes
from harness.store.records import Entry, Manifest, Twin
from harness.store.run import CellFolder, RunFolder
from harness.sweep.identity import label
from harness.util.files import digest
from harness.verdict.records import Rules

GPU: Any = OmegaConf.load(Path(__file__).parents[1] / "conf/platform/gpu.yaml")
WORDS = tuple(f" {word}" for word in files("harness.evals").joinpath("words.txt").read_text().split())
QUESTIONS = 1319
GROUP_CELLS = 50
HEALTHY_VARIANTS = 4
LAYERS, TOKEN_BYTES, POOL_BYTES = 36, 4096, 60 * 2**30  # Qwen3-4B in bfloat16, on a GPU of 80 GB.
LOGGED_STEPS = 64
PROMPT_TOKENS = 900
ANSWER_TOKENS = (LOGGED_STEPS, 200)
RIGHT_SHARE = 0.85
FLIPPED_SHARE = 0.03
REWORDED_SHARE = 0.3
BROKEN_SHARE = 0.3
NOISE_NATS = 0.03
SWAPPED_SHARE = 0.05  # Of steps, whose least likely listed token is another one.
BACKENDS = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION")
BLOCK_SIZES = (16, 48, 128)
LONG_FILES = ("samples.jsonl", "probes.jsonl", "timings.jsonl")
LOG = "INFO [loggers.py:259] Engine 000: Avg generation throughput: 5120.4 tokens/s, Running: 64 reqs\n" * 40


def _text(seed: object, tokens: int) -> list[str]:
    return random.Random(str(seed)).choices(WORDS, k=tokens)


@cache
def _truth(prompt: str, tokens: int) -> list[list[str]]:
    """The likeliest tokens at each step. No healthy cell parts from them, so every step has to be compared."""
    rng = random.Random(prompt)
    return [rng.sample(WORDS, TOP_LOGPROBS) for _ in range(tokens)]


def _geometry(cell: Cell) -> Geometry:
    block = cell.block_size or 16
    page = block * TOKEN_BYTES
    padded = padded_bytes(page, cell.padding)
    backend = cell.backend.replace("auto", BACKENDS[0])
    group = GroupGeometry("FullAttentionSpec", LAYERS, backend, block, block, block, None, page, padded, padded)
    return Geometry(
        vllm_version="0.30.0",
        allocator=cell.allocator,
        padding=cell.padding,
        dtype=GPU.dtype,
        kv_cache_dtype="auto",
        blocks=POOL_BYTES // (LAYERS * padded),
        pool_bytes=POOL_BYTES,
        chunk_tokens=GPU.engine.chunk_tokens,
        max_model_tokens=GPU.engine.max_model_len,
        prefix_caching=True,
        groups=(group,),
    )


class _Answers:
    """What one cell answers. It stands where the probes expect a client, and counts blocks as they fill."""

    def __init__(self, geometry: Geometry, seed: int, broken: bool) -> None:
        self.geometry = geometry
        self.broken = broken
        self.rng = np.random.default_rng(seed)
        self.filled_blocks = (geometry.blocks or 0) // 2
        self.cached: set[tuple[str, str | None]] = set()

    def _completion(self, prompt: str, tokens: int) -> Completion:
        noise = self.rng.normal(0, NOISE_NATS * (20 if self.broken else 1), (tokens, TOP_LOGPROBS))
        logprobs = (-abs(noise + 0.2 + 2 * np.arange(TOP_LOGPROBS))).astype(np.float32).tolist()
        rows = zip(_truth(prompt, tokens), logprobs, strict=True)
        steps = tuple(Step(top[0], dict(zip(top, values, strict=True))) for top, values in rows)
        for at in np.flatnonzero(self.rng.random(tokens) < SWAPPED_SHARE):
            steps[at].top[" other"] = steps[at].top.popitem()[1]
        ids = tuple(10_000 + len(step.token) for step in steps)
        return Completion("".join(step.token for step in steps), steps, ids, len(prompt.split()), tokens, "length")

    async def complete(self, prompt: str, tokens: int, on_token: Any, cache_salt: str | None, **_: Any) -> Completion:
        if (prompt[:100], cache_salt) not in self.cached:
            self.cached.add((prompt[:100], cache_salt))
            self.filled_blocks += len(prompt.split()) // (self.geometry.block_tokens or 1)
        return self._completion(prompt, tokens)

    async def counters(self) -> dict[str, int]:
        laps = self.filled_blocks // (self.geometry.blocks or 1)
        return {"filled_blocks": self.filled_blocks, "last_block_fills": laps}

    async def reset_prefix_cache(self, **_: bool) -> None:
        self.cached.clear()

    def sample(self, question: Question) -> Sample:
        fixed = random.Random(question.id)
        tokens = fixed.randint(*ANSWER_TOKENS)
        right = fixed.random() < RIGHT_SHARE
        luck = self.rng.random()
        right ^= luck < FLIPPED_SHARE / 2 / (RIGHT_SHARE if right else 1 - RIGHT_SHARE)
        right &= not (self.broken and luck < BROKEN_SHARE)
        start = self._completion(question.prompt, LOGGED_STEPS)
        rest = _text(luck if luck < REWORDED_SHARE else question.id, tokens - LOGGED_STEPS)
        answer = question.target if right else "41"
        text = f"{start.text}{''.join(rest)}\n#### {answer}"
        made = replace(start, text=text, output_tokens=tokens, finish_reason="stop")
        if question.id >= AccuracySettings.logprob_questions:
            made = replace(made, steps=(), token_ids=())
        filters = (STRICT, FLEXIBLE)
        marks = dict.fromkeys(filters, bool(right)), dict.fromkeys(filters, answer)
        return Sample(question.id, digest(question.prompt), made, *marks)

    def timings(self) -> Iterator[TimedBatch]:
        settings = TimingSettings(**GPU.timing)
        pace = self.rng.uniform(0.98, 1.02)
        for repeat, level in product(range(settings.repeats), settings.concurrency):
            gaps = pace * self.rng.gamma(50, 0.1 + level / 500, (level * settings.rounds, settings.output_tokens))
            lengths = settings.input_tokens, settings.output_tokens
            requests = tuple(TimedRequest(4 * row[0], sum(row), tuple(row[1:]), *lengths) for row in gaps.tolist())
            yield TimedBatch(level, repeat, float(gaps.sum()) / level / 1000, requests)


def _exam(questions: int) -> QuestionSet:
    def question(index: int) -> Question:
        text = "".join(_text(f"question {index}", 55))
        return Question(index, "".join(_text(index, PROMPT_TOKENS)) + text, text, "42", {"question": text})

    return QuestionSet(
        "synthetic", "gsm8k", 5, False, 0, 0, 256, ("Question:",), tuple(map(question, range(questions)))
    )


def _evidence(exam: QuestionSet, cell: Cell, seed: int, *, broken: bool = False, floor: bool = False) -> Evidence:
    geometry = _geometry(cell)
    answers = _Answers(geometry, seed, broken)
    samples = tuple(map(answers.sample, exam.questions[: FLOOR_QUESTIONS if floor else None]))
    plan = plan_waves(Vocabulary(WORDS), geometry, BLOCK_SIZES, GPU.probes.copy_tokens)
    if floor:
        plan = calm_waves(plan)
    cycled_tokens = None if floor else GPU.probes.max_tour_tokens
    waves = asyncio.run(run_probes(cast(Client, answers), plan, geometry, cycled_tokens, lambda _: False))
    return Evidence(geometry, samples, waves, confirm({}, waves, geometry), () if floor else tuple(answers.timings()))


def _result(cell: Cell, evidence: Evidence) -> Result:
    return Result("measured", "", evidence, f"vllm serve {cell.model}", LOG, seconds=240)


def _link(source: CellFolder, folder: CellFolder, cell: Cell) -> None:
    folder.begin(cell)
    folder.save(Result("measured", evidence=Evidence(_geometry(cell))))
    for name in (*LONG_FILES, "result.json"):
        (folder.path / name).unlink()
        (folder.path / name).hardlink_to(source.path / name)


def write_run(path: Path, cells: int, twin_share: float, questions: int = QUESTIONS) -> RunFolder:
    """A baseline for every 50 cells, itself included. The first `twin_share` of the cells have an `against` twin."""
    run = RunFolder(path)
    exam = _exam(questions)
    run.save_exam("exam", exam)
    plain = Cell(GPU.model, "gpu", exam.dataset, GPU.dtype)

    def stored(name: str, cell: Cell, seed: int, **kind: bool) -> CellFolder:
        run.reference(name).save(_result(cell, _evidence(exam, cell, seed, **kind)))
        return run.reference(name)

    stored("floor", replace(plain, backend=BACKENDS[2]), 0, floor=True)
    reference = stored("base", plain, 1)
    twin = stored("twin", plain, 2)
    broken = stored("bad", plain, 3, broken=True)
    healthy = [stored(f"healthy-{at}", plain, 4 + at) for at in range(HEALTHY_VARIANTS)]

    def entries() -> Iterator[tuple[Entry, CellFolder]]:
        for group in range(math.ceil(cells / GROUP_CELLS)):
            base = replace(plain, model=f"example/model-{group}")
            base_id = f"baseline-{digest(base.model)[:8]}"
            yield Entry(base_id, base, "exam", (f"model={base.model}",), floor_id="floor"), reference
            grid = product(BACKENDS, BLOCK_SIZES, ("none", "align"), ("integrated", "stock"))
            keys = ("backend", "block_size", "padding", "allocator")
            axes: list[dict[str, Any]] = [dict(zip(keys, values, strict=True)) for values in grid]
            for at, chosen in enumerate([*axes, axes[0] | {"fault": "row-stride"}]):
                cell = replace(base, **chosen)
                overrides = tuple(f"{key}={value}" for key, value in ({"model": base.model} | chosen).items())
                regressed = (cell.backend, cell.block_size) == ("FLASHINFER", 128)
                known = (cell.backend, cell.block_size, cell.padding) == ("FLEX_ATTENTION", 48, "align")
                listed = KnownFailure("Padded pages are misread", "https://example.org/1") if known else None
                name = f"{label(cell)}-{digest(overrides)[:8]}"
                entry = Entry(name, cell, "exam", overrides, base_id, known_failure=listed, canary=cell.faulty)
                yield entry, broken if regressed or known or cell.faulty else healthy[at % len(healthy)]

    listed = []
    for at, (entry, source) in enumerate(islice(entries(), cells)):
        _link(source, run.cell(entry.id), entry.cell)
        if at < twin_share * cells:
            entry = replace(entry, twin=Twin(f"twin-{entry.id}", passed=True, same_hardware=True))
            _link(twin, run.reference(f"twin-{entry.id}"), entry.cell)
        listed.append(entry)
    rules = Rules(comparisons=sum(1 + len(entry.twins) for entry in listed))
    against = "runs/earlier" if twin_share else None
    facts = (path.name, "2026-01-05T03:00:00+00:00", "no hardware (synthetic)", "python -m benchmarks.scale")
    run.save_manifest(Manifest(*facts, rules, tuple(listed), against))
    return run
