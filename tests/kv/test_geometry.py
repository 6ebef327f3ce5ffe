import pytest
import torch
from hypothesis import given

from harness.kv.geometry import PADDINGS, Page, Stack, Unsupported, derive, padded_bytes
from tests.kv_strategies import on_each_device, pools


@on_each_device
@given(case=pools())
def test_what_is_written_is_read_back(device, case):
    views = case.views(device)
    written = {layer: torch.randn(view.shape, device=device).to(view.dtype) for layer, view in views.items()}
    for layer, view in views.items():
        view.copy_(written[layer])
    assert all(torch.equal(views[layer], values) for layer, values in written.items())


@on_each_device
@given(case=pools())
def test_no_two_pages_overlap_and_the_budget_is_used_but_not_exceeded(device, case):
    views = list(case.views(device).values())
    storage = views[0].untyped_storage()
    addresses = torch.arange(storage.nbytes() // case.dtype.itemsize)
    reached = torch.cat([addresses.as_strided(v.shape, v.stride(), v.storage_offset()).flatten() for v in views])
    assert len(reached.unique()) == len(reached)
    assert 0 <= case.budget_bytes - storage.nbytes() < storage.nbytes() / case.pool.blocks


def test_a_padded_page_sets_both_capacity_and_stride():
    plain, padded = (derive([[Stack(("a",), Page(2, 16, 32, size))]], "LBNHC", 12_288) for size in (None, 1536))
    assert (plain.blocks, plain.views["a"].strides_bytes[0]) == (12, 1024)
    assert (padded.blocks, padded.views["a"].strides_bytes[0]) == (8, 1536)


def test_a_split_page_strides_by_the_kernel_block():
    view = derive([[Stack(("a",), Page(2, 64, 32, kernel_blocks=4))]], "LBNHC", 8192).views["a"]
    assert (view.shape, view.strides_bytes[0]) == ((8, 2, 16, 32), 1024)


def test_groups_overlay_one_another():
    page = Page(1, 4, 8)
    pool = derive([[Stack(("a", "b"), page)], [Stack(("c",), page)]], "LBHNC", 640)
    assert pool.blocks == 10
    assert pool.views["c"] == pool.views["a"]


def test_padding_with_a_split_is_refused_with_the_way_out():
    with pytest.raises(Unsupported, match=r"padded page cannot be split.*block_size=16"):
        Page(2, 64, 32, padded_bytes=8192, kernel_blocks=4)


@pytest.mark.parametrize("padding", PADDINGS[1:])
@pytest.mark.parametrize("page_bytes", [100, 4096, 24_576])
def test_every_padding_mode_really_grows_the_page(padding, page_bytes):
    assert padded_bytes(page_bytes, padding) > page_bytes
