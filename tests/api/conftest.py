import pytest

from tests.replayed_sweep import ReplayedSweep


@pytest.fixture
def replayed(cli, tmp_path, monkeypatch):
    """Sweeps get stored answers in the place of an engine's. Set `cell` to choose them."""
    monkeypatch.chdir(tmp_path)
    sweep = ReplayedSweep(cli, monkeypatch)
    sweep.launches = 0
    return sweep
