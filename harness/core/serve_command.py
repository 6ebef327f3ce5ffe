"""A `vllm serve` command line as data."""

import shlex
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ServeCommand:
    """`args` follow the model. Host, port and served name are added at launch."""

    model: str
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    python: str | None = None

    def shell(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " ".join([*variables, shlex.join(["vllm", "serve", self.model, *self.args])])
