"""Holds the tokens of a reply against the exact set that its request allows. A replay carries this file.

Each exact logit stands for a range, as wide as the bound. A token is wrong only if no logits within those ranges
would allow it, so a near tie may go either way.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from harness.core.trace import Options, TracerRequest
from harness.kinds.tokens import VOCABULARY_SIZE
from harness.tracer.model.adapter import adapted
from harness.tracer.model.errors import MIN_LISTED, Errors, Labels, Top, measure_errors
from harness.tracer.model.oracle import Tracer
from harness.tracer.model.precision import float16_sum_allowance
from harness.tracer.protocol import Choice, Reply, grammar_at

# Of the scores that the oracle computes for one echoed prompt. Past it, a sample of the positions is checked.
MAX_ECHO_SCORES = 4e8
IMPOSSIBLE_NATS = math.log(1e-11)  # A sample that is less likely than this was not drawn by chance.
TOP_P_SLACK = 0.01
LOGPROB_SLACK = 0.02  # As a share and in nats, for a server that rounds its logprobs.
TWINS = 6  # Of so many with one seed, near ties may part a few, but never all.
TWIN_TOKENS = 3
NAME_IN_TEXT = re.compile(r"t[0-9a-f]{4}_\d+")

Tokens = tuple[int, ...]


def echo_stride(tracer: Tracer, prompt_tokens: int) -> int:
    """Says that one in so many positions of an echo is checked. It is odd, so they fall on every slot."""
    scores = prompt_tokens**2 / 2 * sum(mixer.heads for mixer in tracer.mixers)
    return int(scores // MAX_ECHO_SCORES) | 1


def _logit_ranges(tracer: Tracer, prompt: Tokens, answer: Tokens) -> np.ndarray:
    """Returns the least and the greatest right logits at each step of an answer: [steps, 2, vocabulary]."""
    sequence = np.array(prompt + answer)
    positions = len(prompt) - 1 + np.arange(len(answer))
    exact = tracer.exact(sequence, positions)
    logits, scales = tracer.of_all_banks(exact, list(range(len(answer))))
    margins = tracer.bound * scales
    if tracer.spec.float16_sums:
        margins += float16_sum_allowance(tracer, sequence, positions, exact.banks).max(axis=1, keepdims=True)
    return np.stack([logits - margins, logits + margins], axis=1)


def _forbidden(request: TracerRequest, before: Tokens) -> np.ndarray:
    options = request.options
    allowed = grammar_at(request, len(before)) if options.structured_outputs else options.allowed_token_ids
    forbidden = np.full(VOCABULARY_SIZE, bool(allowed))
    forbidden[list(allowed)] = False
    for *start, last in options.bad_words:
        if not start or before[-len(start) :] == tuple(start):
            forbidden[last] = True
    if len(before) < options.min_tokens:
        forbidden[list(options.stop_token_ids)] = True
    return forbidden


def _processed(request: TracerRequest, before: Tokens, logits: np.ndarray) -> np.ndarray:
    """Applies biases, penalties and masks to one step's ranges. Each keeps the order of a range's two ends."""
    options = request.options
    logits = logits.copy()
    for token, bias in options.logit_bias:
        logits[:, token] += bias
    seen = list({*request.prompt, *before})
    logits[:, seen] *= options.repetition_penalty ** -np.sign(logits[:, seen])
    counts = np.bincount(np.array(before, int), minlength=VOCABULARY_SIZE)
    logits -= options.frequency_penalty * counts + options.presence_penalty * (counts > 0)
    logits[:, _forbidden(request, before)] = -np.inf
    return logits


def _why_not(options: Options, token: int, low: np.ndarray, high: np.ndarray) -> str | None:
    """Says why a step with these processed logits cannot have chosen this token."""
    if high[token] == -np.inf:
        return "its request forbids it"
    above = low > high[token]
    if options.use_beam_search:
        return "no beam goes on with so unlikely a token" if above.sum() >= options.n else None
    if not options.temperature:
        return "the request is greedy, and another token is likelier" if above.any() else None
    nats = (high[token] - low.max()) / options.temperature
    if nats < IMPOSSIBLE_NATS:
        return "it is too unlikely at this temperature"
    if options.top_k and above.sum() >= options.top_k:
        return "it is outside top_k"
    if options.min_p and nats < math.log(options.min_p):
        return "it is below min_p"
    weights = np.exp((np.where(above, low, high) - high.max()) / options.temperature)
    if weights[above].sum() > (options.top_p + TOP_P_SLACK) * weights.sum():
        return "it is outside top_p"
    return None


def _chance_nats(options: Options, tokens: np.ndarray | list[int], low: np.ndarray, high: np.ndarray) -> float:
    """Bounds from above the chance that a step samples one of these tokens."""
    if not options.temperature or options.top_k or options.min_p or options.top_p < 1:
        return 0.0
    chance = np.logaddexp.reduce(high[tokens] / options.temperature) - np.logaddexp.reduce(low / options.temperature)
    return min(float(chance), 0.0)


def _has_wrong_logprob(options: Options, top: Top, labels: Labels, low: np.ndarray, high: np.ndarray) -> bool:
    """Checks logprobs that are too few to be held against each other."""
    listed = {labels[label]: logprob for label, logprob in (top or {}).items()}
    for token, logprob in listed.items():
        least = (low[token] - np.logaddexp.reduce(high)) * (1 + LOGPROB_SLACK) - LOGPROB_SLACK
        most = (high[token] - np.logaddexp.reduce(low)) * (1 - LOGPROB_SLACK) + LOGPROB_SLACK
        if logprob is None or not least <= logprob <= most:
            return True
    return not listed.keys() >= set(options.logprob_token_ids)


def _stops(options: Options, answer: Tokens) -> bool:
    """Says whether an answer has to end with its last token. A stop string matches the start of a longer name too."""
    last = answer[-1]
    if last in options.stop_token_ids:
        return True
    return len(answer) > options.min_tokens and str(last).startswith(tuple(map(str, options.stop)))


def _repeats(options: Options, answer: Tokens) -> bool:
    count = options.repetition_detection
    return bool(count) and answer[-count:] == answer[-1:] * count


class _ChoiceCheck:
    """Judges one choice of a reply. `copies` counts the choices that have the very same text."""

    def __init__(self, tracer: Tracer, labels: Labels, reply: Reply, choice: Choice, copies: int) -> None:
        self.tracer = tracer
        self.labels = labels
        self.request = reply.request
        self.options = reply.request.options
        self.choice = choice
        self.echoed = reply.echoed
        self.copies = copies
        self.answer = self._read_answer()

    def _read_answer(self) -> Tokens:
        choice = self.choice
        if self.options.asks_for_logprobs:
            return tuple(self.labels[str(label)] for label in choice.labels[self.echoed :])
        answer = tuple(self.labels[name] for name in NAME_IN_TEXT.findall(choice.text))
        if choice.finish_reason is None:  # Its last name may have been cut short.
            return answer[:-1]
        if choice.finish_reason == "stop" and self.options.may_stop:
            return (*answer, self._hidden_stop(answer))
        return answer

    def _hidden_stop(self, before: Tokens) -> int:
        """Returns the likeliest token that would have ended the answer. The text leaves that token out."""
        _, high = _processed(self.request, before, _logit_ranges(self.tracer, self.request.prompt, (*before, 0))[-1])
        stops = [token for token in range(VOCABULARY_SIZE) if _stops(self.options, (*before, token))]
        return max(stops, key=high.__getitem__, default=0)

    def _wrong_ending(self, answer: Tokens) -> str | None:
        """Says why the answer must not have gone on, or ended, after these of its tokens."""
        ending = self.choice.finish_reason if len(answer) == len(self.answer) else None
        if _stops(self.options, answer):
            return None if ending == "stop" else "the answer should have stopped at it"
        if _repeats(self.options, answer):
            return None if len(answer) == len(self.answer) else "the answer should have ended as repetitive"
        return None if ending in (None, "length") else "the answer ended at it without cause"

    def wrong_steps(self) -> Iterator[tuple[int, str]]:
        options = self.options
        if options.is_judged_by_logprobs:
            return
        nats_of_greedy = nats_of_answer = 0.0
        for step, ranges in enumerate(_logit_ranges(self.tracer, self.request.prompt, self.answer)):
            token = self.answer[step]
            low, high = _processed(self.request, self.answer[:step], ranges)
            if why := _why_not(options, token, low, high) or self._wrong_ending(self.answer[: step + 1]):
                yield step, why
                continue
            is_sparse = options.asks_for_logprobs and not options.has_top_logprobs
            if is_sparse and _has_wrong_logprob(options, self.choice.tops[step], self.labels, *ranges):
                yield step, "its logprobs are wrong"
            likeliest = np.flatnonzero(high >= low.max())
            nats_of_greedy += _chance_nats(options, likeliest, low, high) if token in likeliest else math.inf
            nats_of_answer += _chance_nats(options, [token], low, high)
        if nats_of_greedy < IMPOSSIBLE_NATS:
            yield len(self.answer) - 1, "the request samples, and yet every token was the likeliest"
        elif (self.copies - 1) * nats_of_answer < IMPOSSIBLE_NATS or (self.copies > 1 and options.use_beam_search):
            yield len(self.answer) - 1, f"{self.copies} choices are the same"

    def errors(self) -> Errors:
        prompt = self.request.prompt
        tops: dict[int, Top] = dict.fromkeys(range(len(prompt) - 1, len(prompt) - 1 + len(self.answer)))
        if self.options.has_top_logprobs:
            tops = dict(enumerate(self.choice.tops[self.echoed :], len(prompt) - 1))
        # The first entry of an echo is the first token's own, which follows nothing.
        for position in range(0, self.echoed - 1, echo_stride(self.tracer, len(prompt))):
            tops[position] = self.choice.tops[position + 1]
        min_listed = MIN_LISTED if self.options.has_top_logprobs else 0
        is_greedy = self.options.is_judged_by_logprobs
        errors = measure_errors(
            self.tracer, self.labels, prompt + self.answer, len(prompt), tops, is_greedy, min_listed
        )
        for step, why in self.wrong_steps():
            errors = with_wrong_token(errors, step, why)
        return errors


def with_wrong_token(errors: Errors, step: int, why: str) -> Errors:
    position = errors.prompt_tokens - 1 + step
    finding = f"token {step + 1} of an answer is wrong: {why}"
    gross = errors.gross | (errors.positions == position)
    return replace(errors, gross=gross, wrong_token=errors.wrong_token or finding)


def judge_reply(tracer: Tracer, labels: Labels, reply: Reply) -> Errors | None:
    """Returns the errors of the first wrong choice, or else of the first. It may raise UnusableAnswer."""
    tracer = adapted(tracer, reply.request.adapter)
    texts = [choice.text for choice in reply.choices.values()]
    judged = []
    for _, choice in sorted(reply.choices.items()):
        check = _ChoiceCheck(tracer, labels, reply, choice, texts.count(choice.text))
        if check.answer:
            judged.append(check.errors())
    return max(judged, key=lambda errors: errors.by_step.max() > tracer.bound, default=None)


def with_seeds_judged(requests: Sequence[TracerRequest], judged: Sequence[Errors | None]) -> list[Errors | None]:
    """Marks the last of a round's requests that differ in nothing, have a seed, and yet all begin differently."""
    judged = list(judged)
    beginnings: dict[TracerRequest, list[Tokens]] = defaultdict(list)
    for index, (request, errors) in enumerate(zip(requests, judged, strict=True)):
        if request.options.seed is None or errors is None:
            continue
        twins = beginnings[request]
        twins.append(errors.answer[:TWIN_TOKENS])
        if len(set(twins)) >= TWINS - 1 and len(twins) == TWINS:
            judged[index] = with_wrong_token(errors, 0, f"{TWINS} requests with one seed got different answers")
    return judged
