"""Records the steps that a worker runs, for the harness to read."""

from typing import Any

from harness.plugin.activity import watch_graphs


def _row(step: Any, name: str, computed: int, admitted: bool, blocks: Any, adapter: str | None = None) -> tuple:
    """Describes one request in one step, in the order of tracer.schedule.Row."""
    new_blocks = [list(group) for group in blocks or ()]  # The runner goes on to change these lists.
    drafts = len(getattr(step, "scheduled_spec_decode_tokens", {}).get(name, ()))
    return name, computed, step.num_scheduled_tokens[name], admitted, new_blocks, drafts, adapter


def _rows(step: Any) -> list[tuple]:
    rows = []
    for new in step.scheduled_new_reqs:
        adapter = new.lora_request and new.lora_request.lora_name
        rows.append(_row(step, new.req_id, new.num_computed_tokens, True, new.block_ids, adapter))
    cached = step.scheduled_cached_reqs
    resumed = getattr(cached, "resumed_req_ids", ())  # Without this, they come as new requests.
    for name, computed, blocks in zip(cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True):
        rows.append(_row(step, name, computed, name in resumed, blocks))
    return rows


def _note_sampled(output: Any, sampled: dict[str, int]) -> None:
    """Notes how many tokens each request got. With async scheduling that is known only when vLLM asks."""
    if hasattr(output, "get_output"):

        def get_and_note() -> Any:
            del output.get_output
            finished = output.get_output()
            _note_sampled(finished, sampled)
            return finished

        output.get_output = get_and_note
    elif getattr(output, "sampled_token_ids", None):
        for name, tokens in zip(output.req_ids, output.sampled_token_ids, strict=False):
            sampled[name] = len(tokens)


def _drafts(runner: Any) -> tuple[dict[str, int], Any] | None:
    """Returns each request's row in a copy of what a draft model has just drafted. A copy does not wait for the GPU."""
    if getattr(runner, "speculator", None):
        return dict(runner.req_states.req_id_to_index), runner.req_states.draft_tokens.clone()
    drafts = getattr(runner, "_draft_token_ids", None)
    if hasattr(drafts, "clone"):  # N-grams come as lists.
        return dict(runner.input_batch.req_id_to_index), drafts.clone()  # type: ignore[union-attr]
    return None


class StepRecorder:
    """Wraps a worker's two halves of a step. Each record has the step's rows, graph, samples and drafts."""

    def __init__(self, worker: Any) -> None:
        self.steps: list[dict[str, Any]] = []
        self.unreadable = False
        self.sampled: dict[str, int] = {}  # Of the step that runs.
        self.runner = worker.model_runner
        self.take_graph = watch_graphs(worker.model_runner)
        self.execute_model = worker.execute_model
        self.sample_tokens = worker.sample_tokens
        worker.execute_model = self._execute_model
        worker.sample_tokens = self._sample_tokens

    def _execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        rows = []
        try:
            rows = _rows(scheduler_output)
        except Exception:  # The scheduler of an unknown version. Recording must never end an engine.
            self.unreadable = True
        self.take_graph()
        output = self.execute_model(scheduler_output, *args, **kwargs)
        if rows:
            self.sampled = {}
            self.steps.append({"rows": rows, "graph": self.take_graph(), "sampled": self.sampled})
            _note_sampled(output, self.sampled)
        return output

    def _sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        output = self.sample_tokens(*args, **kwargs)
        _note_sampled(output, self.sampled)
        if self.steps and (drafts := _drafts(self.runner)):
            self.steps[-1]["drafted"] = drafts
        return output

    def take(self) -> list[dict[str, Any]] | None:
        """Returns the steps since the last call, or None once a step could not be read."""
        steps = self.steps
        self.steps = []
        if self.unreadable:
            return None
        for step in steps:
            if "drafted" in step:
                rows, drafts = step["drafted"]
                by_row = drafts.tolist()
                step["drafted"] = {name: by_row[row] for name, row in rows.items()}
        return steps
