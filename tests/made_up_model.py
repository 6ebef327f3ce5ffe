"""A model that adds the numbers of a question, for `mock_server`, and lm-eval tasks that it can solve."""

import json
import re
from dataclasses import dataclass, field

from tests.conftest import write_jsonl

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
RIVALS = (" yes", " no", " or", " if")
SOUND = (-0.01, -6.0, -7.0, -8.0, -12.0)
DAMAGED = (-0.9, -1.2, -1.8, -2.4, -3.0)  # 5.1 nats away on average, with the same winner.
SPELLINGS = {
    "ids": lambda token: f"token_id:{sum(token.encode())}",
    "stripped": str.lstrip,
    "byte pieces": lambda token: token.replace(" ", "\u0120"),
    "sentence pieces": lambda token: token.replace(" ", "\u2581"),
}


@dataclass
class Adder:
    """It says `musing` first. With `parser`, that goes into a field of its own. `asked` holds the questions' bodies."""

    dialect: str = "plain"
    logprobs: tuple[float, ...] = SOUND
    musing: str = ""
    parser: bool = False
    template_tokens: int = 10
    asked: list[dict] = field(default_factory=list)

    def __call__(self, body, _headers):
        stops = body.get("stop", [])
        if len(stops) > 4:
            return 400, "too many stop strings"
        prompt = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
        if "Question:" in prompt:
            self.asked.append(body)
        total = sum(map(int, re.findall(r"\d+", prompt.rpartition("Question:")[2])))
        musing = re.findall(r" \S+", self.musing)
        answer = re.findall(r" \S+", f" They make {total} when added up. Question: They make 0")
        events = []
        for position, token in enumerate([*musing, *answer][: body["max_tokens"]]):
            if token.strip() in stops:
                break
            events.append({"choices": [self._choice(body, token, position < len(musing))]})
        finish = "length" if len(events) == body["max_tokens"] else "stop"
        usage = {"prompt_tokens": self.template_tokens, "completion_tokens": len(events)}
        return [*events, {"choices": [{"finish_reason": finish}], "usage": usage}]

    def _choice(self, body, token, is_musing):
        spell = SPELLINGS.get(self.dialect, str)
        top = dict(zip(map(spell, (token, *RIVALS)), self.logprobs, strict=True))
        logprobs = {"tokens": [spell(token)], "top_logprobs": [top]}
        if self.dialect == "content" or "messages" in body:
            listed = [{"token": label, "logprob": logprob} for label, logprob in top.items()]
            logprobs = {"content": [listed[0] | {"top_logprobs": listed}]}
        choice = {"logprobs": logprobs if body.get("logprobs") else None}
        if "messages" in body:
            return choice | {"delta": {"reasoning" if is_musing and self.parser else "content": token}}
        return choice | {"text": token}


def write_task(folder, name="sums", questions=12, filter_name="strict-match", **generation_kwargs):
    rows = [
        {"question": f"{number} and {len(name)}?", "answer": str(number + len(name))} for number in range(questions)
    ]
    data = str(write_jsonl(folder / f"{name}.jsonl", rows))
    steps = [{"function": "regex", "regex_pattern": r"They make (\d+)", "group_select": -1}, {"function": "take_first"}]
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": data}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["Question:"]} | generation_kwargs,
        "filter_list": [{"name": filter_name, "filter": steps}],
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    path = folder / f"{name}.yaml"
    path.write_text(json.dumps(task))
    return path
