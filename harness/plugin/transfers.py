"""Counts a connector's failed loads, and keeps chosen loads in transit until their requests are cancelled."""

from typing import Any


class LoadWatch:
    """Sits between a worker's connector and the scheduler, to which it makes a chosen load look slow.

    Without that, a load on one machine would be over before a client could hang up.
    """

    def __init__(self, connector: Any, counts: dict[str, int]) -> None:
        self.counts = counts
        counts.update(failed_loads=0, cancelled_loads=0)
        self.chosen: set[str] = set()  # As the client names them. vLLM adds to both ends of an id.
        self.held: set[str] = set()
        self.cancelled: set[str] = set()
        self.connector_results = connector.get_transfer_results
        connector.get_transfer_results = self.results

    def hold(self, request_id: str) -> list[str]:
        """Chooses a request, and returns those of its loads that are being held."""
        self.chosen.add(request_id)
        return [held for held in self.held if request_id in held]

    def results(self, finished_request_ids: set[str]) -> Any:
        results = self.connector_results(finished_request_ids)
        self.counts["failed_loads"] += len(results.failed_recving)
        loaded = set(results.finished_recving)
        self.held |= self._chosen_among(loaded - results.failed_recving)
        self.cancelled |= self._chosen_among(finished_request_ids)
        released = self.held & self.cancelled
        self.counts["cancelled_loads"] += len(released)
        results.finished_recving = (loaded - self.held) | released
        self.held -= released
        self.cancelled -= released
        return results

    def _chosen_among(self, request_ids: set[str]) -> set[str]:
        return {each for each in request_ids if any(chosen in each for chosen in self.chosen)}
