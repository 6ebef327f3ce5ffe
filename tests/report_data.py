"""Synthetic judged runs for the report's tests."""

from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.core.cell import Activity, Cell, Result
from harness.core.evidence import (
    FLEXIBLE,
    STRICT,
    Completion,
    Condition,
    Contention,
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
from harness.core.trace import ErrorMap, Fault, Trace
from harness.kv.geometry import padded_bytes
from harness.report.axes import cell_names
from harness.report.groups import cell_groups
from harness.util.files import digest
from harness.verdict.judge import conclude
from harness.verdict.paired import paired_score
from harness.verdict.records import Comparison, Divergence, Outlier, PairedScore, Rules, SpeedChange, Verdict
from harness.verdict.tracer import judge_trace

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUILTIN = "builtin-word-problems"
HOSTILE = (
    "=1+1 </pre></script><img src=x onerror=\"document.title='ran'\"> ]]> | [red]x[/bold] ``` "
    "[link](x) @someone $\\frac{a$ \x00\x1b[2J\ud800\u202e 漢字\n# heading"
)
RIGHT = " She has 3 + 4 = 7 apples, and keeps every one of them." * 5 + "\n#### 7"
WRONG = " She has 3 + 5 = 8 apples, and keeps every one of them." * 5 + "\n#### 8"
QUIET = Contention(2, 2.0, busy_s=3.02, own_s=3.0, waited_s=0.1, stolen_s=0.01, throttled_s=0, gpu_processes=0)
BUSY = replace(QUIET, busy_s=4.0, own_s=2.0, waited_s=1.5)


@cache
def exam(questions=16, dataset=BUILTIN):
    text = "Ann has 3 apples and buys 4 more. How many apples has she now?"
    asked = tuple(Question(index, f"Question: {text}", text, "7", {}) for index in range(questions))
    return QuestionSet(dataset, "gsm8k", 5, True, 0, 8, 48, ("Question:",), asked)


def sample(index, right, text=None, filters=(STRICT, FLEXIBLE), **completion):
    text = (RIGHT if right else WRONG) if text is None else text
    steps = tuple(Step(text[at : at + 2], {}) for at in range(0, len(text), 2)) if index < 4 else ()
    made = Completion(text, steps, prompt_tokens=600, output_tokens=40, **completion)
    correct = {} if made.error else dict.fromkeys(filters, right)
    return Sample(index, f"hash{index}", made, correct, dict.fromkeys(correct, text[-1:]))


@cache
def samples(questions, right, wrong_text=None):
    return tuple(sample(at, at < right, None if at < right else wrong_text) for at in range(questions))


def timings(pace, contention=QUIET, spread=0.0):
    """TTFT is 100 ms x concurrency / pace; throughput is 10 x concurrency x pace tokens/s, give or take `spread`."""
    batches = []
    for level in (1, 4, 8):
        requests = (TimedRequest(100 * level / pace, 2000, (90, 110), 64, 20),) * level
        for repeat, stretch in enumerate((1 - spread, 1 + spread)):
            batches.append(TimedBatch(level, repeat, 2 / pace * stretch, requests, contention))
    return tuple(batches)


def geometry(cell):
    block_tokens = cell.block_size or 16
    page_bytes = 1536 * block_tokens
    padded = padded_bytes(page_bytes, cell.padding)
    kernel_tokens = 16 if cell.backend == "paged" else block_tokens
    group = GroupGeometry(
        "FullAttentionSpec",
        30,
        cell.backend.replace("auto", "sdpa"),
        block_tokens,
        kernel_tokens,
        kernel_tokens,
        None,
        page_bytes,
        padded,
        padded,
        (64, 3, 16, 128),
        (padded, 512, 1536, 4),
        ("LBNHC",),
    )
    return Geometry(
        "0.30.0",
        "2.11.0",
        "12fd25f",
        "v1",
        cell.allocator,
        cell.padding,
        "stock",
        "LBNHC",
        "float32",
        "auto",
        1,
        2**29 // (30 * padded),
        2**29,
        512,
        2048,
        True,
        (group,),
    )


def baseline(questions=16, right=1, model=MODEL, dataset=BUILTIN):
    cell = Cell(model, "cpu", dataset)
    name = "baseline-91ab02" if model == MODEL else f"baseline-{model}"
    conditions = (
        Condition("recycled pool", True, "12 blocks reused"),
        Condition("beyond the window", False, "no window"),
    )
    evidence = Evidence(geometry(cell), samples(questions, right), (), conditions, timings(1))
    log = "\x1b[32mINFO\x1b[0m engine: 8 requests running, KV cache usage 12%\n" * 60 + "last line"
    result = Result("measured", "", evidence, f"vllm serve {model}", log, seconds=60)
    verdict = Verdict("pass", "The reference for its cells.")
    return JudgedCell(
        name,
        cell,
        None,
        (f"model={model}",),
        Path("runs/demo/cells") / name,
        exam(questions, dataset),
        result,
        verdict,
    )


def judged(base, status="pass", lost=0, pace=1.0, wrong_text=None, **axes):
    axes = {"backend": "sdpa", "block_size": 16, "padding": "none", "allocator": "integrated"} | axes
    cell = replace(base.cell, **axes)
    name = "-".join(f"b{value}" if key == "block_size" else value for key, value in axes.items())
    name += "-3fa2c1" if cell.model == MODEL else f"-{cell.model}"
    overrides = tuple(f"{key}={value}" for key, value in axes.items())
    made = replace(
        base,
        id=name,
        cell=cell,
        baseline_id=base.id,
        overrides=overrides,
        directory=base.directory.parent / name,
    )
    if status == "unsupported":
        reason = "a padded page cannot be split into 8 kernel blocks: the padding follows only the last of them"
        return replace(made, result=Result(status, reason), verdict=Verdict(status, reason))
    questions = len(base.question_set.questions)
    right = sum(found.correct[FLEXIBLE] for found in base.result.evidence.samples)
    answers = samples(questions, right - lost, wrong_text)
    evidence = replace(base.result.evidence, geometry=geometry(cell), samples=answers, timings=timings(pace))
    state = "error" if status == "error" else "measured"
    result = replace(base.result, state=state, evidence=evidence)
    return replace(made, result=result, verdict=verdict(status, questions, right, lost, pace))


def verdict(status, n, right, lost, pace):
    alarm, power, drop = status == "regression", n > 100, lost / n
    width = 0.012 if power else 0.19
    scores = tuple(
        PairedScore(
            name,
            n,
            right / n,
            (right - lost) / n,
            lost,
            0,
            (drop - width, drop + width),
            drop + width,
            0.5**lost,
            0.025 if power else None,
            power,
            alarm and power,
            32 if alarm and power else None,
        )
        for name in (STRICT, FLEXIBLE)
    )
    outlier = Outlier("question 0", 5, 6.2, 6, " 4", " 5") if alarm else None
    peak = 6.2 if alarm else 2e-5 * pace**8
    divergence = Divergence(40, 1400, peak / 10, peak, 3e-6, 1e-3, peak / 3e-5, 300, outlier, alarm, not alarm)
    speed = tuple(
        SpeedChange(metric, level, 1 / pace, (0.95 / pace, 1.05 / pace), False)
        for level, metric in product((1, 4, 8), ("ttft", "throughput"))
    )
    reason = {
        "pass": "Logprobs stay within the noise bound on 1,400 tokens.",
        "regression": "Logprobs left the noise bound after 6 tokens.",
        "inconclusive": "2 requests failed.",
        "error": "asked for block_size=128 but the engine used 16",
    }[status]
    detectors = ("accuracy",) * power + ("divergence",) if status in ("pass", "regression") else ()
    comparison = Comparison("baseline", status, reason, detectors, power, scores, divergence, speed)
    return Verdict(status, reason, detectors, power, (comparison,))


def run_of(*cells, notes=()):
    return JudgedRun("demo", "2026-01-05 09:30 UTC", "2 CPU cores", "kvharness sweep", None, Rules(), notes, cells)


def groups_of(run):
    return cell_groups(run, cell_names(run))


def default_run():
    base = baseline()
    grid = product(("sdpa", "paged"), (16, 128), ("none", "align"))
    cells = [
        judged(
            base,
            "unsupported" if (backend, size, padding) == ("paged", 128, "align") else "pass",
            pace=0.8 + at / 20,
            backend=backend,
            block_size=size,
            padding=padding,
        )
        for at, (backend, size, padding) in enumerate(grid)
    ]
    return run_of(base, *cells, notes=("gsm8k could not be reached, so built-in word problems were used.",))


def broken_run():
    base = baseline(right=12)
    return run_of(
        base,
        judged(base),
        judged(base, backend="paged", pace=1.2),
        judged(base, block_size=128),
        judged(base, "regression", lost=12, pace=2, backend="paged", block_size=128, fault="kernel-block-size"),
        judged(base, "error", block_size=128, padding="align"),
        judged(base, "inconclusive", padding="align"),
        judged(base, "unsupported", backend="paged", block_size=128, padding="align"),
    )


def nightly_run():
    """A caught canary, a listed failure that still fails and one that passes again."""
    base, known = baseline(right=12), KnownFailure("Padded pages are misread", "https://example.org/1")
    run = run_of(
        base,
        judged(base),
        replace(judged(base, "regression", lost=12, padding="align"), known_failure=known),
        replace(judged(base, backend="paged"), known_failure=replace(known, reason="Slow to start")),
        replace(judged(base, "regression", lost=12, fault="row-stride"), canary=True),
    )
    return replace(run, against="runs/last-night", anchor="runs/first-night")


def mixed_run():
    """Two builds on two kinds of hardware. On the second kind, the newer build drifts from the anchor or dies."""

    def built(cell, python, version):
        evidence = cell.result.evidence
        evidence = replace(evidence, geometry=version and replace(evidence.geometry, vllm_version=version))
        result = replace(cell.result, evidence=evidence)
        return replace(cell, id=f"{cell.id}{len(python or '')}", cell=replace(cell.cell, python=python), result=result)

    cells = []
    for kind, statuses in (("A100", ("pass", "pass")), ("H100", ("regression", "error"))):
        base = replace(baseline(right=12), id=f"baseline-{len(cells)}", hardware=kind)
        cells.append(base)
        for status, backend in zip(statuses, ("sdpa", "paged"), strict=True):
            new = judged(base, status, backend=backend)
            drift = tuple(replace(found, reference="anchor") for found in new.verdict.comparisons)
            new = replace(new, verdict=replace(new.verdict, comparisons=drift))
            pair = (
                judged(base, backend=backend),
                built(new, "/opt/next/bin/python", None if status == "error" else "0.35.0"),
            )
            cells += [replace(cell, id=f"{cell.id}{kind[0].lower()}") for cell in pair]
    return replace(run_of(*cells), hardware="A100", anchor="runs/first-night")


def stopped_after_one_question(cell):
    """A regression whose first answer was wrong, so that it was asked nothing more."""
    (comparison,) = cell.verdict.comparisons
    scores = tuple(paired_score(score.filter, [(True, False)], 2, Rules()) for score in comparison.scores)
    comparisons = (replace(comparison, scores=scores, speed=()),)
    evidence = Evidence(cell.result.evidence.geometry, samples(1, 0), stopped_early=True)
    result = replace(cell.result, evidence=evidence)
    return replace(cell, result=result, verdict=replace(cell.verdict, comparisons=comparisons))


def crowded_run():
    """40 cells. One was stopped early, and one is a regression that stands out in no figure."""
    base = baseline(right=12)
    cells = []
    grid = product(
        ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION"), (16, 32, 48, 64, 128), ("none", "align")
    )
    for at, (backend, size, padding) in enumerate(grid):
        cells.append(
            judged(base, lost=at % 3, pace=0.8 + at % 9 / 20, backend=backend, block_size=size, padding=padding)
        )
    cells[19] = stopped_after_one_question(
        judged(base, "regression", backend="FLASHINFER", block_size=128, padding="align")
    )
    cells[39] = replace(cells[39], verdict=replace(cells[39].verdict, status="regression", detectors=("text",)))
    return run_of(base, *cells)


def hostile_run():
    base = baseline(right=12, dataset=HOSTILE)
    cell = judged(base, "regression", lost=12, wrong_text=HOSTILE, fault=HOSTILE)
    cell = replace(
        cell,
        result=replace(cell.result, log_tail=HOSTILE),
        verdict=replace(cell.verdict, reason=HOSTILE),
    )
    return replace(run_of(base, judged(base), cell, notes=(HOSTILE,)), name=HOSTILE, hardware=HOSTILE)


def large_run(models=1, wrong_text=None, broken=lambda backend, size: backend == "FLASHINFER" and size > 64):
    """200 cells of 1,319 questions."""
    bases = [baseline(1319, 1050, f"model{at}", "gsm8k") for at in range(models)]
    backends = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION", "CUSTOM")
    grid = product(backends, (16, 32, 64, 128, 256), ("none", "align"), ("integrated", "stock"), ("LBNHC", "LBHNC"))
    cells = []
    for at, (backend, size, padding, allocator, layout) in enumerate(grid):
        status, lost = ("regression", 900) if broken(backend, size) else ("pass", at % 7)
        axes = {"backend": backend, "block_size": size, "padding": padding, "allocator": allocator}
        cells.append(judged(bases[at % models], status, lost, 0.7 + at % 13 / 20, wrong_text, layout=layout, **axes))
    return run_of(*bases, *cells)


WRONG_STEPS = {
    "wrong_steps": 12,
    "largest_error": 480.0,
    "fault": Fault(
        (0, 1), (1,), "decode", (17, 64), hypothesis="tokens 16-31 are another request's", mistake="foreign"
    ),
    "error_map": ErrorMap(
        ((0, 0), (0, 1)), (16, 32, 64), ((1.0, 1.0, None),) * 2, ((1.0, 2.0, 1.0), (1.0, 480.0, 90.0))
    ),
    "smallest_step": ("decode", 17),
}


def traced(activity=None, **changes):
    """A cell of `verify`. Each keyword is a field of its Cell or of its Trace."""
    of_trace = {name: value for name, value in changes.items() if name in Trace.__dataclass_fields__}
    axes = {"backend": "sdpa", "block_size": 16} | {name: changes[name] for name in changes.keys() - of_trace.keys()}
    cell = replace(Cell(MODEL, "cpu", "tracer"), **axes)
    trace = Trace("{}", 0, 6.0, requests=20, prefill_steps=100, decode_steps=200, largest_error=1.0, complete=True)
    trace = replace(trace, **of_trace)
    result = Result("measured", evidence=Evidence(geometry(cell)), trace=trace, activity=activity)
    name = f"cell-{digest(repr(cell))[:8]}"
    overrides = tuple(f"{key}={value}" for key, value in axes.items())
    no_questions = QuestionSet("tracer", "tracer", 0, False, 0, 0, 0, (), ())
    verdict = conclude([judge_trace(trace)])
    return JudgedCell(
        name, cell, None, overrides, Path("runs/demo/cells", name), no_questions, result, verdict, tracer=result
    )


def refused(reason="it needs a GPU", **axes):
    result = Result("unsupported", reason)
    return replace(traced(**axes), result=result, tracer=result, verdict=Verdict("unsupported", reason))


def deployed_run():
    """Prefill and decode servers, with graphs. Where the prefill server has one worker, rank 1 reads wrongly."""
    cells = []
    for prefill_tp in (1, 2):
        places = [("decode", 0), ("decode", 1), *(("prefill", rank) for rank in range(prefill_tp))]
        counts = tuple(Activity(graph_replays=40, role=role, rank=rank) for role, rank in places)
        activity = Activity(
            graph_replays=40,
            external_hit_tokens=900,
            transferred_bytes=3 * 2**20,
            stand_ins=("a copy for the swap",),
            workers=counts,
        )
        wrong = WRONG_STEPS | {"fault": replace(WRONG_STEPS["fault"], ranks=(1,))} if prefill_tp == 1 else {}
        made = traced(activity, tp=2, cuda_graphs="full", kv_connector="NixlConnector", **wrong)
        used = made.result.evidence.geometry
        first, *peers = (replace(used, role=role, rank=rank, layer_indices=(0, 1)) for role, rank in places)
        result = replace(made.result, evidence=Evidence(replace(first, peers=tuple(peers))))
        cell = replace(made.cell, prefill=replace(made.cell, tp=1)) if prefill_tp == 1 else made.cell
        cells.append(replace(made, id=f"pair-{prefill_tp}", cell=cell, result=result, tracer=result))
    return run_of(*cells)


def eighteen_cells():
    grid = product(("sdpa", "paged", "TRITON_ATTN"), (16, 48, 128), ("none", "align"))
    *sound, last = [{"backend": name, "block_size": size, "padding": padding} for name, size, padding in grid]
    return run_of(*(traced(**axes) for axes in sound), traced(**last, **WRONG_STEPS))
