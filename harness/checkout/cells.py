"""Lists the cells that `verify --checkout` chooses from, the most telling first.

After a change to `CELLS`, `make cell-map` measures what each of them runs.
"""

import ast
import re
import shlex

SMALL = "engine.max_model_len=512 engine.pool_tokens=3072 flags.max-num-seqs=16 tracer.layers=2 tracer.effort=0.2"
INTERPRETED = "tracer.effort=0.2"
TRITON = f"backend=TRITON_ATTN {INTERPRETED}"
WINDOW = "window=40 window_layers=alternate"
PARTIAL_HITS = "model=mamba-2 block_size=auto prefix_caching=on flags.prefix-match-unit=16"
POLICIES = "flags.scheduling-policy=priority flags.long-prefill-token-threshold=40 flags.watermark=0.05"
DEFAULTS = "model=llama backend=sdpa block_size=16 padding=none"

CELLS = {
    "plain": "",
    "window": f"padding=align {WINDOW} {SMALL}",
    "async": f"backend=paged block_size=48 {WINDOW} async_scheduling=on {SMALL}",
    # 48 is no multiple of a kernel's tile.
    "triton-graphs": f"{TRITON} block_size=48 runner=v2 cuda_graphs=on async_scheduling=on",
    "triton-fp8": f"{TRITON} padding=align kv_cache_dtype=fp8",
    "ngram": f"block_size=32 speculation=ngram {SMALL}",
    "mamba-2": f"{PARTIAL_HITS} {SMALL}",
    "offloading": f"{PARTIAL_HITS} kv_connector=OffloadingConnector async_scheduling=on {SMALL}",
    "policies": f"{POLICIES} {WINDOW} flags.prefix-cache-retention-interval=32 {SMALL}",
    "v2-window": f"runner=v2 window=40 {SMALL}",
    "nixl": f"kv_connector=NixlConnector {SMALL}",
    "tp": f"model=alibi tp=2 {SMALL}",
    "pp": f"pp=2 {SMALL}",
    # vLLM's prefix cache mistakes a swapped adapter for the old one, so with it this cell would always fail.
    "lora": f"backend=paged block_size=128 lora=on prefix_caching=off {SMALL}",
    "chunks": f"model=chunks {SMALL}",
    "shared": f"model=shared {SMALL}",
    "short-conv": f"model=short-conv block_size=auto {SMALL}",
    "eagle-v2": f"speculation=eagle runner=v2 chunk_size=64 {WINDOW} async_scheduling=on {SMALL}",
    # With chunks or cache hits, this runner's drafts are known to be wrong.
    "eagle-v1": f"speculation=eagle runner=v1 chunk_size=off prefix_caching=off {SMALL}",
    "triton-sinks": f"model=sinks {TRITON} runner=v1 cuda_graphs=full_and_piecewise",
    "triton-token-scales": f"{TRITON} block_size=32 kv_cache_dtype=fp8_per_token_head",
    # Its heads have 80 dimensions, which a kernel has to pad.
    "triton-alibi": f"model=alibi {TRITON} tracer.layers=1",
    "triton-descriptors": f"model=two-heads {TRITON} kv_cache_dtype=bfloat16 engine.env.VLLM_TRITON_USE_TD=1",
    "mamba-2-graphs": f"model=mamba-2 block_size=auto {TRITON} cuda_graphs=full_decode_only",
    "mla": f"model=mla backend=TRITON_MLA {SMALL}",
    "delta-net": f"model=delta-net block_size=auto {SMALL}",
    "sparse-mla": f"model=shared-indexers backend=FLASHMLA_SPARSE block_size=64 {SMALL}",
    "flex": f"backend=FLEX_ATTENTION {INTERPRETED}",
    "rocm": f"backend=ROCM_ATTN {INTERPRETED}",
}
# A plugin's own backend or connector is put into these. No map knows its code.
PLUGIN_CELLS = {
    "plain": "",
    "window": f"block_size=48 padding=align window=100 window_layers=alternate async_scheduling=on {SMALL}",
    "graphs": f"block_size=32 cuda_graphs=on {SMALL}",
    "fp8": f"kv_cache_dtype=fp8 {SMALL}",
    "ngram": f"block_size=128 speculation=ngram {SMALL}",
    "tp": f"tp=2 {SMALL}",
}
BASE_CLASSES = {"backend": re.compile(r"\w+Backend"), "kv_connector": re.compile(r"\w+Connector(Base(_V1)?)?")}


def overrides_of(cell: str) -> list[str]:
    """Spells out a value of `CELLS`. Its model is a folder of `conf/models/`, so that nothing is downloaded."""
    values = dict(word.split("=") for word in shlex.split(f"{DEFAULTS} {cell}"))
    values["model"] = f"${{shipped:models/{values['model']}}}"
    return [f"{key}={value}" for key, value in values.items()]


def _classes(file: str, source: bytes) -> dict[str, list[str]]:
    """Returns the bases of each class of a module, by its path. A base of vLLM's or ours starts with a dot."""
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError):  # No engine can import it.
        return {}
    module = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    origins: dict[str, str] = {}
    classes = {}
    for node in body:
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(("vllm.", "harness.")):
            origins |= {alias.asname or alias.name: f".{alias.name}" for alias in node.names}
        elif isinstance(node, ast.ClassDef):
            bases = map(ast.unparse, node.bases)
            classes[f"{module}.{node.name}"] = [origins.get(base, base.rpartition(".")[2]) for base in bases]
    return classes


def plugin_overrides(modules: dict[str, bytes]) -> list[str]:
    """Finds a plugin's backends and connectors: the last classes that descend from one of vLLM's."""
    classes: dict[str, list[str]] = {}
    for file, source in sorted(modules.items()):
        classes |= _classes(file, source)
    overrides = []
    for key, pattern in BASE_CLASSES.items():
        waiting = []
        for path, bases in classes.items():
            if any(base[:1] == "." and pattern.fullmatch(base[1:]) for base in bases):
                waiting.append(path)
        found = []
        for path in waiting:
            heirs = [other for other, bases in classes.items() if path.rpartition(".")[2] in bases and other != path]
            waiting += [heir for heir in heirs if heir not in waiting]
            if not heirs:
                found.append(path)
        if found:
            overrides.append(f"{key}={','.join(found)}")
    return overrides
