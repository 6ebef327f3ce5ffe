"""The plugin of docs/pull-request.md, from its bug to its fix, on real engines."""

import json
import re
from pathlib import Path

import pytest

from tests.diagnose.test_after_verify import CHECKOUT, shell

pytestmark = [pytest.mark.engine, pytest.mark.long]


def test_a_failure_is_new_then_already_there_and_then_gone(tmp_path):
    _, make, verify, _ = re.findall(r"```sh\n(.*?)```", (CHECKOUT / "docs/pull-request.md").read_text(), re.DOTALL)
    assert shell(make, tmp_path).returncode == 0
    folder = tmp_path / "my-backend"

    def verified(edit):
        command = verify.partition("#")[0] + f"--json runs_dir={tmp_path}/runs reports_dir={tmp_path}/reports"
        run = shell(f"{edit}\n{command}", folder)
        print(json.loads(run.stdout)["markdown"])
        return run.returncode, json.loads(run.stdout)

    code, result = verified("")
    assert (code, [cell["finding"] for cell in result["cells"]]) == (1, ["new failure"])
    assert "Smallest case" in result["markdown"] and str(tmp_path) not in result["markdown"]
    replayed = shell(f"python {Path(result['cells'][0]['directory'], 'replay', 'replay.py')}", tmp_path)
    assert replayed.returncode == 1 and result["commit"] in replayed.stdout and "on vLLM '0." in replayed.stdout

    code, result = verified("git add . && git commit -qm Add && sed -i 's/.long()/.to(torch.long)/' my_backend.py")
    assert (code, result["cells"][0]["finding"]) == (3, "already there")
    assert json.loads((tmp_path / "reports/checkout/status.json").read_text())["exit_code"] != 0

    code, result = verified("sed -i 's/torch.uint8/torch.int32/' my_backend.py")
    assert (code, result["lines_run"], result["lines_not_run"]) == (0, {"my_backend.py": [10]}, {})
    assert not list(folder.rglob("__pycache__"))
