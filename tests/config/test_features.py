from harness.core.evidence import Geometry
from harness.engine.command import serve_command
from harness.engine.features import feature_mismatches
from tests.config.test_config import grid
from tests.conftest import ONE_CELL


def test_the_runner_is_an_axis_and_stays_out_of_the_baseline():
    (group,) = grid(*ONE_CELL, "runner=V1,v2")
    cells = [group.baseline.cell, *(member.cell for member in group.members)]
    assert [serve_command(cell).env.get("VLLM_USE_V2_MODEL_RUNNER") for cell in cells] == [None, "0", "1"]
    assert [len(feature_mismatches(cell, Geometry(runner="v1"))) for cell in cells] == [0, 0, 1]
