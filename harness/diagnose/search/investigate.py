"""A diagnosis with probes, from start to end: provoke, reduce, experiment, rank."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from harness.client.http import Client
from harness.core.evidence import Geometry
from harness.diagnose.search.locate import SIGNS, Location, locate, observe
from harness.diagnose.search.needs import Experiment, needed, needs_in_words, run_experiments
from harness.diagnose.search.probe_experiments import profile_of, rerun
from harness.diagnose.search.rank import Suspect, fitting_kinds
from harness.diagnose.search.reduce import reduce
from harness.diagnose.search.trials import Failure, Lab, Script, Setup
from harness.evals.probes import run_probes


@dataclass(frozen=True)
class Diagnosis:
    smallest: Failure
    needs: tuple[str, ...]
    location: Location
    suspects: tuple[Suspect, ...]
    minimal: bool
    experiments: tuple[Experiment, ...] = ()
    signs: frozenset[str] = frozenset()


def _provoke(lab: Lab, setup: Setup, probes: Script, questions: Script, max_tour_tokens: int) -> Failure | None:
    """Probes come first: they are shorter and sharper than questions."""

    async def work(client: Client, geometry: Geometry) -> Failure | None:
        results = await run_probes(
            client, probes, geometry, max_tour_tokens, lambda result: bool(lab.wrong_steps(result))
        )
        if results and (wrong := lab.wrong_steps(results[-1])):
            return Failure(setup, geometry, results, wrong)
        failure = await lab.play(client, setup, geometry, questions)
        return failure and replace(failure, results=results + failure.results)

    return lab.on(lab.rerun(setup), work)


def _signs(observed: set[str], needs: set[str]) -> frozenset[str]:
    """Where an experiment can say whether a sign matters, it counts only if it does."""
    signs = observed & SIGNS.keys() - {"same batch", "chunked"}
    if "long prompt" in needs:
        signs.add("chunked")
    if "cache hit" not in needs:
        signs.discard("parted prefix")
    return frozenset(signs)


def investigate(
    lab: Lab, settings: int, probes: Script, questions: Script, max_tour_tokens: int, say: Callable[[str], None]
) -> Diagnosis | None:
    """None if no request goes wrong on a fresh engine."""
    say("Reproducing the failure on a fresh engine")
    first = _provoke(lab, Setup(tuple(range(settings))), probes, questions, max_tour_tokens)
    if first is None:
        return None
    say(f"Reproduced within {first.requests} requests. Reducing.")
    isolated, smallest = reduce(lab, first, say)
    minimal = not lab.cut_short

    lab.restart_clock()
    experiments = run_experiments(profile_of(smallest), partial(rerun, lab, smallest), say)
    needs = needed(experiments)
    signs = _signs(observe(isolated, smallest), needs)
    suspects = fitting_kinds(needs | signs, traced=False)
    return Diagnosis(smallest, needs_in_words(experiments), locate(smallest), suspects, minimal, experiments, signs)
