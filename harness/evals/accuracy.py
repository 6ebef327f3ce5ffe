"""Asks a server a set of questions."""

import asyncio
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from harness.client.http import Client, Messages
from harness.core.evidence import Completion, Question, QuestionSet, Sample
from harness.core.settings import AccuracySettings

Score = Callable[[Question, Completion], Sample]

# A request in which these have other values is not answered with the likeliest token at each step.
GREEDY = {"temperature": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "logit_bias": {}}


def is_greedy(sampling: Mapping[str, Any]) -> bool:
    return all(sampling.get(name, neutral) == neutral for name, neutral in GREEDY.items())


def prompt_of(question_set: QuestionSet, question: Question) -> tuple[str | Messages, dict[str, Any]]:
    """Returns the text or the messages, and the fields that say how to apply a chat template."""
    if not question_set.apply_chat_template:
        return question.prompt, {}
    messages = json.loads(question.prompt)
    fields: dict[str, Any] = {}
    if question_set.chat_template_args:
        fields["chat_template_kwargs"] = question_set.chat_template_args
    if (
        "reasoning_effort" in question_set.chat_template_args
    ):  # gpt-oss has no template in vLLM, and takes it from here.
        fields["reasoning_effort"] = question_set.chat_template_args["reasoning_effort"]
    if messages[-1]["role"] == "assistant":  # The task's gen_prefix.
        fields |= {"add_generation_prompt": False, "continue_final_message": True}
    return messages, fields


async def ask_questions(
    client: Client,
    question_set: QuestionSet,
    score: Score,
    settings: AccuracySettings,
    should_stop: Callable[[Sample], bool],
) -> tuple[Sample, ...]:
    """Returns samples in the questions' order, up to the first that fails or makes `should_stop` true.

    Answers that finish early are held back, since short ones would bias a stopped run.
    """
    slots = asyncio.Semaphore(settings.concurrency)

    async def ask(position: int, question: Question) -> Completion:
        generation = question_set.generation(question)
        greedy = is_greedy(generation.sampling)
        prompt, template_fields = prompt_of(question_set, question)
        async with slots:
            completion = await client.complete(
                prompt,
                generation.max_tokens,
                logprobs=greedy and position < settings.logprob_questions,
                stop=generation.stop,
                think_end_token=question_set.think_end_token,
                fields=template_fields | generation.sampling,
                min_tokens=question_set.min_tokens,
            )
        return replace(completion, sampled=not greedy)

    answers = [asyncio.create_task(ask(position, question)) for position, question in enumerate(question_set.questions)]
    samples = []
    try:
        for question, answer in zip(question_set.questions, answers, strict=True):
            samples.append(score(question, await answer))
            if samples[-1].completion.error or should_stop(samples[-1]):
                break
    finally:
        for answer in answers:
            answer.cancel()
        await asyncio.gather(*answers, return_exceptions=True)
    return tuple(samples)
