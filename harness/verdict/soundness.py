"""Whether one engine's evidence can be used at all, before it is compared with anything."""

import re
from collections import Counter
from collections.abc import Iterable

from harness.core.evidence import Completion, Evidence, Step, letters
from harness.verdict.distance import Answer, all_answers, is_whole

MIN_GREEDY_LOGPROB = -50.0  # The likeliest of a million tokens has at least -14.
MAX_STOP_STRING_LETTERS = 64
MAX_FRAME_LETTERS = 64

# Labels that are not text: special tokens, bytes, and vLLM's `--return-tokens-as-token-ids`.
_NOT_TEXT = re.compile(r"\s*(<.+>|\[.+\]|bytes:.*|token_id:\d+)", re.DOTALL)


def is_special(token: str) -> bool:
    return not token or bool(_NOT_TEXT.fullmatch(token))


def _is_usable(step: Step) -> bool:
    if len(step.top) < 2 and (is_whole(step.token) or not step.top):
        return False
    return max(step.top.values()) > MIN_GREEDY_LOGPROB


def flaws(evidence: Evidence) -> list[str]:
    """Failed requests, and answers that cannot stand as evidence."""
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
    """A chat route's parser drops the tokens that frame a reply, such as the names of gpt-oss's channels."""
    text = letters(completion.generated)
    tokens = [step.token for step in completion.steps]
    if len(tokens) < completion.output_tokens:  # Only the first tokens are stored.
        stored = letters("".join(token for token in tokens if not is_special(token)))
        text = text[: max(len(stored) - MAX_FRAME_LETTERS, 0)]
    spelt = iter(letters("".join(tokens)))
    return all(letter in spelt for letter in text)


def spells_its_text(completion: Completion) -> bool:
    """Whether the tokens and the text tell the same story. The tokens may run on into a stop string."""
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


def first_misspelt(answers: Iterable[Answer]) -> str | None:
    """The label of the first answer whose text is not what its own tokens spell."""
    for answer in answers:
        if not spells_its_text(answer.completion):
            return answer.label
    return None
