"""Lists the kinds of injected fault: what each is, what it needs in order to show, and where it was reported."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FaultKind:
    """Describes a fault. `cpu` and `gpu` are the sweep overrides under which its trigger can occur.

    Without `survives_replay` it decides anew inside each attention call, which a full CUDA graph skips.
    """

    mechanism: str
    reports: tuple[str, ...]
    cpu: tuple[str, ...] = ()
    gpu: tuple[str, ...] = ()
    survives_replay: bool = True


def _vllm(number: int) -> str:
    return f"https://github.com/vllm-project/vllm/issues/{number}"


_SPLIT_CPU = ("backend=paged", "block_size=128")
_SPLIT_GPU = ("backend=FLASHINFER", "block_size=48")
# With a window on every layer a model stops copying, and its noise in half precision hides the faults. But vLLM's
# Qwen3, the GPU's default model, takes a window on all layers or on none.
_WINDOW_CPU = ("window=120", "window_layers=alternate")
_WINDOW_GPU = ("window=120",)

FAULTS = {
    "kernel-block-size": FaultKind(
        "Large blocks are split into kernel-sized ones, but the backend's metadata is told the manager's block "
        "size. It lists too few pages, so the kernel sees only the start of each sequence.",
        (_vllm(27547), _vllm(27753)),
        _SPLIT_CPU,
        _SPLIT_GPU,
    ),
    "padded-page-stride": FaultKind(
        "Pages are padded, but the reader's view counts its block stride from the unpadded size. Every block "
        "after the first is read from the wrong address.",
        ("kvcached#399",),
        ("padding=align",),
        ("padding=align",),
    ),
    "kernel-block-stride": FaultKind(
        "Pages are split into kernel blocks, but the reader steps a whole page from one kernel block to the "
        "next. It lands on other sequences' keys, or on none.",
        ("kvcached#399 (found in the review of its fix)",),
        _SPLIT_CPU,
        _SPLIT_GPU,
    ),
    "layout-declaration": FaultKind(
        "The layouts that the backend declares never reach the resolved layout. Its kernel then reads pages in "
        "an order in which they were not written.",
        ("vllm-omni",),
        ("backend=paged",),
        ("backend=FLASHINFER",),
    ),
    "row-stride": FaultKind(
        "A sliding-window group's per-sequence table is copied into a narrower one and read with its old row "
        "stride, so only the first sequence finds its row. The reported bug was stopped by a contiguity check; "
        "this is its silent variant.",
        ("tvm#20491",),
        _WINDOW_CPU,
        _WINDOW_GPU,
    ),
    "layout-swap": FaultKind(
        "The writer has heads and tokens in the opposite order from the reader. With several KV heads, each "
        "reads the others' keys.",
        (_vllm(49012), "LMCache#4467"),
    ),
    "offset-wrap": FaultKind(
        "The reader's byte offsets wrap at a power of two, here one scaled down to lie inside the pool. Blocks "
        "with high ids are read from low addresses.",
        ("flashinfer#3136", _vllm(50427)),
    ),
    "dirty-tail": FaultKind(
        "The unused tail of the last page is masked by multiplying with zero. Recycled pages hold NaN, which "
        "survives that.",
        (_vllm(43961),),
        survives_replay=False,
    ),
    "extra-page": FaultKind(
        "When a sequence ends exactly on a block boundary, one page too many is listed. On a recycled pool that "
        "page holds another sequence's keys.",
        ("pegainfer#291",),
    ),
    "padding-write": FaultKind(
        "The rows that pad a batch carry slot -1, and are written anyway. They land on the last slot of the "
        "pool, which matters only while the last block is in use.",
        (_vllm(43810), "sglang#32477"),
        survives_replay=False,
    ),
    "stale-table-tail": FaultKind(
        "A reused row of the block table keeps its old ids past the new sequence's end. A prefill padded by one "
        "page writes through them into blocks that others own.",
        ("vllm-tt-plugin#103", "tt-metal#56324"),
        survives_replay=False,
    ),
    "chunk-offset": FaultKind(
        "Later chunks of a long prompt take their prior context as zero. They attend to the wrong keys, and the "
        "cache keeps what they computed.",
        ("imp#986", "tt-metal#55630"),
    ),
    "window-span": FaultKind(
        "A window of W tokens is read as ceil(W/B) pages, though an unaligned one touches one more. Its oldest "
        "tokens go missing.",
        ("openvino#38034",),
        _WINDOW_CPU,
        _WINDOW_GPU,
    ),
    "early-free": FaultKind(
        "The manager frees a page that is still inside the window. Another sequence takes it and overwrites "
        "keys that are being read.",
        ("vllm-ascend#13501",),
        _WINDOW_CPU,
        _WINDOW_GPU,
    ),
    "false-prefix-hit": FaultKind(
        "Only the first half of a block's tokens goes into its hash. A prompt that differs in the second half "
        "is served another prompt's keys.",
        ("Mooncake#4153", "vllm-mlx#444"),
    ),
    "stale-rewind": FaultKind(
        "A preempted sequence loses its blocks but keeps its count of computed tokens. It resumes on pages that "
        "were never refilled.",
        (_vllm(49250),),
    ),
}
