"""Defines the figures that history follows, and how far each has to move to count."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import numpy as np

from harness.history.steps import Sensitivity
from harness.report.tracer import error_in_words
from harness.store.figures import Figures
from harness.util.text import number, percent
from harness.verdict.divergence import MAX_RATIO_TO_FLOOR
from harness.verdict.floor import RESOLUTION_NATS
from harness.verdict.records import Rules

FLIP_RATE = 0.04  # The share of answers that a healthy change of rounding flips.
SIGMAS = 3.5
MIN_QUESTIONS_LOST = 3
MIN_ACCURACY_STEP = 0.01
USUAL_TIMING_NOISE = 0.04
USUAL_DIVERGENCE_NOISE = 0.2
HEALTHY_TRACER_ERROR = 0.25  # Of the bound.
MATERIAL_TRACER_RATIO = 2

Scale = Callable[[np.ndarray, list[Figures], Rules], tuple[np.ndarray, Sensitivity]]


@dataclass(frozen=True)
class Metric:
    key: str  # A field of Figures.
    title: str
    show: Callable[[float], str]
    scale: Scale  # On it, higher is worse.
    confirm_runs: int = 2  # The newest level needs so many runs to count.
    least_span: float = math.log(1.5)  # Of its chart's axis.
    least: float = RESOLUTION_NATS / 1e3  # The smallest value on a logarithmic axis.


def _accuracy(values: np.ndarray, figures: list[Figures], rules: Rules) -> tuple[np.ndarray, Sensitivity]:
    """A new build flips some answers for good, so even a constant score has to move by more than that."""
    asked = np.array([max(run.questions, 1) for run in figures])

    def smallest_step(questions: float) -> float:
        noise = math.sqrt(FLIP_RATE / questions)
        return max(SIGMAS * noise, (MIN_QUESTIONS_LOST - 0.5) / questions, MIN_ACCURACY_STEP)

    def between(left: np.ndarray, right: np.ndarray) -> float:
        """Question sets of different sizes ask different questions, so their scores differ as two samples do."""
        fewer, more = sorted(float(np.median(asked[side])) for side in (left, right))
        return max(smallest_step(fewer), SIGMAS * 0.5 * math.sqrt(1 / fewer - 1 / more))

    usual_noise = math.sqrt(FLIP_RATE / np.median(asked))
    return -values, Sensitivity(smallest_step(float(asked.max())), usual_noise, min_runs=1, between=between)


def _divergence(values: np.ndarray, figures: list[Figures], rules: Rules) -> tuple[np.ndarray, Sensitivity]:
    """Whatever lies below the noise floor is healthy, so it is all one value."""
    floor = median([run.floor_nats for run in figures if run.floor_nats is not None] or [0])
    scaled = np.log(np.maximum(values, floor) + RESOLUTION_NATS)
    return scaled, Sensitivity(math.log(MAX_RATIO_TO_FLOOR), USUAL_DIVERGENCE_NOISE)


def _tracer_error(values: np.ndarray, figures: list[Figures], rules: Rules) -> tuple[np.ndarray, Sensitivity]:
    """Any new kernel rounds otherwise, so errors far below the bound are all one value."""
    scaled = np.log(np.maximum(values, HEALTHY_TRACER_ERROR))
    return scaled, Sensitivity(math.log(MATERIAL_TRACER_RATIO), USUAL_DIVERGENCE_NOISE)


def _slowness(sign: int) -> Scale:
    def scale(values: np.ndarray, figures: list[Figures], rules: Rules) -> tuple[np.ndarray, Sensitivity]:
        material = math.log1p(max(rules.speed_margin_percent, 1) / 100)
        return sign * np.log(np.maximum(values, 1e-9)), Sensitivity(material, USUAL_TIMING_NOISE)

    return scale


def _show_tracer_error(times_bound: float) -> str:
    return error_in_words(times_bound) + (" of the bound" if times_bound <= 1 else " the bound")


ACCURACY = Metric("accuracy", "accuracy", percent, _accuracy, confirm_runs=1, least_span=0.1)
METRICS = (  # Those of a real model.
    ACCURACY,
    Metric("divergence_nats", "divergence", "{:.2g} nats".format, _divergence, least_span=math.log(10)),
    Metric("ttft_p50_ms", "TTFT", lambda ms: f"{number(ms)} ms", _slowness(1)),
    Metric("output_tokens_per_s", "throughput", lambda rate: f"{number(rate)} tok/s", _slowness(-1)),
)
TRACER_ERROR = Metric("tracer_times_bound", "tracer error", _show_tracer_error, _tracer_error, least=0.01)
ALL_METRICS = (*METRICS, TRACER_ERROR)
