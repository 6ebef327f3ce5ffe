"""Generates word problems in gsm8k's format, for a machine without gsm8k. They are not gsm8k."""

import random

NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Farah", "Gus", "Hana", "Ivo", "June")
THINGS = ("apples", "books", "coins", "marbles", "pencils", "shells", "stamps", "tickets")


def _problem(rng: random.Random) -> dict[str, str]:
    name, things = rng.choice(NAMES), rng.choice(THINGS)
    a, b, c = rng.randint(6, 20), rng.randint(2, 9), rng.randint(2, 5)
    stories = [
        (f"has {a} {things} and finds {b} more", [(a, "+", b, a + b)]),
        (f"has {a} {things} and gives {c} away", [(a, "-", c, a - c)]),
        (f"has {c} boxes with {b} {things} in each", [(c, "*", b, c * b)]),
        (f"has {a} {things}, buys {b} and loses {c}", [(a, "+", b, a + b), (a + b, "-", c, a + b - c)]),
        (f"has {c} bags of {b} {things} and {a} loose ones", [(c, "*", b, c * b), (c * b, "+", a, c * b + a)]),
    ]
    story, steps = rng.choice(stories)
    lines = [f"That makes {x} {op} {y} = <<{x}{op}{y}={z}>>{z} {things}." for x, op, y, z in steps]
    return {
        "question": f"{name} {story}. How many {things} does {name} have now?",
        "answer": "\n".join([*lines, f"#### {steps[-1][-1]}"]),
    }


def generate() -> dict[str, list[dict[str, str]]]:
    rng = random.Random(0)
    by_question = {}
    for _ in range(2000):
        problem = _problem(rng)
        by_question[problem["question"]] = problem
    distinct = list(by_question.values())
    return {"train": distinct[:200], "test": distinct[200:1200]}
