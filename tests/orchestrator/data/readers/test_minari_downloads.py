"""A download starts only for a supported dataset, and its messages go to standard error."""

import json
import os
import shutil
from pathlib import Path

import gymnasium as gym
import minari
import pytest

import offsweep
from tests.orchestrator.data.test_formats import record_minari_dataset
from tests.support import record_pendulum_table, run_cli


def publish_dataset(monkeypatch, env_id, dataset_id):
    """Move a new dataset to a directory that stands in for Minari's server. Return its old path."""
    record_minari_dataset(gym.make(env_id), dataset_id)
    local_path = Path(os.environ["MINARI_DATASETS_PATH"], dataset_id)
    shutil.move(local_path, "server")
    metadata = json.loads(Path("server/data/metadata.json").read_text())

    def download_dataset(dataset_id):
        print(f"Downloading {dataset_id} from Farama servers...")
        shutil.copytree("server", local_path)

    monkeypatch.setattr(minari, "list_remote_datasets", lambda prefix: {dataset_id: metadata})
    monkeypatch.setattr(minari, "download_dataset", download_dataset)
    return local_path


def test_an_unsupported_dataset_is_rejected_before_its_download(monkeypatch):
    local_path = publish_dataset(monkeypatch, "CartPole-v1", "test/remote-v0")
    with pytest.raises(offsweep.InputError, match="action space is Discrete"):
        offsweep.data.load("minari:test/remote-v0")
    assert not local_path.exists()


def test_minaris_download_messages_go_to_standard_error(monkeypatch, capsys):
    publish_dataset(monkeypatch, "Pendulum-v1", "test/remote-v0")
    assert offsweep.data.info("minari:test/remote-v0")["transitions"] == 3 * 200  # episodes × steps
    output = capsys.readouterr()
    assert output.out == ""
    assert "Downloading test/remote-v0" in output.err


def test_an_environment_that_prints_does_not_corrupt_the_json():
    Path("printing_env.py").write_text(
        "from gymnasium.envs.classic_control import PendulumEnv as PrintingEnv\nprint('Welcome')\n"
    )
    record_pendulum_table(1).to_csv("log.csv", index=False)
    options = "--env", "printing_env.py:PrintingEnv", "--set", "env.max_episode_steps=200", "--json"
    result = run_cli("data", "info", "log.csv", *options)
    assert json.loads(result.stdout)["episodes"] == 1
    assert "Welcome" in result.stderr
