import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.kv import attention
from harness.kv.attention import GatherPlan, PageListPlan, Scoring, Span, write
from harness.kv.geometry import LAYOUTS
from tests.kv_strategies import on_each_device, pools


def dense(query, key, value, window, sinks, scoring):
    key, value = (x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    rows = []
    for position, q in enumerate(query.double(), len(key) - len(query)):
        seen = slice(max(0, position + 1 - window) if window else 0, position + 1)
        scores = torch.einsum("hd,thd->ht", q, key[seen]) * 0.3
        if scoring and scoring.soft_cap:
            scores = (scores / scoring.soft_cap).tanh() * scoring.soft_cap
        if scoring and scoring.slopes:
            age = torch.arange(scores.shape[1], device=q.device).flip(0)
            scores -= q.new_tensor(scoring.slopes)[:, None] * age ** (0.5 if scoring.sqrt else 1)
        weights = scores.exp()
        weights /= weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None])
        rows.append(torch.einsum("ht,thd->hd", weights, value[seen]))
    return torch.stack(rows)


@on_each_device
@pytest.mark.parametrize(("kernel", "layouts"), [(GatherPlan, LAYOUTS), (PageListPlan, ("LBHNC", "BLHNC"))])
@given(data=st.data())
def test_paged_attention_equals_dense_attention(device, kernel, layouts, data):
    """Shuffled pages, a shared prefix, prefills beside decodes, and NaN in every slot that nobody wrote."""
    case = data.draw(pools(layouts, max_stacks=1, min_blocks=16))
    window = data.draw(st.none() | st.integers(1, 20))
    views = case.views(device)
    for view in views.values():
        view.fill_(float("nan"))
    cache = list(views.values())[-1]
    blocks, heads, tokens, width = cache.shape
    sinks = 2 * torch.randn(2 * heads, device=device) if data.draw(st.booleans()) else None
    slopes = st.none() | st.just([0.5**head for head in range(2 * heads)])
    scoring = data.draw(st.none() | st.builds(Scoring, st.sampled_from([None, 0.7]), slopes, st.booleans()))
    free = data.draw(st.permutations(range(blocks)))
    shared_pages = [free.pop() for _ in range(data.draw(st.integers(0, 2)))]
    shared = torch.randn(len(shared_pages) * tokens, heads, width, device=device)
    spans, queries, expected = [], [], []
    for _ in range(data.draw(st.integers(1, 3))):
        own = torch.randn(data.draw(st.integers(1, 4 * tokens)), heads, width, device=device)
        key, value = torch.cat((shared, own)).to(case.dtype).chunk(2, dim=-1)
        pages = torch.tensor(shared_pages + [free.pop() for _ in range(0, len(own), tokens)], device=device)
        positions = torch.arange(len(key), device=device)
        write(cache, key, value, pages[positions // tokens] * tokens + positions % tokens)
        count = data.draw(st.just(1) | st.integers(1, len(own)))
        spans.append(Span(sum(map(len, queries)), count, pages, len(key)))
        queries.append(torch.randn(count, 2 * heads, width // 2, device=device))
        expected.append(dense(queries[-1], key, value, window, sinks, scoring))
    output = torch.empty_like(torch.cat(queries))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "TILE_TOKENS", 2 * tokens)
        kernel(spans, tokens, window).attend(torch.cat(queries), cache, 0.3, output, sinks, scoring)
    torch.testing.assert_close(output, torch.cat(expected).float(), atol=1e-4, rtol=1e-4)


def test_a_padding_slot_is_not_written():
    cache = torch.zeros(2, 1, 4, 2)
    write(cache, torch.ones(2, 1, 1), torch.ones(2, 1, 1), torch.tensor([1, -1]))
    assert cache.nonzero()[:, :3].unique(dim=0).tolist() == [[0, 0, 1]]
