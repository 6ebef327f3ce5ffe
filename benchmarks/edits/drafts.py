"""Bugs in a draft model's cache. None of them changes an answer."""

from benchmarks.edits.deployment import V1_RUNNER, small_cell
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
