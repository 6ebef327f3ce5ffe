"""torch stand-ins for the Triton kernels with which vLLM 0.30's V1 runner accepts or rejects draft tokens.

`ends` holds the running total of the requests' draft tokens, which lie side by side in `drafts`.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from vllm.v1.sample import rejection_sampler

from harness.kv.geometry import Unsupported


def _fill(
    output: Tensor, ends: Tensor, rows: Tensor, drafts: Tensor, accepted: Tensor, corrections: Tensor, bonus: Tensor
) -> None:
    """A request keeps its drafts up to the first rejected one. Its correction follows, or else the bonus token."""
    for row, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if rows[row]:
            kept = int(accepted[start:end].cumprod(0).sum())
            output[row, :kept] = drafts[start : start + kept]
            output[row, kept] = corrections[start + kept] if start + kept < end else bonus.flatten()[row]


def rejection_greedy_sample(
    output: Tensor, ends: Tensor, drafts: Tensor, likeliest: Tensor, bonus: Tensor, is_greedy: Tensor | None, *_: Any
) -> None:
    rows = torch.ones(len(ends), dtype=torch.bool) if is_greedy is None else is_greedy
    _fill(output, ends, rows, drafts, drafts == likeliest, likeliest, bonus)


def rejection_random_sample(
    output: Tensor,
    ends: Tensor,
    drafts: Tensor,
    draft_probs: Tensor | None,
    target_probs: Tensor,
    bonus: Tensor,
    recovered: Tensor,
    uniform: Tensor,
    is_greedy: Tensor,
    *_: Any,
) -> None:
    """A draft without probabilities, as ngram's are, was certain."""
    places = (torch.arange(len(drafts)), drafts.long())
    ratios = target_probs[places] if draft_probs is None else target_probs[places] / draft_probs[places]
    _fill(output, ends, ~is_greedy, drafts, (drafts >= 0) & (ratios >= uniform), recovered, bonus)


def _per_token(per_request: Tensor, ends: Tensor) -> Tensor:
    return per_request.repeat_interleave(ends.diff(prepend=ends.new_zeros(1)), dim=0)


def expand(output: Tensor, per_request: Tensor, ends: Tensor, replace_from: int, replace_to: int) -> None:
    output.copy_(_per_token(per_request.masked_fill(per_request == replace_from, replace_to), ends))


def sample_recovered_tokens(
    output: Tensor,
    ends: Tensor,
    drafts: Tensor,
    draft_probs: Tensor | None,
    target_probs: Tensor,
    noise: Tensor,
    **_: Any,
) -> None:
    """Draws from what the target gives a token beyond what the draft gave it."""
    if draft_probs is None:
        draft_probs = torch.nn.functional.one_hot(drafts.long().clamp(min=0), target_probs.shape[1])
    beyond_draft = (target_probs - draft_probs).clamp(min=0)
    output.copy_((beyond_draft * _per_token(noise, ends)).argmax(-1))


def install(speculative_config: Any) -> None:
    if speculative_config.rejection_sample_method != "standard":
        raise Unsupported("the CPU platform rejects drafts by the standard method alone")
    for op in (rejection_greedy_sample, rejection_random_sample, expand, sample_recovered_tokens):
        setattr(rejection_sampler, f"_{op.__name__}", op)
