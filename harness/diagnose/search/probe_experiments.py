"""The experiments of needs.py, for a failure of probes or questions."""

from dataclasses import replace

from harness.client.http import Client
from harness.core.evidence import Geometry, Probe, ProbeBatch
from harness.diagnose.search.needs import Edit, Outcome, Profile
from harness.diagnose.search.reduce import words_of
from harness.diagnose.search.trials import Failure, Lab, Script, Setup, only
from harness.evals.probes import send_wave
from harness.util.files import digest

PLAYS_OF_A_BATCH = 2  # Which requests meet in a step depends on timing.


def profile_of(failure: Failure) -> Profile:
    completions = [completion for result in failure.results for completion in result.completions]
    counters = failure.results[-1].counters
    return Profile(
        setup=failure.setup,
        geometry=failure.geometry,
        prompt_tokens=tuple(completion.prompt_tokens for completion in completions),
        longest_sequence=max(completion.prompt_tokens + completion.output_tokens for completion in completions),
        together=any(len(batch.probes) > 1 for batch in failure.script),
        preempted=any(batch.preempt for batch in failure.script),
        chunked=bool(counters.get("later_chunks")),
        cache_hit=bool(counters.get("cached_tokens")),
        recycled=bool(counters.get("recycled_blocks")),
        half_of_pool=2 * counters.get("highest_filled_block", 0) >= (failure.geometry.blocks or 1),
        right_up_to=failure.context_tokens(failure.victim) - 1,
        only_phase="decode" if failure.wrong[failure.victim] else None,
    )


def _edited(failure: Failure, edit: Edit) -> Script:
    probe = failure.probe
    step = failure.wrong[failure.victim]
    if edit is Edit.ALONE:
        return (only(failure.script[-1], failure.victim),)
    if edit is Edit.NO_PREEMPTION:
        return tuple(replace(batch, preempt=False) for batch in failure.script)
    if edit is Edit.SHORTER:
        if shorter_prompt := "".join(words_of(probe)[:-1]):
            probe = replace(probe, prompt=shorter_prompt, max_tokens=step + 1)
        else:
            probe = replace(probe, max_tokens=step)
        return (ProbeBatch("shorter", (probe,)),)
    if edit is Edit.OTHER_PHASE:
        answered = "".join(each.token for each in failure.completion.steps[:step])
        return (ProbeBatch("prefilled", (replace(probe, prompt=probe.prompt + answered, max_tokens=1),)),)
    return failure.script


def rerun(lab: Lab, failure: Failure, setup: Setup, edit: Edit) -> Outcome | None:
    judge = lab.judging(setup)
    if judge is None or not lab.has_time():
        return None
    script = _edited(failure, edit)

    def unanswered() -> list[Probe]:
        scored = [probe for batch in script for probe in batch.probes if probe.scored]
        return [probe for probe in scored if digest(probe.prompt) not in judge.yardstick.expected]

    if unanswered():
        judge.learn(unanswered())
    if unanswered():
        return None

    async def work(client: Client, geometry: Geometry) -> Outcome | None:
        is_timed = len(script) == 1 and (len(script[0].probes) > 1 or script[0].preempt)
        for batch in script * (PLAYS_OF_A_BATCH if is_timed else 1):
            if is_timed:
                await client.reset_prefix_cache()
            result = await send_wave(client, batch)
            chunked = bool(result.counters.get("later_chunks"))
            if judge.wrong_steps(result):
                return Outcome(True, geometry, chunked)
            if any(completion.failure for completion in result.completions):
                return None
        # As a prompt, the answer's text may come to fewer tokens.
        if edit is Edit.OTHER_PHASE and result.completions[0].prompt_tokens < failure.context_tokens(failure.victim):
            return None
        return Outcome(False, geometry, chunked)

    return lab.on(lab.rerun(setup), work)
