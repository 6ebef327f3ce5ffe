"""The emulated graphs follow CUDA's rules. A looser emulation would miss bugs, and a stricter one would blame vLLM."""

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from harness.plugin.cpu import graphs
from harness.plugin.cpu.graphs import Graph, HostReadError


def captured(work, **options):
    graph = Graph()
    with torch.inference_mode(), graphs.emulation(**options), graphs.capture(graph):
        result = work()
    return graph, result


def add_to_each(values, addend):
    place = values + tl.program_id(0)
    tl.store(place, tl.load(place) + addend)


def test_a_replay_reads_what_the_captured_buffers_hold_now():
    x = torch.ones(2, 3)
    weight = torch.eye(3) * 2
    graph, y = captured(lambda: torch.nn.functional.linear(x, weight).reshape(-1)[1:].to(torch.float64) + 1)
    for value in (3.0, 5.0):
        x.fill_(value)
        graph.replay()
        assert y.tolist() == [2 * value + 1] * 5


def test_capture_changes_no_memory_and_computes_nothing():
    total = torch.ones(2)
    graph, doubled = captured(lambda: total.add_(1) * 2)
    assert (total.tolist(), doubled.tolist()) == ([1, 1], [0, 0])
    graph.replay()
    graph.replay()
    assert (total.tolist(), doubled.tolist()) == ([3, 3], [6, 6])


def test_a_buffer_made_inside_the_graph_starts_afresh_at_each_replay():
    x = torch.ones(2)
    graph, y = captured(lambda: torch.zeros(2).add_(x))
    graph.replay()
    graph.replay()
    assert y.tolist() == [1, 1]


def test_python_scalars_and_branches_are_frozen():
    x = torch.ones(2)
    step = {"scale": 2, "negate": False}
    graph, y = captured(lambda: -x if step["negate"] else x * step["scale"])
    step.update(scale=7, negate=True)
    graph.replay()
    assert y.tolist() == [2, 2]


def test_a_tensor_that_moves_is_still_read_at_its_old_address():
    table = torch.ones(2)
    graph, y = captured(lambda: table + 0)
    table.data = torch.full((2,), 9.0)
    graph.replay()
    assert y.tolist() == [1, 1]


HOST_READS = {
    "item": lambda x: x[0].item(),
    "int": lambda x: int(x.max()),
    "branch": lambda x: 1 if x.any() else 0,
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "cpu": lambda x: x.cpu(),
    "slice bound": lambda x: x[: x[1]],
    "nonzero": lambda x: x.nonzero(),
    "where": lambda x: torch.where(x > 0),
    "mask": lambda x: x[x > 0],
    "masked write": lambda x: x.clone().index_put_((x > 0,), x[1:]),
    "unique": lambda x: x.unique(),
    "equal": lambda x: torch.equal(x, x + 1),
    "repeat": lambda x: x.repeat_interleave(x),
}


@pytest.mark.parametrize("read", HOST_READS.values(), ids=HOST_READS)
def test_a_host_read_during_capture_is_an_error(read):
    x = torch.arange(3)
    with pytest.raises(HostReadError):
        captured(lambda: read(x))
    with graphs.emulation():
        read(x)  # A warm-up may do it.


def masked_fill(x):
    y = x.clone()
    y[x > 1] = 0
    return y


@pytest.mark.parametrize(
    "work",
    [lambda x: x[x], lambda x: x.repeat_interleave(x, output_size=3), lambda x: x.repeat_interleave(2), masked_fill],
)
def test_what_cuda_captures_without_waiting_is_allowed(work):
    x = torch.arange(3)
    graph, y = captured(lambda: work(x))
    x.copy_(torch.tensor([2, 1, 0]))
    graph.replay()
    assert y.tolist() == work(x).tolist()


@pytest.mark.parametrize("shared_with_numpy", [True, False])
def test_host_memory_may_be_read_and_its_value_is_frozen(shared_with_numpy):
    lengths = torch.from_numpy(np.array([1, 2])) if shared_with_numpy else torch.tensor([1, 2])
    if not shared_with_numpy:
        graphs.mark_as_host(lengths)
    x = torch.ones(2)
    graph, y = captured(lambda: x * (lengths + 1).max().item())
    lengths.fill_(50)
    graph.replay()
    assert y.tolist() == [3, 3]


def test_a_triton_launch_keeps_its_grid_and_scalars():
    values = torch.zeros(4, dtype=torch.int32)
    step = {"programs": 2, "addend": 5}
    kernel = InterpretedFunction(add_to_each)
    graph, _ = captured(lambda: kernel[lambda _: (step["programs"],)](values, step["addend"]))
    assert values.tolist() == [0, 0, 0, 0]
    step.update(programs=4, addend=1)
    graph.replay()
    assert values.tolist() == [5, 5, 0, 0]


def test_the_python_of_a_custom_op_runs_only_at_capture():
    step = {"scale": 2}
    library = torch.library.Library("graph_test", "FRAGMENT")
    library.define("scale(Tensor x) -> Tensor")
    library.impl("scale", lambda x: x * step["scale"], "CPU")
    x = torch.ones(2)
    graph, y = captured(lambda: torch.ops.graph_test.scale(x))
    step["scale"] = 7
    x.fill_(3)
    graph.replay()
    assert y.tolist() == [6, 6]


def test_a_stand_in_is_one_kernel_that_may_read_its_tensors():
    largest = graphs.as_one_kernel(lambda x: torch.full((1,), x.max().item()))
    x = torch.ones(2)
    graph, y = captured(lambda: largest(x) + 1)
    x[1] = 8
    graph.replay()
    assert y.tolist() == [9]
