"""Runs the chosen cells on a working tree, one by one, and each that does not pass on its base too."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from harness.analysis.judged_run import JudgedCell
from harness.analysis.judging import judge_run
from harness.checkout.cell_map import CellMap, MeasuredCell
from harness.checkout.cells import CELLS, PLUGIN_CELLS, overrides_of, plugin_overrides
from harness.checkout.changes import changes_in
from harness.checkout.choice import Chooser
from harness.checkout.outcome import CellRun, Finding, Outcome, finding_of
from harness.checkout.repository import Checkout
from harness.checkout.snapshot import Layout, tree_layout, write_snapshot
from harness.checks.tracer import run_tracer
from harness.config.compose import read_command_line
from harness.config.grid import Grid, expand
from harness.config.keys import is_cell_key
from harness.config.named_inputs import check_named_inputs
from harness.config.override_line import literal
from harness.config.schema import SweepConfig
from harness.core.cell import Cell, Result
from harness.engine.build import Build, find_build
from harness.engine.launchers import Launchers
from harness.engine.server import Timeouts
from harness.engine.stamps import stamps_remembered
from harness.report.cells import trace_of
from harness.store.records import Entry
from harness.sweep.new_version import VersionCheck
from harness.sweep.plan import SweepPlan, make_plan, now
from harness.util.errors import UsageError

OWN = "yours"
FOR_EVERY_CELL = ("engine.python", "engine.env.")
CHOOSE_CELLS = ("experiment", "parts", "platform", "canary")
NAME_A_PLUGIN = ("backend", "kv_connector", "allocator", "experiment")
PLUGIN_CELL_S = 30
SPARE_REQUESTS = 20


@dataclass(frozen=True)
class Request:
    """Holds the user's overrides. Those in `implied` give way to them."""

    lines: tuple[str, ...]
    implied: tuple[str, ...]
    config: SweepConfig
    config_dir: Path | None

    @cached_property
    def settings(self) -> list[str]:
        """Lists the overrides that hold for every cell, as opposed to those that describe cells of the user's own."""
        settings = []
        for line in self.lines:
            for key in read_command_line([line]).keys[:1]:
                if key.startswith(FOR_EVERY_CELL) or not (is_cell_key(key) or key in CHOOSE_CELLS):
                    settings.append(line)
        return settings


class CheckoutTest:
    """Reads the change at once, and raises UsageError for one that cannot be tested."""

    def __init__(self, checkout: Checkout, request: Request, say: Callable[[str], None]) -> None:
        self.checkout = checkout
        self.request = request
        self.say = say
        if checkout.changed_compiled and not request.config.engine.python:
            raise UsageError(
                f"compiled sources have changed, such as {checkout.changed_compiled[0]}. "
                "Build the checkout, and name that build's Python with engine.python="
            )
        self.modules = checkout.modules()
        self.base_modules = checkout.base_of_changed_modules()
        self.changes = []
        for file, old_source in self.base_modules.items():
            self.changes += changes_in(file, old_source, self.modules.get(file))
        self.cells: list[CellRun] = []
        self.entries: list[Entry] = []

    @cached_property
    def build(self) -> Build:
        return find_build(self.request.config.engine.python)

    @cached_property
    def chooser(self) -> Chooser:
        if self.checkout.is_vllm:
            return Chooser(self.changes, CellMap.load(), self.build)
        cells = tuple(MeasuredCell(name, PLUGIN_CELL_S) for name in PLUGIN_CELLS)
        return Chooser(self.changes, CellMap("", cells, {}), self.build)

    @cached_property
    def layout(self) -> Layout:
        return tree_layout(self.checkout, self.modules, self.build, self.request.config.engine.python)

    @cached_property
    def tree(self) -> Path:
        changed = {file: self.modules[file] for file in self.base_modules if file in self.modules}
        return write_snapshot(self.layout | changed, self.checkout.head, self.checkout.is_dirty)

    @cached_property
    def base(self) -> Path:
        layout = {file: content for file, content in (self.layout | self.base_modules).items() if content is not None}
        return write_snapshot(layout, self.checkout.base, is_dirty=False)

    @cached_property
    def plugin(self) -> list[str]:
        if set(read_command_line(self.request.lines).keys) & set(NAME_A_PLUGIN):
            return []
        if found := plugin_overrides(self.modules):
            return found
        raise UsageError(
            f"{self.checkout.root} is no checkout of vLLM, and no class in it descends from a backend or a connector. "
            "Name yours with backend=my_package.MyBackend or kv_connector=my_package.MyConnector"
        )

    def _overrides(self, name: str) -> list[str]:
        if not self.checkout.is_vllm:
            return [*overrides_of(PLUGIN_CELLS[name]), *self.plugin]
        if name != OWN:
            return ["platform=cpu", *overrides_of(CELLS[name])]
        # Unless the user names a backend, their cells get the one that runs the change.
        likeliest = Chooser(self.changes, self.chooser.map, self.build).next_cell() or "plain"
        backends = [word for word in CELLS[likeliest].split() if word in ("backend=TRITON_ATTN", "backend=ROCM_ATTN")]
        return overrides_of(" ".join(["backend=auto", "block_size=auto", *backends]))

    def grid(self, name: str, snapshot: Path, more: Sequence[str] = ()) -> Grid:
        request = self.request
        lines = request.settings if self.checkout.is_vllm and name != OWN else request.lines
        python_path = filter(None, [str(snapshot), request.config.engine.env.get("PYTHONPATH")])
        lines = [*lines, *more, literal("engine.env.PYTHONPATH", ":".join(python_path))]
        grid = expand(lines, request.config_dir, verify=True, implied=[*request.implied, *self._overrides(name)])
        check_named_inputs(grid)
        entries = [replace(entry, cell=self._outside_the_checkout(entry.cell)) for entry in grid.entries]
        return replace(grid, entries=tuple(entries))

    def _outside_the_checkout(self, cell: Cell) -> Cell:
        """Drops a YAML file's `python_path` where it leads to the working tree, which would hide the snapshot."""
        own = (self.checkout.root, self.checkout.root / "src")
        extensions = []
        for extension in cell.extensions:
            others = tuple(folder for folder in extension.python_path if Path(folder).resolve() not in own)
            extensions.append(replace(extension, python_path=others))
        prefill = cell.prefill and self._outside_the_checkout(cell.prefill)
        return replace(cell, extensions=tuple(extensions), prefill=prefill)

    def first_cells(self) -> list[str]:
        """Names the cells that run whatever the map says: the user's own, or any one for a change that it lacks."""
        if not (self.changes or self.checkout.changed_compiled):
            return []
        if self.checkout.is_vllm and len(self.request.settings) < len(self.request.lines):
            return [OWN]
        return [] if self.changes else ["plain"]

    def _plan(self, name: str, snapshot: Path, more: Sequence[str]) -> SweepPlan:
        with stamps_remembered():
            return make_plan(self.grid(name, snapshot, more), "", self.say)

    def _launch(self, name: str, plan: SweepPlan, entry: Entry, on_tree: JudgedCell | None = None) -> JudgedCell:
        """With `on_tree`, this is the base's turn. It ends well past the request at which the tree had failed."""

        def say(phase: str) -> None:
            self.say(f"{name} on the base: {phase}" if on_tree else f"{name}: {phase}")

        folder = plan.run.cell(entry.id)
        folder.begin(entry.cell)
        max_requests = float("inf")
        if on_tree and on_tree.broken and (trace := trace_of(on_tree)):
            max_requests = 2 * trace.requests + SPARE_REQUESTS
        result = plan.result_without_launch(entry)
        if not result and (problem := self.version_check.problem(entry.cell, folder, say)):
            result = Result("error", problem)
        if not result:
            check = partial(run_tracer, entry.cell, plan.config.tracer, self.launchers, folder, self.timeouts, say)
            result = check(reduce=not on_tree, excused=entry.known_failures, max_requests=max_requests)
        folder.save(replace(result, finished_at=now()))
        return judge_run(plan.run, replace(plan.manifest, entries=(entry,))).cells[0]

    def _finding(self, name: str, number: int, judged: JudgedCell, more: Sequence[str]) -> Finding:
        if judged.verdict.status == "pass":
            return "pass"
        cell_map = self.chooser.map
        fails_as_released = any(cell.name == name and cell.known_failure for cell in cell_map.cells)
        if judged.excused and fails_as_released and self.build.version == cell_map.vllm_version:
            return "known failure"
        if self.checkout.changed_compiled:  # The base would run the same build.
            return "failure" if judged.broken else "no verdict"
        self.say(f"{name}: {judged.verdict.status}, so it runs on the base too")
        self.launchers.lines.paths = ()
        on_base = None
        with suppress(UsageError):
            plan = self._plan(name, self.base, more)
            on_base = self._launch(name, plan, plan.manifest.entries[number], judged)
        finding = finding_of(judged, on_base)
        return "no verdict" if finding == "cannot run" and name == OWN else finding

    def _check(self, name: str, more: Sequence[str] = ()) -> None:
        plan = self._plan(name, self.tree, more)
        if not self.cells:
            self.manifest = plan.manifest
        for number, entry in enumerate(plan.manifest.entries):
            if self.outcome().failure:
                return
            self.launchers.lines.paths = sorted({self.tree / target.file for target in self.chooser.missing})
            self.launchers.lines.ran = {}
            judged = self._launch(name, plan, entry)
            ran = self.launchers.lines.ran
            cell = CellRun(name, entry.overrides, judged, self._finding(name, number, judged, more))
            self.say(f"{name}: {cell.finding} ({judged.result.seconds:.0f} s)")
            self.cells.append(cell)
            if cell.agreed or cell.is_red:
                self.chooser.note(ran, self.tree)
            if cell.finding != "cannot run":
                self.entries.append(entry)

    def outcome(self) -> Outcome:
        ran = frozenset(self.chooser.ran if self.cells else ())
        return Outcome(self.checkout, tuple(self.changes), tuple(self.cells), ran)

    def run(self) -> Outcome:
        """Stops at the first new failure."""
        if not (self.changes or self.checkout.changed_compiled):
            return self.outcome()
        config = self.request.config
        self.timeouts = Timeouts(config.start_timeout_s, config.request_timeout_s)
        with Launchers(config.fork) as self.launchers:
            self.version_check = VersionCheck(self.launchers, self.timeouts)
            for name in self.first_cells():
                self._check(name)
            while not self.outcome().failure and (chosen := self.chooser.next_cell()):
                self._check(chosen)
            passed = [cell.name for cell in self.cells if cell.agreed]
            if not self.outcome().failure and (chosen := self.chooser.cell_for_more_requests(passed)):
                self.say("Some changed lines have not run, so more requests are drawn")
                self.launchers.lines.launch_stride = 1
                effort = 2 * self.grid(chosen, self.tree).config.tracer.effort
                self._check(chosen, [f"tracer.seed={config.tracer.seed + 1}", f"tracer.effort={effort:g}"])
        return self.outcome()
