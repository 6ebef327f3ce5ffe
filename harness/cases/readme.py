"""Writes the README of a replay bundle."""

import re


def readme(text: str, how_to_replay: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"# A fault in the KV cache\n\n{fence}text\n{text}\n{fence}\n\n{how_to_replay}"
