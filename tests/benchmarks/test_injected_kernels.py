"""Each injected fault changes attention's output when its trigger holds, and only then."""

import pytest
import torch

from benchmarks.tracer.injected import named, reading, writing
from benchmarks.tracer.injected.base import Fault, Step, positions
from benchmarks.tracer.injected.catalogue import FURTHER, NAMED
from benchmarks.tracer.injected.misread import KINDS, Misread, Place
from harness.kv.attention import GatherPlan, Span, write

BLOCK = 16
SIZE = 8


def attention(fault, rows, layer=0, window=None, heads=4, shared_pages=0, in_prompt=False):
    """`rows` holds each sequence's query tokens and length. The pool starts full of other sequences' keys."""
    torch.manual_seed(0)
    spans = []
    queries = 0
    used_pages = shared_pages
    for query_tokens, kv_tokens in rows:
        own_pages = -(-kv_tokens // BLOCK) - shared_pages
        pages = torch.tensor([*range(shared_pages), *range(used_pages, used_pages + own_pages)])
        spans.append(Span(queries, query_tokens, pages, kv_tokens))
        queries += query_tokens
        used_pages += own_pages
    cache = torch.randn(used_pages, 2, BLOCK, 2 * SIZE)
    query = torch.randn(queries, heads, SIZE)
    slots = torch.cat([span.pages[positions(span) // BLOCK] * BLOCK + positions(span) % BLOCK for span in spans])
    replaced = cache[slots // BLOCK, :, slots % BLOCK]
    output = torch.empty_like(query)
    step = Step(layer, spans, [in_prompt] * len(rows), query, cache, slots, replaced, 0.5, window, output)
    write(cache, *torch.randn(2, queries, 2, SIZE), slots)
    fault.after_write(step)
    GatherPlan(spans, BLOCK, window).attend(query, cache, step.scale, output)
    fault.after_read(step)
    return output


def changes(fault, **batch):
    return not torch.allclose(attention(fault, **batch), attention(Fault(), **batch), atol=1e-4)


# A batch that holds the trigger, and what to change in it so that it just does not.
TRIGGERS = {
    named.ColumnWrap: ({"rows": [(1, 1600)]}, {"rows": [(1, 1536)]}),
    named.FourthBlockForFifth: ({"rows": [(3, 70)], "layer": 2}, {"layer": 1}),
    named.DecodeValueScale: ({"rows": [(1, 9)], "layer": 1}, {"rows": [(2, 9)]}),
    reading.MergeInBaseTwo: ({"rows": [(8, 40)]}, {"rows": [(40, 40)]}),
    reading.HalfPrecisionAccumulator: ({"rows": [(1, 500)]}, {"rows": [(2, 500)]}),
    reading.HeadTileCrossesGroups: ({"rows": [(1, 9)], "heads": 40}, {"heads": 64}),
    reading.GraphKeepsSplitCount: ({"rows": [(1, 9), (1, 1100)]}, {"rows": [(1, 9), (1, 1024)]}),
    reading.DecodeWindowOneShort: ({"rows": [(1, 32)], "window": 32}, {"rows": [(2, 40)]}),
    reading.ChunkOverrunsRing: ({"rows": [(34, 99)], "window": 32}, {"rows": [(33, 99)]}),
    reading.LaterChunkSeesAhead: ({"rows": [(5, 69)]}, {"rows": [(5, 68)]}),
    reading.MaskEndsAt512: ({"rows": [(1, 513)]}, {"rows": [(1, 511)]}),
    reading.CascadeSumsTransposed: ({"rows": [(1, 300)] * 8, "shared_pages": 16}, {"shared_pages": 15}),
    reading.HitReadBeforeItIsWritten: ({"rows": [(40, 40), (8, 40)], "shared_pages": 2}, {"rows": [(8, 40)] * 2}),
    writing.PaddingRowsOverwrite: ({"rows": [(1, 5)] * 63}, {"rows": [(1, 5)] * 64}),
    writing.ShortChunkLastWriterWins: ({"rows": [(15, 40)]}, {"rows": [(16, 40)]}),
    writing.OneTokenChunkNotStored: ({"rows": [(1, 33)], "in_prompt": True}, {"rows": [(1, 33), (2, 2)]}),
    writing.ReplayTakenForDecode: ({"rows": [(4, 36)]}, {"in_prompt": True}),
}


@pytest.mark.parametrize("kind", [kind for kind in NAMED + FURTHER if kind.install is Fault.install])
def test_a_fault_changes_the_output_only_when_its_trigger_holds(kind):
    trigger, near_miss = TRIGGERS[kind]
    fault = kind()
    assert not changes(fault, **trigger | near_miss)
    assert fault.firings == 0
    assert changes(fault, **trigger)
    assert fault.firings > 0


@pytest.mark.parametrize("window", [None, 20])
def test_the_attention_that_faults_build_on_is_right(window):
    class Recompute(Fault):
        def after_read(self, step):
            step.output.zero_()
            for span in step.spans:
                step.attend(span)

    assert not changes(Recompute(), rows=[(1, 50), (30, 70)], window=window)


@pytest.mark.parametrize("kind", KINDS)
def test_a_misread_page_changes_only_its_layer_heads_and_contexts(kind):
    place = Place(kind, first_token=16, tokens=16, layer=1, kv_head=1, from_context=45)
    assert not changes(Misread(place), rows=[(10, 50)], layer=0)
    difference = attention(Misread(place), rows=[(10, 50)], layer=1) - attention(Fault(), rows=[(10, 50)])
    rows, heads = (difference.abs().amax(-1) > 1e-5).nonzero().T
    assert set((rows + 41).tolist()) == set(range(45, 51))
    assert set(heads.tolist()) == {2, 3}
