"""Our timings beside those of `vllm bench serve`, on one server.

A shared machine's speed drifts by more than the tolerance from one minute to the next. So both clients run at
once, each with its own streams, half a request apart: they then meet the same machine and the same batches.
"""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.common import print_table
from harness.engine.command import serve_command
from harness.engine.launchers import Launchers
from harness.engine.server import Server, Timeouts, serve
from harness.measure.client import Client
from harness.measure.settings import TimingSettings
from harness.measure.timing import time_batch
from harness.measure.words import vocabulary
from harness.sweep.families import families
from harness.sweep.overrides import expand
from harness.verdict.latency import figures

LEVELS, ROUNDS, INPUT_TOKENS, OUTPUT_TOKENS, TOLERANCE = (1, 4), 16, 64, 24, 0.10
THEIR_NAMES = {
    "ttft_p50_ms": "median_ttft_ms",
    "tpot_p50_ms": "median_tpot_ms",
    "itl_p50_ms": "median_itl_ms",
    "latency_p50_ms": "median_e2el_ms",
    "output_tokens_per_s": "output_throughput",
}


async def _generated_tokens(client: Client) -> float:
    found = re.search(r"^vllm:generation_tokens_total\S* (\S+)", await client.fetch("/metrics") or "", re.MULTILINE)
    return float(found[1]) if found else 0


async def _both(server: Server, model: str, concurrency: int, result: Path) -> tuple[dict[str, float], ...]:
    settings = TimingSettings([concurrency], INPUT_TOKENS, OUTPUT_TOKENS, rounds=ROUNDS)
    async with Client(server.endpoint) as client:
        words = await vocabulary(client)
        await time_batch(client, words, replace(settings, rounds=1), 2 * concurrency, repeat=-1)
        await client.reset_prefix_cache()
        halfway = await _generated_tokens(client) + concurrency * OUTPUT_TOKENS // 2
        theirs = asyncio.create_task(asyncio.to_thread(_theirs, server, model, concurrency, result))
        while await _generated_tokens(client) < halfway and not theirs.done():
            await asyncio.sleep(0.05)
        return figures([await time_batch(client, words, settings, concurrency, repeat=0)]), await theirs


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
            sides = asyncio.run(_both(server, cell.model, level, Path(scratch, "result.json")))
            for name in THEIR_NAMES:
                ours, theirs = (side[name] for side in sides)
                worst = max(worst, abs(ours / theirs - 1))
                rows.append([level, name, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs - 1:+.1%}"])
    print_table(["streams each", "figure", "kvharness", "vllm bench serve", "difference"], rows)
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
