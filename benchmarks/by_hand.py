"""What people do without kvharness: for each cell `vllm serve`, the `lm_eval` command and `vllm bench serve`.

It gets the same engine and variables, the same questions, shots and concurrency, a task file that spares lm-eval
its index and tokenizer, and one `vllm bench serve` for all repeats of a level.
"""

import json
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import lm_eval.tasks

from harness.analysis.judged_run import JudgedCell
from harness.client.http import Endpoint
from harness.config.schema import SweepConfig
from harness.core.cell import Cell
from harness.core.evidence import Evidence, QuestionSet
from harness.engine.command import serve_command
from harness.engine.launchers import Launchers
from harness.engine.server import free_port
from harness.store.lm_eval_samples import read_sample_file, score_names

VLLM = "vllm.entrypoints.cli.main"


def _call(module: str, *words: object) -> None:
    subprocess.run([sys.executable, "-m", module, *map(str, words)], check=True, stdout=sys.stderr)


@contextmanager
def _serve(cell: Cell, launchers: Launchers, log: Path) -> Iterator[Endpoint]:
    """Runs `vllm serve` on a port of the loopback interface, since the two clients cannot use a socket file."""
    command = serve_command(cell)
    port = free_port()
    words = [sys.executable, "-m", VLLM, "serve", command.model, *command.args, "--host=127.0.0.1", f"--port={port}"]
    env = launchers.environment(command) | {"VLLM_SERVER_DEV_MODE": "0"}
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as output, subprocess.Popen(words, env=env, stdout=output, stderr=output) as server:
        try:
            while "Application startup complete" not in log.read_text():
                if server.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.1)
            yield Endpoint(f"http://127.0.0.1:{port}", command.model)
        finally:
            server.terminate()


def _task_file(config: SweepConfig, folder: Path) -> Path:
    gsm8k_task = Path(lm_eval.tasks.__file__).parent / "gsm8k" / "gsm8k.yaml"
    task: dict[str, object] = {"include": str(gsm8k_task), "task": "by_hand"}
    if config.gsm8k_dir:
        data = {split: str(Path(config.gsm8k_dir, f"{split}.jsonl")) for split in ("train", "test")}
        task |= {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": data}}
    if config.accuracy.shared_shots:
        task["fewshot_config"] = {"sampler": "first_n"}
    (folder / "task.yaml").write_text(json.dumps(task))
    return folder / "task.yaml"


def _evaluate(config: SweepConfig, exam: QuestionSet, server: Endpoint, task: Path, out: Path) -> Evidence:
    model = f"model={server.model},base_url={server.url}/v1/completions,tokenizer_backend=None"
    _call(
        "lm_eval",
        *("--model", "local-completions", "--model_args", f"{model},num_concurrent={config.accuracy.concurrency}"),
        *("--tasks", task, "--samples", json.dumps({"by_hand": sorted(question.id for question in exam.questions)})),
        *("--gen_kwargs", f"max_gen_toks={exam.max_tokens},min_tokens={exam.min_tokens}"),
        *("--log_samples", "--output_path", out),
    )
    file = read_sample_file(next(out.glob("*/samples_*.jsonl")))
    return Evidence(samples=tuple(file.samples(score_names(file.kinds()))))


def _bench(config: SweepConfig, model: str, server: Endpoint, level: int) -> None:
    load = config.timing
    _call(
        VLLM,
        *("bench", "serve", "--backend", "openai", "--base-url", server.url, "--ignore-eos", "--disable-tqdm"),
        *("--model", model, "--served-model-name", server.model, "--temperature", 0, "--seed", level),
        *("--dataset-name", "random", "--random-input-len", load.input_tokens),
        *("--random-output-len", load.output_tokens, "--max-concurrency", level),
        *("--num-prompts", level * load.rounds * load.repeats),
    )


def run_by_hand(config: SweepConfig, cells: Sequence[JudgedCell], folder: Path) -> tuple[Counter[str], list[Evidence]]:
    """Returns the seconds by tool, and each cell's answers."""
    seconds: Counter[str] = Counter()
    answers = []
    task = _task_file(config, folder)
    last = time.monotonic()

    def charge_to(tool: str) -> None:
        nonlocal last
        seconds[tool] += round(time.monotonic() - last)
        last = time.monotonic()

    with Launchers(fork=False) as launchers:
        for cell in cells:
            with _serve(cell.cell, launchers, folder / cell.id / "server.log") as server:
                charge_to("vllm serve")
                answers.append(_evaluate(config, cell.question_set, server, task, folder / cell.id))
                charge_to("lm_eval")
                for level in config.timing.concurrency:
                    _bench(config, cell.cell.model, server, level)
                charge_to("vllm bench serve")
            charge_to("vllm serve")
    return seconds, answers
