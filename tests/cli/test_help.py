import subprocess
import sys

from harness.cli.help import MAIN_CELL_KEYS, MAIN_SWEEP_KEYS, sweep_help
from harness.config.keys import ALL_KEYS, CELL_KEYS
from harness.util.installation import CONF


def test_the_help_names_real_keys():
    assert set(MAIN_CELL_KEYS) <= {*CELL_KEYS, "flags.NAME", "prefill.KEY"}
    assert set(MAIN_SWEEP_KEYS) <= set(ALL_KEYS) - set(CELL_KEYS)


def test_every_preset_is_described_in_whole_sentences():
    lines = {line.split()[0]: line for line in sweep_help().splitlines() if line.startswith(" ")}
    assert "One cell" in lines["smoke"]
    for preset in CONF.glob("experiment/*.yaml"):
        assert lines[preset.stem].endswith(".")


def test_the_help_imports_nothing_slow():
    script = "import sys; from harness.cli.help import sweep_help; sweep_help(); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], cwd=CONF.parent, text=True).split()
    assert not {"hydra", "omegaconf", "pydantic", "numpy", "yaml"} & set(imported)
