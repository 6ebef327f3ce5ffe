"""Runs both checks on each cell of a grid."""

from typing import Any

from harness.api.arguments import StrPath, as_path, checked
from harness.api.isolation import isolated
from harness.api.result import Result
from harness.api.sweep_grid import GridRequest, typed_lines


@checked
@isolated()
def sweep(
    *overrides: str,
    config_dir: StrPath | None = None,
    dry_run: bool = False,
    check: bool = False,
    quiet: bool = False,
    from_file: StrPath | None = None,
    **keys: Any,
) -> Result:
    """Runs a grid of engine configurations against their baseline, and writes the report.

    `overrides` are Hydra's, as on the command line. `keys` are config keys, and win over them: a list sweeps an
    axis, and a dict sets nested keys. `dry_run` lists the cells; `check` also asks the backends what they refuse.
    `from_file` is a config or list file of vLLM's own accuracy tests, over which the other arguments are laid.
    """
    request = GridRequest(config_dir, dry_run, check, quiet)
    if from_file is None:
        return request.run(overrides, keys)

    from harness.api.from_file import sweep_files

    return sweep_files(as_path(from_file), typed_lines(overrides, keys), request)
