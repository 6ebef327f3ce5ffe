"""Bugs that only some kind of request, or some state of the engine, brings about."""

from benchmarks.edits.edit import Edit

CELL = "backend=sdpa block_size=16 padding=none"
V1_RUNNER = "v1/worker/gpu_model_runner.py"

STALE_PAGE = """\
            if self.input_batch.max_num_logprobs is None and max_query_len == 1:
                blk_table_tensor = blk_table_tensor.clone()
                for row, tokens in enumerate(self.input_batch.num_computed_tokens_cpu[:num_reqs].tolist()):
                    if tokens >= 16:
                        blk_table_tensor[row, tokens // 16 - 1] = self.kv_cache_config.num_blocks - 1
"""
AFTER_IDLING = """\
        if total_num_scheduled_tokens:
            if time.monotonic() - getattr(self, "last_step", time.monotonic()) > 2:
                queue = self.kv_cache_manager.block_pool.free_block_queue
                scheduler_output.wiped = queue.fake_free_list_tail.prev_free_block.block_id
            self.last_step = time.monotonic()
"""
WIPE = """\
        if wiped := getattr(scheduler_output, "wiped", None):
            for cache in self.kv_caches:
                cache[wiped, :, 3] = 0
"""


def _before(name: str, file: str, line: str, added: str, *others: Edit) -> Edit:
    return Edit(name, file, line, added + line, CELL, others)


# `verify --url` has to catch these too.
OF_ANY_SERVER = (
    # As in ollama#18163.
    _before(
        "decode-without-logprobs-reads-a-free-page", V1_RUNNER, "            return blk_table_tensor\n", STALE_PAGE
    ),
    Edit(  # As in FreeToken#471.
        "greedy-rows-are-sampled-beside-others",
        "v1/sample/sampler.py",
        "if greedy_sampled is None:\n            return random_sampled",
        "if True:\n            return random_sampled",
        CELL,
    ),
    _before(  # As in vllm-ascend#15492.
        "first-step-after-idling-wipes-a-cached-slot",
        "v1/core/sched/scheduler.py",
        "        # Connector-only block state must not be dispatched to workers.\n",
        AFTER_IDLING,
        _before("", V1_RUNNER, "        # Zero GPU memory for freshly allocated cache blocks", WIPE),
    ),
    Edit(
        "moved-rows-keep-the-old-frequency-penalty",
        "v1/worker/gpu_input_batch.py",
        "self.frequency_penalties_cpu[empty_index] = self.frequency_penalties_cpu[",
        "_ = self.frequency_penalties_cpu[",
        CELL,
    ),
)

EDITS = (
    *OF_ANY_SERVER,
    Edit(  # As in vllm-omni#6442.
        "sleep-keeps-the-prefix-cache",
        "v1/engine/core.py",
        "clear_prefix_cache = level >= 1",
        "clear_prefix_cache = level >= 2",
        CELL,
    ),
)
