"""Our timings beside those of `vllm bench serve`, on one server, taking turns."""

import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.common import print_table
from harness.engine.command import serve_command
from harness.engine.launchers import Launchers
from harness.engine.server import Server, Timeouts, serve
from harness.measure.client import Client
from harness.measure.settings import TimingSettings
from harness.measure.timing import time_server
from harness.measure.words import vocabulary
from harness.sweep.families import families
from harness.sweep.overrides import expand
from harness.verdict.latency import figures

LEVELS, TURNS, ROUNDS, INPUT_TOKENS, OUTPUT_TOKENS, TOLERANCE = (1, 4), 3, 5, 64, 24, 0.10
THEIR_NAMES = {
    "ttft_p50_ms": "median_ttft_ms",
    "tpot_p50_ms": "median_tpot_ms",
    "itl_p50_ms": "median_itl_ms",
    "latency_p50_ms": "median_e2el_ms",
    "output_tokens_per_s": "output_throughput",
}


async def _ours(server: Server, concurrency: int) -> dict[str, float]:
    settings = TimingSettings([concurrency], INPUT_TOKENS, OUTPUT_TOKENS, rounds=ROUNDS, repeats=1)
    async with Client(server.endpoint) as client:
        found = figures(await time_server(client, await vocabulary(client), settings))
        await client.reset_prefix_cache()
    return found


def _theirs(server: Server, model: str, concurrency: int, result: Path) -> dict[str, float]:
    options = {
        "--backend": "openai",
        "--base-url": server.endpoint.url,
        "--model": model,
        "--served-model-name": server.endpoint.model,
        "--dataset-name": "random",
        "--random-input-len": INPUT_TOKENS,
        "--random-output-len": OUTPUT_TOKENS,
        "--num-prompts": concurrency * ROUNDS,
        "--max-concurrency": concurrency,
        "--temperature": 0,
        "--percentile-metrics": "ttft,tpot,itl,e2el",
        "--result-filename": result,
    }
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "bench", "serve", "--ignore-eos", "--save-result"]
    subprocess.run(
        [*command, *(f"{k}={v}" for k, v in options.items()), "--disable-tqdm"], check=True, stdout=sys.stderr
    )
    saved = json.loads(result.read_text())
    return {ours: saved[theirs] for ours, theirs in THEIR_NAMES.items()}


def main() -> int:
    cell = families(expand(sys.argv[1:]))[0].baseline.cell
    rows, worst = [], 0.0
    with (
        tempfile.TemporaryDirectory() as scratch,
        Launchers() as launchers,
        serve(serve_command(cell), launchers, Path(scratch, "server.log"), Timeouts()) as server,
    ):
        for level in LEVELS:
            turns = [
                (asyncio.run(_ours(server, level)), _theirs(server, cell.model, level, Path(scratch, "result.json")))
                for _ in range(TURNS)
            ]
            for name in THEIR_NAMES:
                ours, theirs = (median(turn[side][name] for turn in turns) for side in (0, 1))
                worst = max(worst, abs(ours / theirs - 1))
                rows.append([level, name, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs - 1:+.1%}"])
    print_table(["concurrency", "figure", "kvharness", "vllm bench serve", "difference"], rows)
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
