"""Gives replay.py what a tracer's case needs: the model's files, its requests' bodies, and its exact answers."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.core.evidence import Geometry
from harness.core.trace import Options, Round, TracerRequest
from harness.kinds.rope import frozen
from harness.tracer.choices import judge_reply, with_seeds_judged
from harness.tracer.drafts import DraftCheck
from harness.tracer.limits import Limits
from harness.tracer.model.adapter import LOAD_ROUTE, UNLOAD_ROUTE, adapter_files, served_name
from harness.tracer.model.checkpoint import write_checkpoint
from harness.tracer.model.draft import Drafter
from harness.tracer.model.errors import Errors, Labels
from harness.tracer.model.oracle import Tracer
from harness.tracer.model.spec import spec_from_json
from harness.tracer.prefixes import CachedPrefixes
from harness.tracer.protocol import Reply, body_of, cue_of
from harness.tracer.schedule import Schedule

Json = dict[str, Any]


def _request_of(stored: Json) -> TracerRequest:
    options = Options(**{name: frozen(value) for name, value in stored["options"].items()})
    known = {name: frozen(stored[name]) for name in TracerRequest.__dataclass_fields__ if name != "options"}
    return TracerRequest(**known, options=options)


def _round_of(stored: Json) -> Round:
    return replace(Round(**stored), requests=tuple(map(_request_of, stored["requests"])))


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

    def body(self, request: Json, top_logprobs: int, takes_token_ids: bool) -> Json:
        return body_of(_request_of(request), self.tracer.spec.tag, top_logprobs, takes_token_ids)

    def reply(self, request: Json) -> Reply:
        return Reply(_request_of(request))

    def cues(self, each_round: Json, round_name: str) -> list[Json]:
        """Returns for each request the field with which our plugin times it, or nothing if it cannot."""
        drawn = _round_of(each_round)
        if not drawn.takes_cues:
            return []
        return [cue_of(drawn, index, request, round_name) for index, request in enumerate(drawn.requests)]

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

    def finding(self, requests: list[Json], replies: list[Reply]) -> str | None:
        """Says what is wrong with the answers to a round, if anything."""
        judged = [judge_reply(self.tracer, self.labels, reply) for reply in replies]
        judged = with_seeds_judged([reply.request for reply in replies], judged)
        for request, errors in zip(requests, judged, strict=True):
            self.sequences.append((request, errors.sequence.tolist() if errors else request["prompt"]))
        findings = [self._wrong_step(errors) for errors in judged if errors]
        findings += map(self._false_hit, requests)
        return next(filter(None, findings), None)

    def wrong_draft(
        self, each_round: Json, by_worker: list[list[Json]], name: str, block_tokens: list[int]
    ) -> str | None:
        """Judges the drafts in the steps that the workers recorded. It follows `finding` for the same round."""
        assert self.tracer.draft
        drawn = _round_of(each_round)
        limits = Limits(self.tracer.spec.max_tokens, block_tokens=tuple(block_tokens))
        prefixes = CachedPrefixes(limits.max_tokens)
        answers = []
        for request, sequence in self.sequences:
            answers.append(tuple(sequence[len(request["prompt"]) :]))
            prefixes.add(_request_of(request), answers[-1], 0)
        answers = answers[-len(drawn.requests) :]
        steps = max(by_worker, key=lambda steps: sum(bool(step["sampled"]) for step in steps))
        check = DraftCheck(Drafter(self.tracer, self.tracer.draft), limits, prefixes)
        for each in zip(
            drawn.requests, answers, Schedule(limits, Geometry()).read(steps, drawn, answers, name), strict=True
        ):
            check.add(*each)
        if not check.wrong_contexts:
            return None
        return f"at a context of {min(check.wrong_contexts)}, the draft model's token is wrong"

    def _wrong_step(self, errors: Errors) -> str | None:
        worst = int(errors.by_step.argmax())
        times = errors.by_step[worst] / self.tracer.bound
        if times <= 1:
            return None
        context = errors.positions[worst] + 1
        return errors.wrong_token or f"at a context of {context}, the error is {times:.3g} times the bound"

    def _false_hit(self, request: Json) -> str | None:
        """Checks the server's own count of cached tokens, since the logits can be right after a false hit."""
        hit = request["prompt"][: request.pop("cached_tokens", 0) or 0]
        if not hit or request["options"].get("n", 1) > 1:  # Its choices hit each other's blocks.
            return None
        for other, sequence in self.sequences:
            is_alike = other["salt"] == request["salt"] and other["adapter"] == request["adapter"]
            if other is not request and is_alike and sequence[: len(hit)] == hit:
                return None
        return f"{len(hit)} tokens came from the cache that no request had put there"
