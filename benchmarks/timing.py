"""Our timings beside those of `vllm bench serve`, on one server, with a relay as the witness of both.

Both clients run at once, so that they meet the same machine. They still do not get the same service: a request's TTFT
depends on the scheduler step that it catches. So each talks through a relay that times the same requests on the
wire, which shows how much of a difference is the clients' own. The exit code goes by the whole difference.
`--known-delays` puts a server with fixed delays in the engine's place.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from benchmarks.common import print_table
from benchmarks.delay_server import delay_server
from benchmarks.relay import Relay
from harness.client.http import Client, Endpoint
from harness.config.baselines import families
from harness.config.grid import expand
from harness.core.cell import Cell
from harness.core.settings import TimingSettings
from harness.engine.command import serve_command
from harness.engine.deployment import serve
from harness.engine.launchers import Launchers
from harness.engine.server import Timeouts
from harness.evals.timing import time_batch
from harness.evals.words import vocabulary
from harness.verdict.latency import figures

LEVELS = (1, 4)
ROUNDS = 16
INPUT_TOKENS = 64
OUTPUT_TOKENS = 24
TOLERANCE = 0.10
THEIR_NAMES = {
    "ttft_p50_ms": "median_ttft_ms",
    "tpot_p50_ms": "median_tpot_ms",
    "itl_p50_ms": "median_itl_ms",
    "latency_p50_ms": "median_e2el_ms",
    "output_tokens_per_s": "output_throughput",
}
COLUMNS = (
    "streams each",
    "figure",
    "kvharness",
    "its relay",
    "vllm bench serve",
    "its relay",
    "difference",
    "due to the clients",
)
FIRST_TOKEN_S = 0.2
GAP_S = 0.04


async def _both(endpoint: Endpoint, model: str, concurrency: int, result: Path) -> tuple[dict[str, float], ...]:
    """Our figures, our relay's, theirs and their relay's. We start half a request after them."""
    settings = TimingSettings([concurrency], INPUT_TOKENS, OUTPUT_TOKENS, rounds=ROUNDS)
    async with Client(endpoint) as client:
        words = await vocabulary(client)
        await time_batch(client, words, replace(settings, rounds=1), 2 * concurrency, repeat=-1)
        await client.reset_prefix_cache()
    async with (
        Relay(endpoint.url) as our_relay,
        Relay(endpoint.url) as their_relay,
        Client(replace(endpoint, url=our_relay.url)) as client,
    ):
        job = (replace(endpoint, url=their_relay.url), model, concurrency, result)
        theirs = asyncio.create_task(asyncio.to_thread(_theirs, *job))
        while their_relay.events < concurrency * OUTPUT_TOKENS // 2 and not theirs.done():
            await asyncio.sleep(0.05)
        ours = figures([await time_batch(client, words, settings, concurrency, repeat=0)])
        await theirs
        our_wire = figures([our_relay.batch(concurrency, OUTPUT_TOKENS)])
        their_wire = figures([their_relay.batch(concurrency, OUTPUT_TOKENS)])
        return ours, our_wire, theirs.result(), their_wire


def _theirs(endpoint: Endpoint, model: str, concurrency: int, result: Path) -> dict[str, float]:
    options = {
        "--backend": "openai",
        "--base-url": endpoint.url,
        "--model": model,
        "--served-model-name": endpoint.model,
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
    command += [f"{flag}={value}" for flag, value in options.items()]
    subprocess.run([*command, "--disable-tqdm"], check=True, stdout=sys.stderr)
    saved = json.loads(result.read_text())
    return {ours: saved[theirs] for ours, theirs in THEIR_NAMES.items()}


@contextmanager
def _server(cell: Cell, known_delays: bool, log: Path) -> Iterator[Endpoint]:
    if known_delays:
        with delay_server(FIRST_TOKEN_S, GAP_S) as url:
            yield Endpoint(url, cell.model)
    else:
        with Launchers() as launchers, serve(serve_command(cell), launchers, log, Timeouts()) as server:
            yield server.endpoint


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--known-delays", action="store_true")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    cell = families(expand(args.overrides))[0].baseline.cell
    rows = []
    worst = 0.0
    with (
        tempfile.TemporaryDirectory() as scratch,
        _server(cell, args.known_delays, Path(scratch, "server.log")) as endpoint,
    ):
        for level in LEVELS:
            sides = asyncio.run(_both(endpoint, cell.model, level, Path(scratch, "result.json")))
            for name in THEIR_NAMES:
                values = [side[name] for side in sides]
                ours, our_wire, theirs, their_wire = values
                due_to_clients = (ours / our_wire) / (theirs / their_wire) - 1
                difference = ours / theirs - 1
                worst = max(worst, abs(difference))
                shown = [f"{value:.1f}" for value in values]
                rows.append([level, name, *shown, f"{difference:+.1%}", f"{due_to_clients:+.1%}"])
    print_table(COLUMNS, rows)
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
