"""Lists the main keys and the presets for `sweep --help`. It imports nothing slow, so not the schema either."""

from pathlib import Path

from harness.util.installation import CONF

MAIN_CELL_KEYS = {
    "model": "a hub name or a folder",
    "backend": "CPU: sdpa, paged. GPU: FLASH_ATTN, FLASHINFER, ... Or auto",
    "block_size": "tokens in a block, or auto",
    "padding": "of each page: none, align or double",
    "allocator": "integrated (kvharness's own), stock (vLLM's), or a YAML file",
    "dtype": "float32, bfloat16, float16 or auto",
    "tp": "the tensor-parallel size; likewise pp and dcp",
    "dataset": "gsm8k, builtin-word-problems, or an lm-eval task or group",
    "fault": "a bug to inject; `kvharness reproduce` lists them",
    "kv_cache_dtype": "such as fp8, which is held against the 16-bit cache",
    "prefix_caching": "on or off; likewise cuda_graphs, async_scheduling, cascade_attention, lora",
    "runner": "v1 or v2",
    "chunk_size": "the most tokens in one step, or off",
    "speculation": "off, or METHOD[-TOKENS][:DRAFT_MODEL], such as ngram",
    "kv_connector": "off, NixlConnector, OffloadingConnector, or a class path",
    "prefill.KEY": "any of these keys, for a connector's prefill server alone",
    "flags.NAME": "any other flag of `vllm serve` to test, as in flags.max-num-seqs=4,64",
    "engine.args": "more flags for `vllm serve`, which the baseline gets too",
    "engine.python": "the Python that has the vLLM to test",
}
MAIN_SWEEP_KEYS = {
    "name": "results go to runs/NAME and reports/NAME",
    "platform": "cpu or gpu; brings a default model and grid",
    "limit": "how many questions to ask; null is all",
    "accuracy": "chat asks through the model's chat template",
    "against": "a stored run to compare each cell with",
    "margin": "the drop in accuracy to rule out, in points",
    "timing": "none skips the timings; thorough repeats them more",
}


def _first_comment(preset: Path) -> str:
    for line in preset.read_text(encoding="utf-8").splitlines():
        if line.startswith("#") and "@package" not in line:
            return line.lstrip("# ")
    return ""


def _section(title: str, rows: dict[str, str]) -> str:
    lines = [f"  {name:<16}{meaning}" for name, meaning in rows.items()]
    return "\n".join([title, *lines])


def sweep_help() -> str:
    presets = {path.stem: _first_comment(path) for path in CONF.glob("experiment/*.yaml")}
    sections = [
        _section("keys of a cell (one engine configuration); KEY=A,B runs a cell for each:", MAIN_CELL_KEYS),
        _section("keys of the whole sweep:", MAIN_SWEEP_KEYS),
        _section("presets, chosen with experiment=NAME:", dict(sorted(presets.items()))),
        "docs/configuration.md has every key and its default.",
    ]
    return "\n\n".join(sections)
