"""Computes transformers' logprobs along the baseline's own tokens, with no KV cache, as an independent reference.

It runs as a script in the engine's Python, reads its job from standard input and writes to the file that its first
argument names. It ends with the process whose id is its second argument.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def score(job: dict[str, Any]) -> list[list[tuple[str, dict[str, float]]]]:
    """Returns, for each request and step, the token that followed and the logprobs of it and the likeliest ones."""
    trust = {"trust_remote_code": job["trust_remote_code"]}
    tokenizer = AutoTokenizer.from_pretrained(job["model"], **trust)
    device = "cuda" if job["platform"] == "gpu" else "cpu"
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=getattr(torch, job["dtype"]), **trust).to(device)
    anchor = tokenizer.encode("a", add_special_tokens=False)

    def label(token: int) -> str:  # Decoded after another token, so that a leading space survives.
        return tokenizer.decode([*anchor, token]).removeprefix(tokenizer.decode(anchor))

    results = []
    for prompt, output in job["requests"]:
        tokens = torch.tensor([tokenizer.encode(prompt) + output[:-1]], device=device)
        mask = None
        if job["window"]:
            age = torch.arange(tokens.shape[1], device=device)[:, None] - torch.arange(tokens.shape[1], device=device)
            mask = ((age >= 0) & (age < job["window"]))[None, None]
        with torch.inference_mode():
            logits = model(tokens, attention_mask=mask, use_cache=False, logits_to_keep=len(output)).logits
        rows = logits[0].float().log_softmax(-1)
        steps = []
        for token, row in zip(output, rows, strict=True):
            listed = [*row.topk(job["top"]).indices.tolist(), token]
            steps.append((label(token), {label(candidate): row[candidate].item() for candidate in listed}))
        results.append(steps)
    return results


def end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=end_with, args=(int(sys.argv[2]),), daemon=True).start()
    Path(sys.argv[1]).write_text(json.dumps(score(json.load(sys.stdin))))
