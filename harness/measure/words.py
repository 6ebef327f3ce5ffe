"""Prompts of an exact length in tokens, made of words that are one token each."""

import asyncio
import random
from dataclasses import dataclass
from importlib.resources import files

from harness.measure.client import Client

MIN_WORDS, ANCHOR = 32, " the"


@dataclass(frozen=True)
class Vocabulary:
    """`special_tokens` is what the server adds to every prompt, such as BOS. `first_token` is its text, if any."""

    words: tuple[str, ...]
    special_tokens: int = 0
    first_token: str = ANCHOR

    def draw(self, rng: random.Random, tokens: int) -> list[str]:
        """One entry per token position, empty where a special token sits. Words repeat as late as they can."""
        drawn = [""] * self.special_tokens
        while len(drawn) < tokens:
            drawn += rng.sample(self.words, len(self.words))
        return drawn[:tokens]


async def vocabulary(client: Client) -> Vocabulary:
    """Without a `/tokenize` route every word is taken to be one token, and lengths are approximate."""
    words = tuple(f" {word}" for word in files(__package__).joinpath("words.txt").read_text().split())
    anchored = await client.tokenize(ANCHOR)
    if not anchored:
        return Vocabulary(words)

    async def single(part: tuple[str, ...]) -> tuple[str, ...]:
        if len(await client.tokenize(ANCHOR + "".join(part))) == len(anchored) + len(part):
            return part
        if len(part) == 1:
            return ()
        left, right = await asyncio.gather(single(part[: len(part) // 2]), single(part[len(part) // 2 :]))
        return left + right

    kept = await single(words)
    first = await client.detokenize(anchored[:1])
    return Vocabulary(kept if len(kept) >= MIN_WORDS else words, len(anchored) - 1, first or ANCHOR)
