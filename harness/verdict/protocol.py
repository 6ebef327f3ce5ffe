"""Checks that two runs asked their questions alike, and that a cell answered all of them."""

from harness.core.evidence import PROTOCOL_OPTIONS, Evidence, QuestionSet

PROTOCOL = ("shots", "shared_shots", "min_tokens", "max_tokens")


def protocol_differences(old: QuestionSet, new: QuestionSet) -> list[str]:
    """Lists the reasons why the answers to two question sets cannot be paired."""
    differences = []
    for name in (*PROTOCOL, *PROTOCOL_OPTIONS):
        if getattr(old, name) != getattr(new, name):
            differences.append(f"{name} ({getattr(old, name)} and {getattr(new, name)})")
    if set(old.stop) != set(new.stop):
        differences.append(f"stop strings ({list(old.stop)} and {list(new.stop)})")
    targets = {(question.id, question.prompt): question.target for question in old.questions}
    for question in new.questions:
        if targets.get((question.id, question.prompt), question.target) != question.target:
            differences.append(f"the target of question {question.id}")
            break
    return differences


def had_another_limit(evidence: Evidence, question_set: QuestionSet) -> bool:
    """Tells whether these answers show that they were generated under another `max_tokens`."""
    for sample in evidence.samples:
        tokens = sample.completion.output_tokens
        if tokens > question_set.max_tokens or (
            sample.completion.finish_reason == "length" and 0 < tokens < question_set.max_tokens
        ):
            return True
    return False


def missing_part(evidence: Evidence, question_set: QuestionSet, baseline: Evidence) -> str | None:
    """Says what a finished cell lacks of its run's questions and of its baseline's probes."""
    answered = {(sample.id, sample.prompt_hash) for sample in evidence.samples if sample.correct}
    if len(answered) < len(question_set.questions):
        return f"only {len(answered)} of the {len(question_set.questions)} questions have a scored answer"
    if not answered.issuperset((sample.id, sample.prompt_hash) for sample in baseline.samples):
        return "it did not answer the same prompts as its baseline"
    for sample, reference in zip(evidence.samples, baseline.samples, strict=False):
        if bool(sample.completion.steps) != bool(reference.completion.steps):
            return f"question {sample.id} has logprobs on one side only"
    for result in evidence.waves:
        for probe, answer in zip(result.wave.probes, result.completions, strict=False):
            if probe.scored and not answer.steps:
                return f"one of the probes '{result.wave.title}' has no logprobs"
    planned = [result.wave for result in baseline.waves if not result.wave.tour]
    sent = [result.wave for result in evidence.waves if not result.wave.tour]
    if sent != planned:
        return "it did not answer the same probes as its baseline"
    if evidence.conditions and not evidence.waves:
        return "its probes have no stored answers"
    return None
