"""Our path through lm-eval against the `lm_eval` command, on one real server."""

import asyncio
import json
import select
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import lm_eval.tasks
import pytest

from harness.core.cell import Cell
from harness.core.evidence import Evidence
from harness.core.settings import AccuracySettings, ProbeSettings
from harness.engine.command import serve_command
from harness.engine.deployment import serve
from harness.engine.server import Timeouts
from harness.evals.session import EvalWorkload, measure
from harness.evals.tasks import build_question_set
from harness.store.lm_eval_samples import read_sample_file, score_names
from tests.conftest import SMALL_MODEL, write_jsonl


@contextmanager
def on_loopback(server):
    """Relays a port to the server's socket, since the lm_eval command speaks only TCP."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.socket(socket.AF_UNIX) as upstream:
                upstream.connect(server.endpoint.url.removeprefix("unix:"))
                other = {self.request: upstream, upstream: self.request}
                while data := (source := select.select(list(other), [], [])[0][0]).recv(2**16):
                    other[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{relay.server_address[1]}"
        finally:
            relay.shutdown()


def easy(number):
    return {
        "question": f"Tom has {number} cats. How many cats has Tom?",
        "answer": f"Tom has {number} cats.\n#### {number}",
    }


@pytest.mark.engine
def test_same_prompts_answers_and_scores(launchers, tmp_path):
    hard = [{"question": f"What is {n}17 times 93?", "answer": f"#### {(n * 100 + 17) * 93}"} for n in (2, 5)]
    splits = {"train": [easy(n) for n in range(2, 12)], "test": [easy(14), *hard, easy(23), easy(31)]}
    files = {split: str(write_jsonl(tmp_path / f"{split}.jsonl", rows)) for split, rows in splits.items()}
    local = {
        "include": str(Path(lm_eval.tasks.__file__).parent / "gsm8k" / "gsm8k.yaml"),
        "task": "gsm8k_local",
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": files, "cache_dir": str(tmp_path / "cache")},
    }
    (tmp_path / "task.yaml").write_text(json.dumps(local))
    settings = AccuracySettings(max_tokens=24, min_tokens=1)
    workload = EvalWorkload(
        *build_question_set("gsm8k", tmp_path, None, settings), settings, ProbeSettings(enabled=False)
    )
    command = serve_command(Cell(SMALL_MODEL, "cpu", "gsm8k", "float32", max_model_len=2048))
    with serve(command, launchers, tmp_path / "server.log", Timeouts()) as server, on_loopback(server) as url:
        ours = asyncio.run(measure(server.endpoint, None, workload))
        model = f"model={server.endpoint.model},base_url={url}/v1/completions,tokenizer_backend=None"
        arguments = ["--model", "local-completions", "--model_args", model, "--tasks", tmp_path / "task.yaml"]
        arguments += [
            "--gen_kwargs",
            "max_gen_toks=24,min_tokens=1",
            "--log_samples",
            "--output_path",
            tmp_path / "out",
        ]
        subprocess.run([sys.executable, "-m", "lm_eval", *arguments], check=True)
    logged = read_sample_file(next(tmp_path.glob("out/*/samples_*.jsonl")))
    theirs = Evidence(samples=tuple(logged.samples(score_names(logged.kinds()))))

    def facts(evidence):
        return {sample.id: (sample.prompt_hash, sample.completion.text, sample.correct) for sample in evidence.samples}

    assert facts(ours) == facts(theirs)
    assert {mark for sample in ours.samples for mark in sample.correct.values()} == {True, False}
