"""Answers a request's body from the oracle, with a sampler that shares no code with the judge."""

import re

import numpy as np

from harness.tracer.model.checkpoint import token_name


def tokens_of(text):
    return [int(number) for number in re.findall(r"_(\d+)", text)]


def prompt_of(body):
    prompt = body["messages"][0]["content"] if "messages" in body else body["prompt"]
    prompt = tokens_of(prompt) if isinstance(prompt, str) else list(prompt)
    return prompt[-body.get("truncate_prompt_tokens", len(prompt)) :]


def processed(body, logits, prompt, answer):
    logits = logits.copy()
    for token, bias in body.get("logit_bias", {}).items():
        logits[int(token)] += bias
    penalty = body.get("repetition_penalty", 1)
    for token in set(prompt + answer):
        logits[token] = logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
    for token in set(answer):
        logits[token] -= body.get("presence_penalty", 0) + body.get("frequency_penalty", 0) * answer.count(token)
    for word in map(tokens_of, body.get("bad_words", ())):
        if [*answer, word[-1]][-len(word) :] == word:
            logits[word[-1]] = -np.inf
    if len(answer) < body.get("min_tokens", 0):
        logits[list(body.get("stop_token_ids", ()))] = -np.inf
    allowed = body.get("allowed_token_ids")
    if "structured_outputs" in body:
        allowed = tokens_of(body["structured_outputs"]["regex"].split(")")[len(answer)])
    if allowed:
        logits[np.setdiff1d(np.arange(len(logits)), allowed)] = -np.inf
    return logits


def sample(body, logits, rng):
    if not body.get("temperature"):
        return int(logits.argmax())
    order = np.argsort(-logits)[: body.get("top_k")]
    weights = np.exp((logits[order] - logits.max()) / body["temperature"])
    weights[weights < body.get("min_p", 0)] = 0
    weights[np.cumsum(weights) - weights >= body.get("top_p", 1) * weights.sum()] = 0
    return int(rng.choice(order, p=weights / weights.sum()))


def choice_for(tracer, body, rng):
    def name(token):
        return token_name(tracer.spec.tag, int(token))

    prompt, answer, tops, ending = prompt_of(body), [], [], "length"
    count = body.get("top_logprobs", body.get("logprobs"))
    repeats = body.get("repetition_detection", {}).get("min_count", 10**6)
    while len(answer) < body["max_tokens"] and ending == "length":
        exact = tracer.exact(np.array(prompt + answer), np.array([len(prompt + answer) - 1]))
        logits = tracer.of_all_banks(exact, [0])[0][0]
        token = sample(body, processed(body, logits, prompt, answer), rng)
        if token in body.get("stop_token_ids", ()) or any(stop in name(token) for stop in body.get("stop", ())):
            ending = "stop"
            break
        answer.append(token)
        logprobs = logits if body.get("raw_logits") else logits - np.logaddexp.reduce(logits)
        listed = body.get("logprob_token_ids") or np.argsort(-logits)[: count or 0]
        tops.append({name(each): float(logprobs[each]) for each in (token, *listed)})
        if answer[-repeats:] == [token] * min(repeats, 1000):
            ending = "repetition"
    logprobs = None if count is None else {"tokens": list(map(name, answer)), "top_logprobs": tops}
    return {"text": " ".join(map(name, answer)), "logprobs": logprobs, "finish_reason": ending}


def choices_for(tracer, body, rng):
    if "seed" in body:
        rng = np.random.default_rng(body["seed"])
    choices = [choice_for(tracer, body, rng) for _ in range(body.get("n", 1))]
    if body.get("same_choices"):
        choices = choices[:1] * len(choices)
    return [choice | {"index": index} for index, choice in enumerate(choices)]
