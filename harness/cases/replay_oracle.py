"""Gives replay.py what a tracer's case needs: the model's files, and its exact answers."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.tracer.model.adapter import LOAD_ROUTE, UNLOAD_ROUTE, adapted, adapter_files, served_name
from harness.tracer.model.checkpoint import token_name, write_checkpoint
from harness.tracer.model.errors import Labels, measure_errors
from harness.tracer.model.oracle import Tracer
from harness.tracer.model.spec import spec_from_json

Json = dict[str, Any]


class ReplayOracle:
    def __init__(self, spec: Json, scratch: Path) -> None:
        self.tracer = Tracer(spec_from_json(json.dumps(spec)))
        self.labels = Labels(self.tracer.spec.tag)
        self.scratch = scratch
        self.sequences: list[tuple[Json, list[int]]] = []  # Each request of this attempt, with its prompt and answer.
        self.loaded_adapters: dict[str, str] = {}  # By the names that the server knows.

    def write_model(self) -> str:
        folder = self.scratch / "tracer"
        folder.mkdir()
        write_checkpoint(self.tracer, folder)
        return str(folder)

    def fields(self, request: Json, takes_token_ids: bool) -> Json:
        """Returns the fields of a request's body that depend on the tracer."""
        fields = {}
        if request["adapter"]:
            fields["model"] = served_name(request["adapter"])
        if not takes_token_ids:
            fields["prompt"] = " ".join(token_name(self.tracer.spec.tag, token) for token in request["prompt"])
        return fields

    def load_adapters(self, requests: list[Json], servers: list[Any]) -> None:
        for request in requests:
            adapter = request["adapter"]
            if not adapter or self.loaded_adapters.get(served_name(adapter)) == adapter:
                continue
            name = served_name(adapter)
            folder = self.scratch / adapter
            folder.mkdir(exist_ok=True)
            for file, content in adapter_files(self.tracer, adapter).items():
                (folder / file).write_bytes(content)
            for server in servers:
                with suppress(OSError):
                    server.call(UNLOAD_ROUTE, {"lora_name": name})
                server.call(LOAD_ROUTE, {"lora_name": name, "lora_path": str(folder)})
            self.loaded_adapters[name] = adapter

    def finding(self, requests: list[Json], answers: list[list[Any]]) -> str | None:
        """Says what is wrong with the answers to a round, if anything."""
        findings = list(map(self._wrong_step, requests, answers))
        findings += map(self._false_hit, requests)
        return next(filter(None, findings), None)

    def _wrong_step(self, request: Json, steps: list[Any]) -> str | None:
        prompt = request["prompt"]
        echoed = len(prompt) if request["echo"] else 0
        sequence = prompt + [self.labels[label] for label, _, _ in steps[echoed:]]
        self.sequences.append((request, sequence))
        if not steps:  # It was abandoned.
            return None
        tops = dict(enumerate((top for _, top, _ in steps), len(prompt) - echoed - 1))
        tops.pop(-1, None)
        errors = measure_errors(adapted(self.tracer, request["adapter"]), self.labels, sequence, len(prompt), tops)
        worst = int(errors.by_step.argmax())
        times = errors.by_step[worst] / self.tracer.bound
        if times <= 1:
            return None
        return f"at a context of {errors.positions[worst] + 1}, the error is {times:.3g} times the bound"

    def _false_hit(self, request: Json) -> str | None:
        """Checks the server's own count of cached tokens, since the logits can be right after a false hit."""
        hit = request["prompt"][: request.pop("cached_tokens", 0) or 0]
        if not hit:
            return None
        for other, sequence in self.sequences:
            is_alike = other["salt"] == request["salt"] and other["adapter"] == request["adapter"]
            if other is not request and is_alike and sequence[: len(hit)] == hit:
                return None
        return f"{len(hit)} tokens came from the cache that no request had put there"
