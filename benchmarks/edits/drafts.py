"""Bugs in a draft model's cache. The `EDITS` change no answer."""

from benchmarks.edits.deployment import SCHEDULER, V1_RUNNER, small_cell
from benchmarks.edits.edit import Edit

EAGLE_V1 = small_cell("mha-32", "speculation=eagle runner=v1 chunk_size=64")
EAGLE_V2 = small_cell("mha-32", "speculation=eagle runner=v2 chunk_size=64")

# vLLM 0.30's V1 runner ends each chunk of a prompt with the prompt's last token, in place of the next one.
V1_FIX = Edit(
    "v1-ends-a-chunk-with-the-next-token",
    "v1/spec_decode/llm_base_proposer.py",
    "get_token_id(gpu_input_batch.num_tokens_no_spec[i] - 1)",
    "get_token_id(min(gpu_input_batch.step_ends[i], gpu_input_batch.num_tokens_no_spec[i] - 1))",
    EAGLE_V1,
    fixes=(
        Edit(
            "v1-notes-where-a-step-ends",
            V1_RUNNER,
            "num_tokens_np = np.array(num_tokens, dtype=np.int32)",
            "num_tokens_np = np.array(num_tokens, dtype=np.int32); "
            "self.input_batch.step_ends = self.optimistic_seq_lens_cpu[:num_reqs].tolist()",
            EAGLE_V1,
        ),
    ),
)

# It also gives a plain draft model the block table of the pool's first group, whichever group holds its layers.
DRAFT_MODEL_FIX = Edit(
    "draft-model-gets-its-own-groups-blocks",
    V1_RUNNER,
    "else:\n                    spec_decode_common_attn_metadata = cm",
    "elif self.drafter.kv_cache_gid == kv_cache_gid:\n                    spec_decode_common_attn_metadata = cm",
    small_cell("sinks", "speculation=draft_model runner=v1 chunk_size=64"),
)

# A delta net takes a prompt of one token for a decode, and the scheduler pads such a prompt with drafts.
DELTA_NET_FIX = Edit(
    "one-token-prompt-is-a-prefill",
    "v1/attention/backends/gdn_attn.py",
    "(m, decode_threshold=1)",
    "(m, decode_threshold=1, treat_short_extends_as_decodes=m.is_prefilling is None)",
    small_cell("delta-net", "speculation=mtp-2 runner=v2").replace("block_size=16", "block_size=auto"),
    fixes=(
        Edit(
            "one-token-prompt-is-not-padded",
            SCHEDULER,
            "padded_num_tokens = 1 + self.num_spec_tokens",
            "padded_num_tokens = 1 + self.num_spec_tokens if num_computed_tokens else self.max_model_len",
            "",
        ),
        Edit(  # A grammar can leave a step without drafts, which then reads the state before the accepted ones.
            "every-decode-takes-the-path-of-drafts",
            "v1/worker/gpu/model_states/mamba_hybrid.py",
            "            num_decode_draft_tokens_cpu = torch.from_numpy(",
            "            drafts = num_decode_draft_tokens_np[: input_batch.num_reqs]\n"
            "            drafts[(drafts < 0) & ~input_batch.is_prefilling_np] = 1\n"
            "            num_decode_draft_tokens_cpu = torch.from_numpy(",
            "",
        ),
    ),
)

EDITS = (
    Edit(  # As in sglang#26329.
        "wrong-token-ends-a-drafts-chunk",
        "v1/worker/gpu/spec_decode/autoregressive/speculator.py",
        "next_token = tl.load(next_prefill_tokens_ptr + req_state_idx)",
        "next_token = tl.load(last_sampled_ptr + req_state_idx).to(tl.int32)",
        EAGLE_V2,
    ),
    Edit(
        "later-drafts-read-rejected-tokens",
        "v1/worker/gpu/spec_decode/autoregressive/speculator.py",
        "seq_len = target_seq_len - num_rejected",
        "seq_len = target_seq_len",
        EAGLE_V2,
    ),
)
