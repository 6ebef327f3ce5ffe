"""Prompts of an exact length in tokens, made of words that are one token each."""

import asyncio
import random
from dataclasses import dataclass
from importlib.resources import files

from harness.measure.client import Client

MIN_WORDS = 32


@dataclass(frozen=True)
class Vocabulary:
    """`special_tokens` is what the server adds to every prompt, such as BOS."""

    words: tuple[str, ...]
    special_tokens: int = 0

    def draw(self, rng: random.Random, tokens: int) -> list[str]:
        """One entry per token position, empty where a special token sits. Words repeat as late as they can."""
        drawn = [""] * self.special_tokens
        while len(drawn) < tokens:
            drawn += rng.sample(self.words, len(self.words))
        return drawn[:tokens]


async def vocabulary(client: Client) -> Vocabulary:
    """Without a `/tokenize` route every word is taken to be one token, and lengths are approximate."""
    words = tuple(f" {word}" for word in files(__package__).joinpath("words.txt").read_text().split())
    anchor = " the"
    base = await client.count_tokens(anchor)
    if base is None:
        return Vocabulary(words)

    async def single(part: tuple[str, ...]) -> tuple[str, ...]:
        if await client.count_tokens(anchor + "".join(part)) == base + len(part):
            return part
        if len(part) == 1:
            return ()
        left, right = await asyncio.gather(single(part[: len(part) // 2]), single(part[len(part) // 2 :]))
        return left + right

    kept = await single(words)
    return Vocabulary(kept if len(kept) >= MIN_WORDS else words, base - 1)
