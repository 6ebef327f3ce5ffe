"""Every typed key has an effect, or is refused."""

import pytest

from harness.config.grid import expand
from harness.util.errors import UsageError
from tests.conftest import ONE_CELL


@pytest.mark.parametrize(
    "line",
    [
        *("limit=4", "dataset=gsm8k", "accuracy.shots=2", "accuracy=chat", "timing.repeats=5", "timing=none"),
        *("probes.enabled=true", "floor.dtype=float32", "baseline.engine.args=--a", "margin=2", "tracer.enabled=false"),
    ],
)
def test_verify_refuses_a_key_of_the_evaluation(cli, line):
    code, _, error = cli("verify", "--dry-run", "platform=cpu", line)
    assert (code, f"{line.partition('=')[0]} would have no effect" in error) == (2, True), error


@pytest.mark.parametrize(
    ("lines", "key"),
    [
        ("dataset=tracer limit=4", "limit"),
        ("tracer.enabled=false tracer.seed=1", "tracer.seed"),
        ("probes.enabled=false probes.copy_tokens=5", "probes.copy_tokens"),
        ("experiment=smoke timing=thorough", "timing"),
        ("timing=none speed_margin=5", "speed_margin"),
        ("dataset=builtin-word-problems gsm8k_dir=data", "gsm8k_dir"),
        ("window_layers=alternate", "window_layers"),
        ("prefill.block_size=32", "prefill.block_size"),
        ("kv_connector=OffloadingConnector prefill.padding=align", "prefill.padding"),
        ("kv_connector=NixlConnector prefill.block_size=32 engine.args=[--block-size,16]", "prefill.block_size"),
        ("devices=0", "devices"),
        ("parallel=2", "parallel"),
        ("platform=gpu baseline.engine.pool_tokens=4096", "baseline.engine.pool_tokens"),
        ("engine.args=[--port,1]", "engine.args"),
        ("block_size=16 engine.args=[--block_size,32]", "block_size"),
        ("prefix_caching=on engine.args=--no-enable-prefix-caching", "prefix_caching"),
        ("flags.max-num-seqs=4 engine.args=[--max-num-seqs,8]", "flags.max-num-seqs"),
        ("layout=LBNHC engine.env.VLLM_KV_CACHE_LAYOUT=LBHNC", "layout"),
    ],
)
def test_a_key_of_something_that_is_off_or_overruled_is_refused(cli, lines, key):
    code, _, error = cli("sweep", "--dry-run", "platform=cpu", *ONE_CELL, *lines.split())
    assert (code, f"{key} would have no effect" in error) == (2, True), error


def test_one_cell_that_follows_a_key_is_enough_and_each_cell_can_be_run_again():
    axes = ["dataset=tracer,gsm8k", "kv_connector=off,NixlConnector", "window=null,32"]
    grid = expand(["platform=cpu", *ONE_CELL, *axes, "limit=4", "prefill.block_size=32", "window_layers=alternate"])
    assert len(grid.entries) == 8
    for entry in grid.entries:
        assert [again.cell for again in expand(entry.overrides).entries] == [entry.cell]


def test_a_preset_and_a_commands_own_lines_need_no_effect():
    grid = expand(["experiment=smoke", "platform=cpu"], verify=True, implied=["limit=4", "tracer.seed=2"])
    assert grid.command == "kvharness verify tracer.seed=2 experiment=smoke platform=cpu"
    with pytest.raises(UsageError, match="no effect"):
        expand(["limit=4"], verify=True, implied=["limit=4"])
