"""A diagnosis with a tracer, from start to end: check, reduce, experiment, rank."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from harness.cases.reduce import Rounds, alone, ending_at, with_other_tokens
from harness.core.trace import Trace
from harness.diagnose.search.needs import Edit, Experiment, Outcome, Profile, needed, run_experiments
from harness.diagnose.search.rank import Suspect, fitting_kinds
from harness.diagnose.search.tracer_reduce import guess_on_used_engine, reduce_on_fresh_engines
from harness.diagnose.search.tracer_signs import signs_of
from harness.diagnose.search.tracer_trials import Check, Sighting, Symptom, TracerLab, check
from harness.diagnose.search.trials import Setup
from harness.tracer import conditions as c
from harness.util.text import count

USED_ENGINE_SHARE = 0.25  # Of the time for reducing.
PLAYS_OF_A_BATCH = 3  # Which requests meet in a step depends on timing.
MAX_DECODED_TOKENS = 512


@dataclass(frozen=True)
class TracerDiagnosis:
    """`trace` is of the whole check. Unless it is `repeatable`, the failure did not come again, and has no needs."""

    trace: Trace
    smallest: Sighting
    experiments: tuple[Experiment, ...]
    signs: frozenset[str]
    suspects: tuple[Suspect, ...]
    minimal: bool
    repeatable: bool


def plays_of(rounds: Rounds) -> int:
    """How often these rounds have to pass before their failure counts as gone."""
    is_timed = any(len(each.requests) > 1 or each.preempt_after for each in rounds)
    return PLAYS_OF_A_BATCH if is_timed else 1


def _profile(whole: Check, smallest: Sighting) -> Profile:
    geometry = smallest.server.geometry
    requests = [request for each in smallest.rounds for request in each.requests]
    prompt_tokens = tuple(len(request.prompt) for request in requests)
    fault = whole.trace.fault
    right_up_to = smallest.position
    phase = None
    if smallest.symptom is Symptom.CRASH and smallest.answer:
        phase = "decode"
    if smallest.symptom is Symptom.WRONG and fault:
        right_up_to = min(right_up_to, fault.contexts[0] - 1)
        phase = fault.phase if fault.phase in ("prefill", "decode") else None
    only_in_last_block = fault is not None and c.LAST_BLOCK in fault.conditions
    return Profile(
        setup=smallest.server.setup,
        geometry=geometry,
        prompt_tokens=prompt_tokens,
        longest_sequence=max(len(request.prompt) + request.max_tokens for request in requests),
        together=any(len(each.requests) > 1 for each in smallest.rounds),
        preempted=any(each.preempt_after for each in smallest.rounds),
        # The steps of a round that crashes are lost.
        chunked=c.LATER_CHUNK in smallest.conditions or max(prompt_tokens) > (geometry.chunk_tokens or 2**30),
        cache_hit=c.AFTER_HIT in smallest.conditions or (smallest.symptom is Symptom.CRASH and len(requests) > 1),
        recycled=len(requests) > 1 and not only_in_last_block and _is_on_recycled_blocks(smallest),
        half_of_pool=2 * smallest.highest_block >= (geometry.blocks or 1),
        right_up_to=right_up_to,
        only_phase=phase,
        narrowest_batch=min(whole.wrong_widths, default=len(smallest.rounds[-1].requests)),
    )


def _is_on_recycled_blocks(smallest: Sighting) -> bool:
    pieces = smallest.served.pieces
    return not pieces or c.RECYCLED in pieces[-1].conditions


def _in_other_phase(smallest: Sighting, profile: Profile) -> Rounds:
    context = smallest.position + 1
    if profile.only_phase == "decode":
        return with_other_tokens(replace(smallest.request, echo=True), max(context, 2), 1)
    prompt_tokens = max(profile.right_up_to, 1)
    steps = max(context - prompt_tokens + 1, 2)
    return with_other_tokens(smallest.request, prompt_tokens, steps) if steps <= MAX_DECODED_TOKENS else ()


def _edited(smallest: Sighting, profile: Profile, edit: Edit) -> Rounds:
    if edit is Edit.ALONE:
        return alone(smallest.request, smallest.rounds[-1].preempt_after)
    if edit is Edit.NO_PREEMPTION:
        return tuple(replace(each, preempt_after=None) for each in smallest.rounds)
    if edit is Edit.SHORTER:
        return ending_at(smallest.request, profile.right_up_to)
    if edit is Edit.OTHER_PHASE:
        return _in_other_phase(smallest, profile)
    return smallest.rounds


def _rerun(lab: TracerLab, smallest: Sighting, profile: Profile, setup: Setup, edit: Edit) -> Outcome | None:
    rounds = _edited(smallest, profile, edit)
    # A second play would find the pool used.
    plays = 1 if edit is Edit.ALONE else plays_of(rounds)
    witness = lab.witness(setup, rounds, smallest.symptom, plays) if rounds else None
    if witness is None:
        return None
    fails = smallest.symptom in witness.sightings
    if not fails and (witness.sightings or witness.failed_requests):
        return None
    return Outcome(fails, witness.server.geometry, witness.chunked)


def _smallest_that_repeats(lab: TracerLab, stages: list[Sighting]) -> Sighting | None:
    """A reduction may end at a case that failed only by luck of timing. Larger stages then take its place."""
    distinct = {(stage.server.setup, stage.rounds): stage for stage in stages}
    for stage in reversed(distinct.values()):
        witness = lab.witness(stage.server.setup, stage.rounds, stage.symptom, plays_of(stage.rounds))
        if witness and stage.symptom in witness.sightings:
            return stage
    return None


def investigate_tracer(
    lab: TracerLab, settings: int, seed: int, known: Rounds, say: Callable[[str], None]
) -> TracerDiagnosis | Trace:
    """The check's trace if nothing went wrong. Raises NoEngine if the first engine does not start."""
    say("Checking the tracer on a fresh engine")
    with lab.start(Setup(tuple(range(settings)))) as server:
        whole = check(server, seed, known)
        first = whole.first
        if first is None:
            return whole.trace
        say(f"Reproduced within {count(first.requests, 'request')}: {first.symptom}. Reducing.")
        lab.restart_clock()
        guess = guess_on_used_engine(first, USED_ENGINE_SHARE * lab.budget_s)

    shortest_context = whole.trace.fault.contexts[0] if whole.trace.fault else first.position + 1
    stages = reduce_on_fresh_engines(lab, first, guess, shortest_context, say)
    minimal = not lab.cut_short

    say(f"Trying the smallest case again: {count(stages[-1].requests, 'request')}")
    lab.restart_clock()
    smallest = _smallest_that_repeats(lab, stages)
    if smallest is None:
        signs = frozenset(signs_of(whole, first, set()))
        return TracerDiagnosis(whole.trace, first, (), signs, (), minimal=False, repeatable=False)

    profile = _profile(whole, smallest)
    experiments = run_experiments(profile, partial(_rerun, lab, smallest, profile), say)
    signs = frozenset(signs_of(whole, smallest, needed(experiments)))
    suspects: tuple[Suspect, ...] = ()
    if smallest.symptom is not Symptom.CRASH:  # Every known kind is silent.
        suspects = fitting_kinds(needed(experiments) | signs, traced=True)
    minimal &= smallest.rounds == stages[-1].rounds
    return TracerDiagnosis(whole.trace, smallest, experiments, signs, suspects, minimal, repeatable=True)
