"""A diagnosis from start to end: provoke, reduce, locate, rank."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from harness.core.evidence import Geometry
from harness.diagnose.search.locate import NEEDS, Location, locate, observe
from harness.diagnose.search.rank import Suspect, rank
from harness.diagnose.search.reduce import reduce
from harness.diagnose.search.trials import Failure, Lab, Script, Setup
from harness.measure.client import Client
from harness.measure.probes import run_probes


@dataclass(frozen=True)
class Diagnosis:
    smallest: Failure
    needs: tuple[str, ...]
    location: Location
    suspects: tuple[Suspect, ...]
    minimal: bool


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
    observed = observe(isolated, smallest)
    needs = tuple(phrase for name, phrase in NEEDS.items() if name in observed)
    return Diagnosis(smallest, needs, locate(smallest), rank(observed), minimal=not lab.cut_short)
