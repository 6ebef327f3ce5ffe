"""Finds where a model's reasoning ends, and where its answer does."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Ending:
    """Holds the endings that the client applies itself. As in lm-eval, `stops` count only after the reasoning."""

    stops: tuple[str, ...] = ()
    think_end_token: str | None = None

    def divide(self, text: str, reasoning: str, cut_short: bool) -> tuple[str, str]:
        """Returns the reasoning and the answer. `reasoning` is what the server sent in a field of its own."""
        token = self.think_end_token
        if token and token in text:
            answer = text.rpartition(token)[2].lstrip()
        elif reasoning:
            answer = text.lstrip()
        elif token and (cut_short or text.lstrip().startswith(token.replace("/", ""))):
            answer = ""
        else:
            answer = text
        return reasoning + text.removesuffix(answer), answer

    def before_stop(self, answer: str) -> str:
        for stop in self.stops:
            answer = answer.partition(stop)[0]
        return answer

    def is_reached(self, text: str, reasoning: str, new_chars: int) -> bool:
        """Says whether the last `new_chars` of a growing text completed a stop string in its answer."""
        if not any(stop in text[-(new_chars + len(stop)) :] for stop in self.stops):
            return False
        _, answer = self.divide(text, reasoning, cut_short=True)
        return self.before_stop(answer) != answer
