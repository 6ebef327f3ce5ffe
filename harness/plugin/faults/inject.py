"""Maps each fault's name to its patch. harness.core.faults describes them."""

from collections.abc import Callable

from harness.plugin.faults import manager, recycling, strides, tables

INJECTIONS: dict[str, Callable[[], None]] = {
    "kernel-block-size": strides.KernelBlockSize.install,
    "padded-page-stride": strides.PaddedPageStride.install,
    "kernel-block-stride": strides.KernelBlockStride.install,
    "layout-declaration": strides.lose_layout_declaration,
    "row-stride": strides.RowStride.install,
    "layout-swap": strides.LayoutSwap.install,
    "offset-wrap": strides.OffsetWrap.install,
    "dirty-tail": recycling.DirtyTail.install,
    "extra-page": recycling.ExtraPage.install,
    "padding-write": tables.PaddingWrite.install,
    "stale-table-tail": tables.StaleTableTail.install,
    "chunk-offset": tables.ChunkOffset.install,
    "window-span": tables.WindowSpan.install,
    "early-free": manager.free_one_page_early,
    "false-prefix-hit": manager.hash_half_a_block,
    "stale-rewind": manager.keep_count_on_preemption,
}


def inject(name: str) -> None:
    if name not in INJECTIONS:
        raise ValueError(f"unknown fault {name}; valid: {', '.join(INJECTIONS)}")
    INJECTIONS[name]()
