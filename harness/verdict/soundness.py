"""Checks that an engine's evidence is whole and usable, and that it can be compared with another's."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice

from harness.core.evidence import PROTOCOL_OPTIONS, Completion, Evidence, QuestionSet, Step, letters
from harness.verdict.distance import Reply, all_answers, is_whole
from harness.verdict.labels import clashing_labels, same_prompt

MIN_GREEDY_LOGPROB = -50.0  # The likeliest of a million tokens has at least -14.
MAX_STOP_STRING_LETTERS = 64
MAX_FRAME_LETTERS = 64
INSPECTED_ANSWERS = 100  # A server labels all of its answers alike.

# Labels that are not text: special tokens, bytes, and vLLM's `--return-tokens-as-token-ids`.
_NOT_TEXT = re.compile(r"\s*(<.+>|\[.+\]|bytes:.*|token_id:\d+)", re.DOTALL)

PROTOCOL = ("shots", "shared_shots", "min_tokens", "max_tokens")


def is_special(token: str) -> bool:
    return not token or bool(_NOT_TEXT.fullmatch(token))


def _is_usable(step: Step) -> bool:
    if len(step.top) < 2 and (is_whole(step.token) or not step.top):
        return False
    return max(step.top.values()) > MIN_GREEDY_LOGPROB


def flaws(evidence: Evidence) -> list[str]:
    """Lists failed requests, and answers that cannot stand as evidence."""
    problems = list(evidence.failures)
    for question, times in Counter(sample.id for sample in evidence.samples).items():
        if times > 1:
            problems.append(f"question {question} was answered {times} times")
    for result in evidence.waves:
        if len(result.completions) != len(result.wave.probes):
            problems.append(f"the probes '{result.wave.title}' do not have one answer each")
    for answer in all_answers(evidence):
        completion = answer.completion
        if completion.error or completion.nan:
            continue
        if not all(map(_is_usable, completion.steps)):
            problems.append(f"{answer.label} has no usable top logprobs")
    return problems


def _spells_a_parsed_reply(completion: Completion) -> bool:
    """Allows for a chat parser, which drops framing tokens such as the names of gpt-oss's channels."""
    text = letters(completion.generated)
    tokens = [step.token for step in completion.steps]
    if len(tokens) < completion.output_tokens:  # Only the first tokens are stored.
        stored = letters("".join(token for token in tokens if not is_special(token)))
        text = text[: max(len(stored) - MAX_FRAME_LETTERS, 0)]
    spelt = iter(letters("".join(tokens)))
    return all(letter in spelt for letter in text)


def spells_its_text(completion: Completion) -> bool:
    """Tells whether the tokens spell the text. They may run on into a stop string."""
    if not completion.steps or completion.finish_reason is None:
        return True
    tokens = [step.token for step in completion.steps]
    joined = "".join(tokens)
    only_first_stored = len(tokens) < completion.output_tokens
    if joined == completion.generated or tokens[0].startswith("token_id:"):
        return True
    if only_first_stored and completion.generated.startswith(joined):
        return True
    if completion.chat:
        return _spells_a_parsed_reply(completion)
    text = letters(completion.generated)
    spelt = ""
    for token in tokens:
        piece = letters(token)
        if text.startswith(piece, len(spelt)) or not is_special(token):
            spelt += piece
    if len(spelt) > len(text):
        cut_at_stop = completion.finish_reason == "stop" and len(spelt) - len(text) <= MAX_STOP_STRING_LETTERS
        return cut_at_stop and spelt.startswith(text)
    if only_first_stored:
        return text.startswith(spelt)
    return text == spelt


def first_misspelt(answers: Iterable[Reply]) -> str | None:
    """Returns the label of the first answer whose text is not what its own tokens spell."""
    for answer in answers:
        if not spells_its_text(answer.completion):
            return answer.label
    return None


def unmatched_labels(expected: Mapping[str, Completion], answers: Iterable[Reply]) -> str | None:
    """Says why these answers' tokens cannot be matched with those `expected` for each prompt hash."""
    for answer in islice(answers, INSPECTED_ANSWERS):
        reference = expected.get(answer.prompt_hash)
        if reference and (clash := clashing_labels(reference, answer.completion)):
            labels = f"{clash[0][:40]!r} and {clash[1][:40]!r}"
            return f"the labels of the two sides' tokens differ ({labels}), so no logprob can be matched"
    return None


def other_prompts(expected: Mapping[str, Completion], cell: Evidence) -> str | None:
    """Says so if the two servers made different prompts of the same chats."""
    differing = 0
    for sample in cell.samples:
        reference = expected.get(sample.prompt_hash)
        if reference and not same_prompt(reference, sample.completion):
            differing += 1
    if not differing:
        return None
    return (
        f"the chat templates made different prompts of {differing} questions, "
        "as one with the day's date does, so only their scores can be compared"
    )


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
