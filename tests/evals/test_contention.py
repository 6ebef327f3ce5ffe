import asyncio
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import psutil
import pytest

from harness.client.http import Client, Endpoint
from harness.core.evidence import Evidence, TimedBatch
from harness.core.settings import TimingSettings
from harness.evals import contention
from harness.evals.contention import ContentionMeter, other_gpu_processes
from harness.evals.timing import take_turns, time_batch
from harness.evals.words import vocabulary
from harness.verdict.records import Rules
from harness.verdict.speed import checked, compare_speed, disturbance
from tests.mock_server import event, mock_server
from tests.report_data import BUSY, QUIET, timings

BURN_S = 0.5
BURNER = f"""
import sys, time
while sys.stdin.readline():
    start = time.process_time()
    while time.process_time() - start < {BURN_S}:
        pass
    print(flush=True)
"""


@contextmanager
def burner():
    """A process that uses BURN_S of CPU time whenever `burn` asks, however busy the machine is."""
    with subprocess.Popen([sys.executable, "-c", BURNER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process


def burn(process):
    os.write(process.stdin.fileno(), b"\n")
    process.stdout.readline()


def one_batch(respond, pid=None):
    async def run(url):
        async with Client(Endpoint(url, "mock", pid=pid)) as client:
            return await time_batch(client, await vocabulary(client), TimingSettings([1], 4, 1), 1, 0)

    with mock_server(respond) as url:
        return asyncio.run(run(url))


def batches(*readings):
    return [TimedBatch(1, repeat, 1, (), reading) for repeat, reading in enumerate(readings)]


def test_a_batch_tells_the_engines_cpu_time_from_a_strangers():
    with burner() as engine, burner() as stranger:

        def respond(body, headers):
            burn(engine)
            burn(stranger)
            return [event("a", "length", usage={"prompt_tokens": 4, "completion_tokens": 1})]

        reading = one_batch(respond, engine.pid).contention
    assert 0.9 * BURN_S < reading.own_s < 1.8 * BURN_S
    assert reading.busy_s - reading.own_s > 0.6 * BURN_S
    assert reading.cores == len(os.sched_getaffinity(0))


def test_the_engines_children_are_its_own():
    with burner() as child:
        meter = ContentionMeter((os.getpid(),))
        burn(child)
        assert meter.read().own_s > 0.9 * BURN_S


def test_an_engine_that_died_or_is_not_ours_is_unchecked():
    with burner() as engine:
        meter = ContentionMeter((engine.pid,))
    assert meter.read() is None
    assert ContentionMeter(()).read() is None
    assert not checked(batches(QUIET, None))
    assert not checked(batches(replace(QUIET, gpu_processes=None)))
    assert checked(batches(QUIET))


@pytest.mark.parametrize(
    ("membership", "stat_file", "throttled"),
    [
        ("0::/pod/job", "pod/cpu.stat", "throttled_usec 2000000"),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1", "cpu,cpuacct/cpu.stat", "throttled_time 2000000000"),
    ],
)
def test_steal_and_throttling_are_read_for_the_cells_cores_and_cgroups(
    tmp_path, monkeypatch, membership, stat_file, throttled
):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    core = min(os.sched_getaffinity(0))
    monkeypatch.setattr(contention, "PROC", tmp_path)
    monkeypatch.setattr(contention, "CGROUPS", tmp_path)
    write(f"{os.getpid()}/cgroup", membership)
    write("stat", f"cpu{core} 0 0 0 0 0 0 0 0 0 0\ncpu9999 0 0 0 0 0 0 0 0 0 0\n")
    meter = ContentionMeter((os.getpid(),))
    assert meter.read() is None  # A kernel that counts nothing shows no quiet.
    write("stat", f"cpu{core} 70 10 20 5 5 5 5 300 0 0\ncpu9999 900 0 0 0 0 0 0 900 0 0\n")
    write(stat_file, f"nr_throttled 7\n{throttled}\n")
    reading = meter.read()
    assert (reading.busy_s, reading.stolen_s, reading.throttled_s) == pytest.approx((1, 3, 2))
    assert reading.waited_s is None


@pytest.mark.parametrize(
    ("listed", "others"),
    [
        ("GPU-a, {own}\nGPU-b, 7", 0),
        ("GPU-a, {own}\nGPU-a, 7\nGPU-b, 8", 1),
        ("GPU-a, 7\nGPU-c, 8\nGPU-c, 9", 0),
        ("GPU-a, 7\nGPU-a, 8", None),
        ("", None),
    ],
)
def test_only_other_processes_on_the_engines_gpus_count(monkeypatch, listed, others):
    monkeypatch.setattr(contention, "GPU_QUERY", ("printf", "%s", listed.format(own=os.getpid())))
    assert other_gpu_processes({psutil.Process()}, ("GPU-a", "GPU-b")) == others


def test_a_failing_nvidia_smi_is_no_quiet_gpu(monkeypatch):
    monkeypatch.setattr(contention, "GPU_QUERY", ("false",))
    assert ContentionMeter((os.getpid(),), ("GPU-a",)).read().gpu_processes is None
    assert ContentionMeter((os.getpid(),)).read().gpu_processes == 0


SHORT = replace(QUIET, elapsed_s=0.05, busy_s=0.09, own_s=0.05, waited_s=0.04)


@pytest.mark.parametrize(
    ("readings", "cause"),
    [
        ([QUIET] * 9, ""),
        ([replace(QUIET, waited_s=3)], ""),  # The engine's threads wait for each other.
        ([replace(QUIET, cores=128, busy_s=40)], ""),  # Other cells on a large host.
        ([replace(QUIET, cores=128, busy_s=40, waited_s=None)], "other processes"),
        ([replace(QUIET, cores=128, busy_s=200)], "other processes"),
        ([replace(BUSY, cores=128)], "other processes used 1.0 of 128 cores"),
        ([*[QUIET] * 20, BUSY], "in 1 of 21 batches"),
        ([SHORT], ""),  # Within the error of the kernel's ticks.
        ([SHORT] * 9, "other processes"),
        ([replace(QUIET, stolen_s=1)], "hypervisor"),
        ([replace(QUIET, throttled_s=1)], "quota"),
        ([replace(QUIET, gpu_processes=1)], "GPU"),
    ],
)
def test_what_disturbs_a_timing(readings, cause):
    named = disturbance(batches(*readings))
    assert cause in named
    assert bool(named) == bool(cause)


def test_a_disturbed_timing_on_either_side_raises_no_speed_alarm():
    def changes(before, after):
        old, new = Evidence(timings=timings(1, before, 0.001)), Evidence(timings=timings(0.2, after, 0.001))
        return compare_speed("against", old, new, Rules(), gate=True)

    assert any(change.alarm for change in changes(QUIET, QUIET))
    assert any(change.alarm for change in changes(None, None))
    assert changes(QUIET, BUSY) == changes(BUSY, QUIET) == ()


@pytest.mark.parametrize("hits_per_request", [0, 16])
def test_a_prefix_cache_hit_voids_the_timings(monkeypatch, hits_per_request):
    asked = []

    def respond(body, headers):
        asked.append(body)
        return [event("a", finish="length", usage={"prompt_tokens": 4, "completion_tokens": 1})]

    async def counters(_client):
        return {"cached_tokens": 100 + hits_per_request * len(asked)}

    async def run(url):
        (batches,) = await take_turns([Endpoint(url, "mock")], TimingSettings([1], 4, 1))
        return batches

    monkeypatch.setattr(Client, "counters", counters)
    with mock_server(respond) as url:
        errors = {request.error for batch in asyncio.run(run(url)) for request in batch.requests}
    served = hits_per_request * len(asked)
    voided = f"the prefix cache served {served} tokens during the timings, which voids them"
    assert errors == {voided if served else None}


def test_engines_get_the_same_prompts_in_an_order_that_is_reversed_each_repeat():
    asked = []

    def respond(body, headers):
        asked.append((body["model"], body["prompt"]))
        return [event("a", finish="length", usage={"prompt_tokens": 4, "completion_tokens": 1})]

    with mock_server(respond) as url:
        endpoints = [Endpoint(url, name, vllm=False, dev_routes=False) for name in "AB"]
        asyncio.run(take_turns(endpoints, TimingSettings([1], 4, 1, repeats=4)))
    models, prompts = zip(*asked[2:], strict=True)
    assert "".join(models) == "ABBAABBA"
    assert prompts[::2] == prompts[1::2] and len(set(prompts)) == 4


def test_a_timed_request_is_not_retried():
    asked = []

    def respond(body, headers):
        asked.append(body)
        return 503, "busy"

    (request,) = one_batch(respond).requests
    assert "503" in request.error
    assert len(asked) == 1
