from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from harness.core.evidence import (
    FLEXIBLE,
    STRICT,
    Completion,
    Evidence,
    Geometry,
    GroupGeometry,
    Sample,
    Step,
    TimedBatch,
    TimedRequest,
)
from harness.verdict.distance import distances
from harness.verdict.divergence import Watch
from harness.verdict.floor import measure_floor, unmeasured_floor
from harness.verdict.judge import compare
from harness.verdict.paired import drop_bound, paired_score
from harness.verdict.records import Rules

TOP = {"a": -0.5, "b": -1.5, "c": -4.0}


def scored(marks, strict=None):
    rows = enumerate(zip(marks, strict or marks, strict=True))
    return Evidence(samples=tuple(Sample(i, str(i), Completion("x"), {FLEXIBLE: f, STRICT: s}) for i, (f, s) in rows))


def marks(right, n):
    return [True] * right + [False] * (n - right)


def noisy(seed, noise=0.02, requests=24, dtype="bfloat16", offset=0.0):
    rng = np.random.default_rng(seed)

    def completion():
        return Completion(
            steps=tuple(Step("a", {t: v + rng.normal(offset, noise) for t, v in TOP.items()}) for _ in range(20))
        )

    samples = tuple(Sample(i, str(i), completion(), {FLEXIBLE: False}) for i in range(requests))
    return Evidence(Geometry(dtype=dtype, kv_cache_dtype="auto"), samples)


def with_answer(evidence, index, completion, **changes):
    samples = list(evidence.samples)
    samples[index] = replace(samples[index], completion=completion, **changes)
    return replace(evidence, samples=tuple(samples))


def judge(reference, cell, floor=None, gate_speed=False, **rules):
    return compare(
        "baseline", reference, cell, floor or unmeasured_floor(reference), Rules(**rules), gate_speed=gate_speed
    )


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        (marks(1100, 1319), marks(1100, 1319), "pass"),
        (marks(1100, 1319), marks(1080, 1319), "regression"),
        (marks(1080, 1319), marks(1100, 1319), "pass"),
        (marks(16, 20), marks(16, 20), "inconclusive"),
        (marks(26, 1319), marks(26, 1319), "inconclusive"),
        (marks(0, 1319), marks(0, 1319), "inconclusive"),
    ],
)
def test_accuracy_passes_only_with_power(before, after, status):
    found = judge(scored(before), scored(after))
    assert found.status == status
    assert "detectable" in found.reason


def test_either_filter_raises_the_alarm():
    assert judge(scored(marks(800, 1000)), scored(marks(800, 1000), strict=marks(700, 1000))).status == "regression"


def test_failed_requests_are_neither_wrong_nor_a_pass():
    healthy = broken = scored(marks(800, 1000))
    for index in range(50):
        broken = with_answer(broken, index, Completion(error="HTTP 500"), correct={})
    assert (judge(healthy, broken).status, judge(healthy, broken).scores[0].lost) == ("error", 0)
    assert judge(broken, healthy).status == "inconclusive"


def test_another_prompt_never_passes_on_accuracy():
    healthy = scored(marks(800, 1000))
    assert judge(healthy, with_answer(healthy, 0, Completion("x"), prompt_hash="other")).status == "inconclusive"


def test_the_test_is_mcnemars_and_the_bound_without_flips_is_exact():
    score = paired_score("f", [(True, False)] * 9 + [(False, True)] + [(True, True)] * 90, 1, Rules())
    assert score.p_value == pytest.approx(11 / 1024)
    assert score.drop_interval[0] < score.drop < score.drop_bound < score.drop_interval[1]
    assert drop_bound(0, 0, 100, 0.05) == pytest.approx(1 - 0.05**0.01)


@pytest.mark.parametrize(("n", "loss", "gain"), [(80, 0.04, 0.0), (200, 0.06, 0.02), (400, 0.14, 0.1)])
def test_the_bound_on_the_drop_covers(n, loss, gain):
    draws = np.random.default_rng(0).multinomial(n, [loss, gain, 1 - loss - gain], 2000).tolist()
    misses = sum(drop_bound(lost, gained, n, 0.05) < loss - gain for lost, gained, _ in draws)
    assert stats.binomtest(misses, len(draws), 0.05, alternative="greater").pvalue > 0.01


def test_more_cells_ask_for_more_evidence():
    pair = scored(marks(800, 1000)), scored(marks(791, 1000))
    assert [judge(*pair, comparisons=cells).status for cells in (1, 12)] == ["regression", "pass"]


def test_a_collapse_stops_early_and_the_verdict_agrees():
    reference, cell = scored([True, True, True, True, False] * 40), scored(marks(0, 200))
    watch = Watch(reference, unmeasured_floor(reference), Rules(comparisons=12))
    asked = next(count for count, sample in enumerate(cell.samples, 1) if watch(sample))
    found = judge(reference, Evidence(samples=cell.samples[:asked], stopped_early=True), comparisons=12)
    assert (asked <= 32, found.status, found.scores[0].called_after) == (True, "regression", asked)


def test_distance_ends_where_two_answers_part():
    first = Completion(steps=(Step("a", TOP),) * 3)
    second = Completion(steps=(Step("a", TOP), Step("c", {}), Step("a", {"z": 0.0})))
    assert distances(first, second) == [0.0, 1.75]


def test_a_token_that_left_the_list_counts_only_as_far_as_it_must_have_fallen():
    tops = ({"a": -0.8, "b": -1.5, "c": -4.0}, {"a": -0.5, "b": -1.5, "d": -4.6}, {"a": -0.5, "b": -1.5, "d": -3.0}, {})
    actual = Completion(steps=tuple(Step("a", top) for top in tops))
    assert distances(Completion(steps=(Step("a", TOP),) * 4), actual) == pytest.approx([0.1, 0.2, 0, 0])


def test_divergence_gives_a_weak_model_a_verdict_unless_accuracy_is_required():
    floor = measure_floor(noisy(0), noisy(1))
    found = judge(noisy(0), noisy(2), floor)
    assert (found.status, found.detectors, found.accuracy_tested) == ("pass", ("divergence",), False)
    assert "accuracy untested" in found.reason
    assert judge(noisy(0), noisy(2), floor, require_accuracy=True).status == "inconclusive"


def test_one_wild_request_and_a_small_shift_of_all_are_both_caught():
    floor = measure_floor(noisy(0), noisy(1))
    wild = with_answer(noisy(2), 5, Completion(steps=(Step("a", TOP), Step("c", {"c": -0.1, "a": -5.0}))))
    outlier = judge(noisy(0), wild, floor).divergence.outlier
    assert (outlier.request, outlier.step, outlier.tokens_seen) == ("question 5", 1, 102)
    shifted = judge(noisy(0), noisy(2, offset=0.06), floor)
    assert (shifted.status, shifted.divergence.outlier) == ("regression", None)


def test_without_a_floor_visible_noise_is_no_pass():
    assert judge(noisy(0), noisy(2)).status == "inconclusive"


def test_one_kernel_run_twice_is_no_floor():
    def on(backend):
        return replace(noisy(0), geometry=Geometry(groups=(GroupGeometry("FullAttentionSpec", 1, backend),)))

    assert [bool(measure_floor(on("A"), on(other)).peaks) for other in "AB"] == [False, True]


def test_a_broken_kernel_cannot_widen_the_floor():
    healthy, broken = noisy(0, 1e-6, dtype="float32"), noisy(1, 0.1, dtype="float32")
    assert judge(healthy, broken, measure_floor(healthy, broken)).status == "regression"


def test_nan_with_the_right_token_is_an_error():
    cell = with_answer(noisy(2), 0, Completion(steps=(Step("a", {}),), nan=True))
    assert judge(noisy(0), cell, measure_floor(noisy(0), noisy(1))).status == "error"


@pytest.mark.parametrize(
    ("seconds", "gate", "status"),
    [
        ([2.0, 2.01, 1.99, 2.0], True, "regression"),
        ([2.0, 2.01, 1.99, 2.0], False, "pass"),
        ([1.05, 1.051, 1.049, 1.05], True, "pass"),
        ([0.8, 3.0, 1.0, 2.5], True, "pass"),
    ],
)
def test_speed_gates_only_a_twin_beyond_margin_and_noise(seconds, gate, status):
    def timed(windows):
        batches = (TimedBatch(1, r, s, (TimedRequest(100 * s, 1000 * s, (), 32, 12),)) for r, s in enumerate(windows))
        return replace(scored(marks(800, 1000)), timings=tuple(batches))

    found = judge(timed([1.0, 1.01, 0.99, 1.0]), timed(seconds), gate_speed=gate)
    assert found.status == status
    assert all(change.interval[0] < change.slowdown < change.interval[1] for change in found.speed) and found.speed


def test_pieces_of_a_character_are_matched_by_id_and_not_by_label():
    first, second = (Completion(steps=(Step(t, TOP | {t: -0.1}),) * 2, token_ids=(7, 7)) for t in ("\ufffd", ""))
    assert distances(first, second) == [0.0, 0.0]


def test_a_likely_drop_in_score_is_no_pass_on_logprobs():
    def with_score(evidence, right):
        samples = (replace(sample, correct={FLEXIBLE: sample.id < right}) for sample in evidence.samples)
        return replace(evidence, samples=tuple(samples))

    comparison = judge(with_score(noisy(0), 12), with_score(noisy(2), 7), measure_floor(noisy(0), noisy(1)))
    assert comparison.divergence.within_bound
    assert (comparison.status, "probably fell" in comparison.reason) == ("inconclusive", True)


def parting(seed, rate, logged=20, garbage_from=None):
    """Answers of 60 tokens, of which `logged` have logprobs. Each token starts another text with this probability."""
    rng = np.random.default_rng(seed)
    top = {" aa": -0.70, " bb": -0.70001}

    def sample(index):
        start = min(rng.geometric(rate) - 1 if rate else 60, garbage_from or 60)
        tokens = [" aa"] * start + [" bb"] * (60 - start)
        steps = tuple(Step(token, top) for token in tokens[: logged if index < 16 else 0])
        return Sample(index, str(index), Completion("".join(tokens), steps, (), 9, 60, "length"), {FLEXIBLE: False})

    return Evidence(samples=tuple(map(sample, range(64))))


def test_garbage_past_the_stored_logprobs_is_caught_by_its_rate():
    assert judge(parting(0, 0), parting(1, 0, garbage_from=21)).detectors == ("text",)


@pytest.mark.parametrize("rate", [0.001, 0.01, 0.1])
def test_answers_that_part_at_near_ties_everywhere_raise_no_alarm(rate):
    texts = [judge(parting(0, 0), parting(seed, rate)).text for seed in range(100)]
    assert not any(text and text.alarm for text in texts)
    assert sum(bool(text and text.doubtful) for text in texts) <= 1


def test_a_filter_that_one_side_lacks_is_no_agreement():
    healthy = scored(marks(800, 1000))
    one_filter = replace(
        healthy, samples=tuple(replace(s, correct={STRICT: s.correct[STRICT]}) for s in healthy.samples)
    )
    assert [judge(healthy, one_filter).status, judge(one_filter, healthy).status] == ["inconclusive"] * 2


@pytest.mark.parametrize(("noise", "is_weak"), [(0.02, False), (0.6, True)])
def test_a_pass_says_when_the_bound_sits_at_its_ceiling(noise, is_weak):
    baseline, other, cell = (noisy(seed, noise) for seed in range(3))
    comparison = compare("baseline", baseline, cell, measure_floor(baseline, other), Rules())
    assert (comparison.status, "at its ceiling of 3 nats" in comparison.reason) == ("pass", is_weak)
