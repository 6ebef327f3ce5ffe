"""A real model's acceptance length, against its twin's and against the threshold of vLLM's file."""

from dataclasses import replace

import pytest

from harness.analysis.judging import judge_run
from harness.core.evidence import Acceptance
from harness.store.records import Gate, Twin
from tests.analysis.stored import ENTRY, HEALTHY, store, swept


def accepting(steps, accepted):
    geometry = replace(HEALTHY.evidence.geometry, draft_tokens=3)
    evidence = replace(HEALTHY.evidence, geometry=geometry, acceptance=Acceptance(steps, accepted))
    return replace(HEALTHY, evidence=evidence)


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        ((20_000, 30_000), (30_000, 20_000), "regression"),
        ((20_000, 30_000), (0, 0), "regression"),
        ((20_000, 30_000), (21_000, 29_000), "pass"),  # Within the speed margin.
        ((20, 30), (30, 20), "pass"),  # So few steps differ by chance.
        ((30_000, 20_000), (20_000, 30_000), "pass"),
    ],
)
def test_a_shorter_acceptance_length_than_the_twins_is_a_regression(tmp_path, before, after, status):
    run = store(tmp_path, swept(accepting(*after), entry={"twin": Twin("earlier", True, True)}))
    run.reference("earlier").save(accepting(*before))
    verdict = judge_run(run).cells[1].verdict
    assert (verdict.status, "fell from 2.50" in verdict.reason) == (status, status == "regression")


@pytest.mark.parametrize(
    ("result", "status", "words"),
    [
        (accepting(100, 150), "pass", "acceptance length 2.50, needs 2.00"),
        (accepting(100, 50), "regression", "acceptance length 1.50, needs 2.00"),
        (HEALTHY, "pass", "min_acceptance_length not checked"),
    ],
)
def test_the_files_least_acceptance_length_is_held(tmp_path, result, status, words):
    gate = Gate("model.yaml", ENTRY.cell.model, {"strict-match": 0}, min_acceptance_length=2)
    cell = judge_run(store(tmp_path, swept(result), gate=gate)).cells[1]
    assert cell.verdict.status == status and words in cell.gate_verdict.reason
