import os
import sys

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

os.environ["OMP_NUM_THREADS"] = "1"  # the same as in a Ray worker
pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True)
def shorten_analysis_training(monkeypatch):
    """Train the ensemble and the BC policy of `diagnose` and `ope` for 10 steps by default."""
    monkeypatch.setattr("offsweep.planning.dynamics_planner.MIN_DEFAULT_STEPS", 10)
    monkeypatch.setattr("offsweep.planning.dynamics_planner.ROWS_PER_STEP", 10**12)


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Isolate each test from the user's caches, the network and other tests' temporary modules."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path / "d4rl"))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setenv("OFFSWEEP_D4RL_URL", "http://127.0.0.1:9")  # refuses connections
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
