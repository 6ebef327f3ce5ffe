"""Holds the text of `--help`. It imports nothing slow, so not the config's schema either."""

from pathlib import Path

from harness.util.installation import CONF

SHARED_FLAGS = {
    "overrides": "Hydra overrides, such as backend=a,b block_size=16,128",
    "from_file": "a config or list file of vLLM's accuracy tests",
    "dry_run": "list the cells and their commands; start nothing",
    "check": "a dry run that also asks the engine's backends what they refuse",
    "config_dir": "a folder with your own experiment/, allocators/, backends/",
    "margin": "the drop in score, in points, that a pass rules out",
    "require": "with `accuracy`, only the scores can pass a cell",
    "json": "print one JSON object",
    "multirun": "accepted as in Hydra; always on",
}
FLAGS = {
    "verify": {
        "minutes": "go on drawing requests for this long a cell, or until one is wrong",
        "seed": "of the workload",
        "full_map": "go on after the first alarm, for the whole map of errors",
        "checkout": "a git checkout of vLLM, a backend or a connector: test its change, in the cells that run it",
        "base": "with --checkout: the branch or commit to compare with; by default the main branch",
        "url": "a server that is already running; its key, if any, is read from KVHARNESS_API_KEY",
        "tracer": "with --url: the folder that it serves, written by `kvharness tracer`",
        "out": "with --url: the folder for a failure's replay script",
        "concurrency": "with --url: the most requests at once",
        "timeout": "with --url: the longest wait for a token",
        "allow_reset": "with --url: preempt through vLLM's development route, which disturbs other users",
        "model": "with --url: the served name, where it has several",
    },
    "report": {"run_dir": "a stored run", "out": "the report's folder; by default, where the sweep put it"},
    "compare": {"base": "the reference", "new": "what is judged", "markdown": "print the block for a pull request"},
    "check": {
        "url": "its key, if any, is read from KVHARNESS_API_KEY",
        "against": "its key, if any, is read from KVHARNESS_AGAINST_KEY",
        "floor": "a second healthy server, with another kernel, for the noise floor; its key is KVHARNESS_FLOOR_KEY",
        "model": "the served name, where a server has several",
        "limit": "how many questions to ask; by default, all",
        "dataset": "by default gsm8k; a stored run brings its own",
        "shared_shots": "the same shots for every question, which is faster",
        "max_tokens": "of an answer; by default the task's own, else 256",
        "concurrency": "the most requests at once",
        "timeout": "the longest wait for a request's next token",
        "allow_reset": "preempt through vLLM's development route: disturbs other users",
        "early_stop": "ask every question, even after an alarm",
        "shots": "by default, the task's own",
        "apply_chat_template": "ask through /v1/chat/completions",
        "fewshot_as_multiturn": "by default, whenever the template is applied",
        "system_instruction": "a system prompt",
        "chat_template_args": "JSON, or such as enable_thinking=false",
        "think_end_token": "what comes before it is reasoning, and is not scored",
        "gen_kwargs": "laid over the task's, such as temperature=0.6,top_p=0.95",
    },
    "tracer": {
        "model": "a hub name, a model's folder or a config.json; no weights are read",
        "out": "a new or an empty folder",
        "dtype": "bfloat16, float16, float32, or auto for half precision as in vLLM",
        "kv_cache_dtype": "as the server will be given it",
        "max_model_len": "by default the model's, up to 131072",
        "layers": "keep at least this many",
        "all_heads": "keep every query head and state head, which is slow on a CPU",
        "gguf": "also write tracer.gguf, for llama.cpp",
    },
    "diagnose": {
        "cell_dir": "the folder of a failing cell",
        "serve": 'start from a command line instead: "ENV=1 vllm serve MODEL ..."',
        "out": "the bundle's folder; by default in the cell's, or under reports/",
        "minutes": "stop reducing after this long; by default 5, or 60 with a GPU",
    },
    "plan": {
        "model": "a hub name, a model's folder or a config.json",
        "tp": "the tensor-parallel size; all figures are for one device",
        "dtype": "auto is half precision, as in vLLM",
        "state_dtype": "vLLM's --mamba-ssm-cache-dtype",
        "kv_cache_dtype": "auto is what vLLM would choose",
        "block_size": "also show the manual policy at this size",
        "kernel_block_size": "the attention kernel's smallest block",
        "lengths": "the mix of sequence lengths, such as 300,1000-4000; by default 1-8192, or up to the model's limit",
        "budget_gib": "the KV memory of one device",
    },
    "history": {
        "runs_dirs": "a run, or a folder with runs up to two levels below it (default: runs)",
        "out": "the page's folder",
        "since": "a date: leave out earlier runs, and so accept the steps in them",
    },
    "reproduce": {"name": "a known bug"},
    "nightly": {
        "vllm": "a trial of this version or wheel, in an environment of its own (default: $NIGHTLY_VLLM)",
        "trial": "judge against the nights, but never become one of them",
        "new_anchor": "ignore earlier nights; if good, become the anchor",
        "keep_nights": "older nights keep only their figures",
    },
    "doctor": {
        "python": "examine the engine of this Python, as in engine.python",
        "self_test": "serve a healthy and a broken tracer on each backend; no download",
        "backend": "with --self-test: only these, such as sdpa,paged",
        "platform": "with --self-test: cpu, or by default gpu if there is one",
        "out": "with --self-test: the file for its results; by default reports/self-test.json",
    },
}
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
