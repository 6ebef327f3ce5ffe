"""Fixtures that put scripted engines in the place of vLLM."""

from contextlib import contextmanager

import pytest

from harness.cases.trials import NoEngine
from harness.cases.verification import Engines
from harness.diagnose.pasted.command import read_command
from harness.engine.tracer_budget import CellBudget
from harness.engine.tracer_model import tracer_engine
from harness.kinds.attention import AttentionLayer
from harness.kinds.base import ModelLayers
from harness.tracer.limits import Effort
from harness.tracer.mirror import Size
from tests.cases.scripted_engine import Crash, scripted_engine

LAYERS = ModelLayers((AttentionLayer(4, 2, 16, 16),) * 2, max_tokens=160)
CHUNK_TOKENS = 64
SERVE = f"KVHARNESS_PLATFORM=cpu vllm serve model --max-model-len 128 --max-num-batched-tokens {CHUNK_TOKENS}"
SMALL = CellBudget(Size(layers=2), Effort(drawn_cost=300, decode_steps=4, long_decode_steps=24))


def in_late_decode(step):
    return step.end - step.start == 1 and step.end > CHUNK_TOKENS


def crashes_on_a_long_chunk(step):
    if step.end - step.start > 40:
        raise Crash


def never(step):
    return False


@pytest.fixture
def small_tracer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("harness.engine.tracer_model.budget_for", lambda *_: SMALL)
    monkeypatch.setattr("harness.engine.tracer_model.layers_of", lambda *_: LAYERS)
    engine = tracer_engine(read_command(SERVE).command)
    engine.write_model()
    return engine


@pytest.fixture
def script_engines(small_tracer, monkeypatch):
    """Makes every engine a scripted one, and returns the list of the commands that are started."""

    def script(is_wrong, starts=lambda command: True):
        started = []

        @contextmanager
        def start(engines, command):
            engines.next_log()
            started.append(command)
            if not starts(command):
                raise NoEngine("refused")
            with scripted_engine(command, is_wrong) as engine:
                yield engine

        monkeypatch.setattr(Engines, "start", start)
        return started

    return script
