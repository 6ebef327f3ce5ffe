"""The stand-in for CUDA's copy streams is as late as CUDA may be, and keeps CUDA's order."""

import torch

from harness.plugin.cpu import copy_streams
from harness.plugin.cpu.copy_streams import POLLS_A_COPY_TAKES, Event, Stream


def queue_copy(source, destination, after=None):
    stream = Stream()
    if after:
        stream.wait_event(after)
    descriptors = torch.tensor([[source.data_ptr()], [destination.data_ptr()], [source.nbytes]])
    with copy_streams.stream(stream):
        copy_streams.swap_blocks_batch(*descriptors)
    descriptors.zero_()
    end = Event()
    end.record(stream)
    return end


def test_a_copy_reads_its_source_only_when_it_is_waited_for():
    source, destination = torch.ones(2), torch.zeros(3)
    end = queue_copy(source, destination)
    assert destination.tolist() == [0, 0, 0]
    source.fill_(7)
    end.synchronize()
    assert destination.tolist() == [7, 7, 0]


def test_a_polled_copy_ends_by_itself_and_only_once():
    source, destination = torch.ones(1), torch.zeros(1)
    end = queue_copy(source, destination)
    for _ in range(POLLS_A_COPY_TAKES):
        assert not end.query()
        assert destination.item() == 0
    assert end.query()
    source.fill_(7)
    end.synchronize()
    assert destination.item() == 1


def test_a_stream_that_waits_for_an_event_copies_after_it():
    first, second, third = torch.ones(1), torch.zeros(1), torch.zeros(1)
    earlier = queue_copy(first, second)
    queue_copy(second, third, after=earlier).synchronize()
    assert third.item() == 1
    assert earlier.query()


def test_kernels_that_wait_for_a_copy_overwrite_its_source_after_it():
    source, destination = torch.ones(1), torch.zeros(1)
    end = queue_copy(source, destination)
    copy_streams.current_stream().wait_event(end)
    source.fill_(7)
    end.synchronize()
    assert destination.item() == 1


def test_streams_that_do_not_wait_for_each_other_have_no_order():
    first, second, third = torch.ones(1), torch.zeros(1), torch.zeros(1)
    queue_copy(first, second)
    queue_copy(second, third).synchronize()
    assert third.item() == 0
