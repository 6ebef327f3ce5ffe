"""Asks a server a set of questions."""

import asyncio
from collections.abc import Callable

from harness.core.evidence import Completion, Question, QuestionSet, Sample
from harness.core.settings import AccuracySettings
from harness.measure.client import Client

Score = Callable[[Question, Completion], Sample]


async def take_exam(
    client: Client,
    exam: QuestionSet,
    score: Score,
    settings: AccuracySettings,
    should_stop: Callable[[Sample], bool],
) -> tuple[Sample, ...]:
    """Samples in the questions' order, up to the first that fails or makes `should_stop` true.

    Answers that finish early are held back: short ones would otherwise bias a stopped run.
    """
    slots = asyncio.Semaphore(settings.concurrency)

    async def ask(position: int, question: Question) -> Completion:
        async with slots:
            return await client.complete(
                question.prompt,
                exam.max_tokens,
                logprobs=position < settings.logprob_questions,
                stop=exam.stop,
                min_tokens=exam.min_tokens,
            )

    answers = [asyncio.create_task(ask(position, question)) for position, question in enumerate(exam.questions)]
    samples = []
    try:
        for question, answer in zip(exam.questions, answers, strict=True):
            samples.append(score(question, await answer))
            if samples[-1].completion.error or should_stop(samples[-1]):
                break
    finally:
        for answer in answers:
            answer.cancel()
        await asyncio.gather(*answers, return_exceptions=True)
    return tuple(samples)
