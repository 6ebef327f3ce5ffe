"""A plan as a file, from which a worker on any machine rebuilds it."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from harness.config.schema import SweepConfig
from harness.core.cell import Cell
from harness.core.settings import TRACER
from harness.engine.launchers import vllm_variables
from harness.evals.session import Workload
from harness.evals.tasks import scorer_for
from harness.store.records import Manifest
from harness.store.run import RunFolder
from harness.sweep.plan import SweepPlan
from harness.util.files import write_atomic


@dataclass(frozen=True)
class JobSpec:
    """`variables` and `directory` are the sweep's own: a cluster's workers do not inherit them."""

    config: SweepConfig
    run: Path
    manifest: Manifest
    floors: dict[str, Cell]
    twin_hardware: dict[str, str]
    block_sizes: tuple[int, ...]
    clustered: bool
    variables: dict[str, str]
    directory: Path

    def plan(self, position: int) -> SweepPlan:
        """Enough of the plan to run the entry at this position."""
        run = RunFolder(self.run)
        config = self.config
        exam_id = self.manifest.entries[position].exam_id
        workloads = {}
        if exam_id != TRACER:
            exam = run.exam(exam_id)
            settings = (config.accuracy, config.probes, config.timing)
            workloads[exam_id] = Workload(exam, scorer_for(exam), *settings, self.block_sizes)
        return SweepPlan(config, run, self.manifest, workloads, self.floors, {}, self.twin_hardware)

    def adopt_surroundings(self) -> None:
        for name in vllm_variables():
            del os.environ[name]
        os.environ |= self.variables
        if self.directory.is_dir():
            os.chdir(self.directory)


def write_brief(plan: SweepPlan, path: Path) -> None:
    spec = JobSpec(
        config=replace(plan.config, cluster={}),  # It may hold credentials.
        run=plan.run.path.absolute(),
        manifest=plan.manifest,
        floors=plan.floors,
        twin_hardware=plan.twin_hardware,
        block_sizes=next((workload.block_sizes for workload in plan.workloads.values()), ()),
        clustered=bool(plan.config.cluster),
        variables=vllm_variables(),
        directory=Path.cwd(),
    )
    write_atomic(path, TypeAdapter(JobSpec).dump_json(spec))


def read_brief(path: Path) -> JobSpec:
    return TypeAdapter(JobSpec).validate_json(path.read_bytes())
