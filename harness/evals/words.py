"""Makes prompts of an exact length in tokens, from words that are one token each."""

import asyncio
import random
from dataclasses import dataclass
from importlib.resources import files

from harness.client.http import Client

MIN_WORDS = 32
FILLED_SHARE = 0.98  # Some servers stop a few tokens short of their stated length.
ASSUMED_TOKENS_PER_WORD = 1.15
ANCHOR = " the"  # Goes before the words that are counted: a tokenizer treats the start of a text differently.


@dataclass(frozen=True)
class Vocabulary:
    """Holds the words, how many `special_tokens` the server adds to a prompt, and the first one's text."""

    words: tuple[str, ...]
    special_tokens: int = 0
    first_token: str = ANCHOR

    def draw(self, rng: random.Random, tokens: int) -> list[str]:
        """Draws a word for each position, or nothing for a special token. Words repeat as late as they can."""
        drawn = [""] * self.special_tokens
        while len(drawn) < tokens:
            drawn += rng.sample(self.words, len(self.words))
        return drawn[:tokens]


async def vocabulary(client: Client) -> Vocabulary:
    """Keeps the words that are one token each. Without `/tokenize` all are taken to be."""
    words = tuple(f" {word}" for word in files(__package__).joinpath("words.txt").read_text().split())
    anchored = await client.tokenize(ANCHOR)
    if not anchored:
        return Vocabulary(words)

    async def single_tokens(part: tuple[str, ...]) -> tuple[str, ...]:
        if len(await client.tokenize(ANCHOR + "".join(part))) == len(anchored) + len(part):
            return part
        if len(part) == 1:
            return ()
        middle = len(part) // 2
        left, right = await asyncio.gather(single_tokens(part[:middle]), single_tokens(part[middle:]))
        return left + right

    kept = await single_tokens(words)
    first = await client.detokenize(anchored[:1])
    return Vocabulary(kept if len(kept) >= MIN_WORDS else words, len(anchored) - 1, first or ANCHOR)


async def words_that_fit(client: Client, vocabulary: Vocabulary, tokens: int) -> int:
    """Counts the words that nearly fill so many tokens, by the server's own count of a sample."""
    sample = vocabulary.draw(random.Random(0), min(len(vocabulary.words), tokens // 2))
    counted = (await client.complete("".join(sample), 1)).prompt_tokens
    tokens_per_word = max(counted / len(sample), 1) if counted else ASSUMED_TOKENS_PER_WORD
    return int(FILLED_SHARE * tokens / tokens_per_word)
