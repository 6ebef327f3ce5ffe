"""Writes the block that goes into the pull request of a tested checkout. It names no path of this machine."""

import re
from collections.abc import Sequence
from pathlib import Path

from harness.checkout.cells import SMALL
from harness.checkout.outcome import CellRun, Outcome
from harness.report.cells import emulated_graphs, failure_text, geometry_of, stand_ins, trace_of
from harness.report.markdown_text import as_text, bullets, grid, shell_block, table_row
from harness.report.pull_request import COMMIT_CHARS
from harness.util.installation import CONF
from harness.util.text import GLYPHS, count, shell

MAX_LISTED = 20
MAX_REASON_CHARS = 700
LOCAL_KEYS = ("name", "runs_dir", "reports_dir")
UNSAID_KEYS = (*LOCAL_KEYS, "dataset", "remeasure", "known_failures", "platform", "engine.python", "engine.env.")
ABSOLUTE_PATH = re.compile(r"(?<![\w./}])(~|/[^\s/'\",:()]+)(/[^\s/'\",:()]+)+")


def without_paths(text: str, root: Path) -> str:
    """Makes paths in the checkout and its snapshots relative, and keeps only the last name of any other."""

    def last_name(path: re.Match[str]) -> str:
        is_route = path[1] != "~" and not Path(path[1][:200]).exists()
        return path[0] if is_route else f"PATH_TO{path[2]}"

    text = re.sub(r"/[^\s'\"(]*/kvharness/checkouts/\w+/", "", text)
    text = re.sub(rf"(?<![\w./]){re.escape(str(root))}(?![\w.-])", ".", text)
    text = text.replace(f"{CONF.resolve()}/models/", "").replace(str(Path.home()) + "/", "~/")
    return ABSOLUTE_PATH.sub(last_name, text)


def rerun_command(outcome: Outcome, lines: Sequence[str], config_dir: Path | None) -> str:
    """Returns the command as it is typed in the checkout."""
    words = ["kvharness", "verify", "--checkout", ".", "--base", outcome.checkout.base[:COMMIT_CHARS]]
    for line in lines:
        key, _, value = line.partition("=")
        if key.lstrip("+").lower() in LOCAL_KEYS:
            continue
        if "/" in value and len(value) < 256 and Path(value).exists():
            line = f"{key}={Path(value).absolute()}"
        words.append(line)
    if config_dir:
        words.append(f"--config-dir={config_dir.absolute()}")
    return shell(without_paths(word, outcome.checkout.root) for word in words)


def settings_of(cell: CellRun) -> str:
    words = [word.replace("'", "") for word in cell.overrides if not word.lower().startswith(UNSAID_KEYS)]
    if set(SMALL.split()) <= set(words):
        words = [word for word in words if word not in SMALL.split()] + ["(small)"]
    return re.sub(r"\$\{shipped:models/([\w-]+)\}", r"\1", " ".join(words))


def how_it_ran(cell: CellRun) -> str:
    trace = trace_of(cell.judged)
    ways = [cell.judged.cell.platform.upper()]
    if trace and trace.interpreted:
        ways.append("Triton interpreted")
    if emulated_graphs(cell.judged):
        ways.append("graphs emulated")
    if stand_ins(cell.judged):
        ways.append("with stand-ins")
    return ", ".join(ways)


def _first_of(sentences: list[str]) -> list[str]:
    if len(sentences) > MAX_LISTED:
        return [*sentences[:MAX_LISTED], f"And {len(sentences) - MAX_LISTED:,} more."]
    return sentences


def _findings(outcome: Outcome) -> list[str]:
    sentences = []
    for cell in outcome.cells:
        trace = trace_of(cell.judged)
        if cell.finding == "known failure" and cell.judged.known_failure:
            sentences.append(f"{cell.name} has only a known failure: {cell.judged.known_failure.reason}")
        elif cell.finding in ("already there", "cannot run"):
            sentences.append(f"{cell.name}, {cell.finding}: {failure_text(cell.judged)}.")
        if trace and trace.smallest:
            sentences.append(f"Smallest case in {cell.name}: {trace.smallest}.")
    if len(outcome.gaps) > 1:
        sentences += _first_of([f"{gap}." for gap in outcome.gaps])
    if outcome.unreached and not outcome.failure:
        sentences.append("If you know a cell that runs it, add its overrides, such as backend=FLASH_ATTN on a GPU.")
    return sentences


def _lines(outcome: Outcome) -> list[str]:
    ran = sum(map(len, outcome.changed_lines(ran=True).values()))
    not_run = outcome.changed_lines(ran=False)
    total = ran + sum(map(len, not_run.values()))
    sentences = []
    if total:
        sentences.append(f"{ran:,} of {count(total, 'changed line')} ran.")
    if not outcome.failure:
        listed = [f"Not run: {file}: {', '.join(map(str, lines))}." for file, lines in not_run.items()]
        sentences += _first_of(listed)
    return sentences + _first_of([f"Not tested: {name} is no code." for name in outcome.checkout.changed_data])


def _setup(outcome: Outcome) -> list[str]:
    checkout = outcome.checkout
    tested = checkout.head[:COMMIT_CHARS] + " with uncommitted changes" * checkout.is_dirty
    sentences = [f"Tested {tested}, against the base {checkout.base[:COMMIT_CHARS]}."]
    for cell in outcome.cells:
        if version := geometry_of(cell.judged).vllm_version:
            whose = "The compiled parts are those of vLLM" if checkout.is_vllm else "It ran in vLLM"
            sentences.append(f"{whose} {version}, on {cell.judged.hardware}.")
    if used := sorted(set().union(*(stand_ins(cell.judged) for cell in outcome.cells))):
        sentences.append(f"Stand-ins: {'; '.join(used)}.")
    return list(dict.fromkeys(sentences))


def checkout_block(outcome: Outcome, command: str) -> str:
    root = outcome.checkout.root
    blocks = [f"## {GLYPHS[outcome.status]} kvharness: {outcome.status}"]
    blocks.append(as_text(without_paths(f"{outcome.reason}.", root), MAX_REASON_CHARS))
    rows = []
    for cell in outcome.cells:
        rows.append(table_row([cell.name, without_paths(settings_of(cell), root), how_it_ran(cell), cell.finding]))
    if rows:
        blocks.append(grid(["cell", "settings", "ran on", "result"], rows))
    sentences = [*_findings(outcome), *_lines(outcome), *_setup(outcome)]
    blocks.append(bullets([without_paths(sentence, root) for sentence in sentences], MAX_REASON_CHARS))
    return "\n\n".join([*blocks, shell_block(command)]) + "\n"
