"""Holds the one rule that every typed key has an effect, or is refused."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from harness.config.engine_args import flags_of
from harness.config.keys import ARGS, KEY_OF, without_overlay
from harness.config.schema import SweepConfig
from harness.core.cell import AUTO, FLAG_PREFIX, Cell
from harness.core.serve_command import adds_up
from harness.core.settings import GSM8K, VLLM_GSM8K
from harness.engine.command import serve_command
from harness.util.errors import UsageError

EVALUATION_KEYS = (
    *("limit", "gsm8k_dir", "accuracy", "probes", "timing", "baseline", "floor", "gate"),
    *("margin", "require", "false_alarm_rate", "speed_margin", "early_stop"),
    *("transformers_reference", "reuse_baselines", "evaluation_dtype", "tracer.enabled"),
)
SWITCHES = ("tracer.enabled", "probes.enabled", "timing.concurrency")
SET_AT_LAUNCH = ("--host", "--port", "--uds", "--served-model-name")


def _is_under(key: str, sections: Sequence[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def why_unused(line: str, config: SweepConfig, cell: Cell) -> str | None:
    """Says why an override has no effect on a cell, or returns None if it has one."""
    key, _, value = line.lstrip("+~").partition("=")
    if not cell.is_evaluated and _is_under(key, EVALUATION_KEYS):
        return "only the tracer runs here. It is a key of the evaluation, which `kvharness sweep` adds"
    # Any file of the group `timing` but `thorough` may be what turned the timings off.
    if key in SWITCHES or (key == "timing" and "thorough" not in value.lower()):
        return None
    if _is_under(key, ["prefill"]) and not cell.prefill_side:
        return "no cell has a prefill server, which takes kv_connector=NixlConnector or a class path"
    if key.startswith(("baseline.prefill.", "floor.prefill.")) and "kv_connector" not in config.baseline | config.floor:
        return "neither the baseline nor the noise floor has a kv_connector"

    on_cpu = cell.platform == "cpu"
    asks_gsm8k = cell.dataset in (GSM8K, VLLM_GSM8K)
    # The keys, whether they go unused, and why.
    rules = [
        (["tracer"], cell.is_evaluated and not config.tracer.enabled, "tracer.enabled is false"),
        (["probes"], config.probes.enabled is False, "probes.enabled is false"),
        (["timing", "speed_margin"], not config.timing.concurrency, "timing.concurrency is empty"),
        (["gsm8k_dir"], not asks_gsm8k, "no cell is asked gsm8k"),
        (["accuracy.default_max_tokens"], config.accuracy.max_tokens, "accuracy.max_tokens wins over it"),
        (["window_layers"], not cell.window and key == "window_layers", "no cell has a window"),
        (["engine.chunk_tokens"], not cell.is_evaluated and cell.chunk_size != AUTO, "chunk_size wins over it"),
        (["devices", "compute_capability"], on_cpu, "the cells run on a CPU"),
        (["engine.pool_tokens", "fork"], not on_cpu, "the cells run on a GPU"),
        (["cores"], not (on_cpu or config.cluster), "the cells run on this machine's GPUs"),
        (["parallel"], on_cpu and not (config.cores or config.cluster), "on a CPU it needs cores= or launcher="),
    ]
    for keys, is_unused, reason in rules:
        if is_unused and _is_under(without_overlay(key), keys):
            return reason
    return None


def has_effect(line: str, config: SweepConfig, cells: Sequence[Cell]) -> bool:
    return not all(why_unused(line, config, cell) for cell in cells)


def refuse_unused(lines: Sequence[str], config: SweepConfig, cells: Sequence[Cell]) -> None:
    """Refuses the first override that has no effect on any cell."""
    for line in lines:
        if not has_effect(line, config, cells):
            key = line.lstrip("+~").partition("=")[0]
            raise UsageError(f"{key} would have no effect: {why_unused(line, config, cells[0])}")


def _overruled(cell: Cell) -> Iterator[tuple[str | None, str]]:
    """Yields each setting that the cell's engine will not follow: its key, if it has one, and a sentence."""
    if cell.prefill:
        for key, sentence in _overruled(cell.prefill):
            yield f"prefill.{key}", sentence
    command = serve_command(cell)
    earlier: dict[str, str] = {}
    for flag, value in flags_of(command.args):
        name = flag.removeprefix("--no-").removeprefix("--")
        given = f"{flag} {value}".strip()
        if flag in SET_AT_LAUNCH:
            yield ARGS, f"{flag} is ignored, since the harness sets it for each server"
        elif earlier.get(name, given) != given and not adds_up(flag):
            key = KEY_OF.get(f"--{name}", FLAG_PREFIX + name)
            yield key, f"{flag} is given twice: vLLM takes {given} and drops {earlier[name]}"
        earlier[name] = given
    for name, value in serve_command(replace(cell, env={})).env.items():
        if name != "PYTHONPATH" and command.env[name] != value:
            yield KEY_OF.get(name), f"engine.env.{name}={command.env[name]} replaces the cell's own {name}={value}"


def overruled_notes(cells: Sequence[Cell], typed_keys: Collection[str]) -> list[str]:
    """Refuses a typed key that another setting overrules, and returns a note for each overruled default."""
    notes = []
    for cell in cells:
        for key, sentence in _overruled(cell):
            if key in typed_keys:
                raise UsageError(f"{key} would have no effect: {sentence}")
            notes.append(f"{sentence}.")
    return notes
