"""`record` writes a video of the episode that the evaluation scored."""

import os
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence

import offsweep
from offsweep import InputError
from offsweep.storage import parquet_logs
from tests.support import (
    read_committed_files,
    record_pendulum_table,
    run_cli,
    run_in_process,
    tiny,
)

HEADLESS_ENV_VARS = {
    name: value for name, value in os.environ.items() if name not in ("DISPLAY", "MUJOCO_GL")
}


def run_sweep(**overrides):
    """Return the only run's id, and the episodes of its final policy."""
    store, plan = run_in_process(tiny(snapshots=0, **overrides))
    [run] = plan.manifest.runs
    files = read_committed_files(store).get(run.stages.get("evaluation"))
    return run.id, files and parquet_logs.decode_table(files["episodes.parquet"]).to_pylist()


def run_pendulum_sweep(env):
    dataset = {"data": record_pendulum_table(1), "env": env, "action_bounds": [-2, 2]}
    return run_sweep(datasets=[dataset])


def test_a_mujoco_episode_is_recorded_without_a_display():
    run_id, episodes = run_sweep()
    result = run_cli(
        "record", "store", run_id, "--out", "a.mp4", "--episode", 1, env=HEADLESS_ENV_VARS
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert (
        f"{episodes[1]['length']} steps and a return of {episodes[1]['return']:.1f}"
        in result.stdout
    )
    metadata, *frames = imageio_ffmpeg.read_frames("a.mp4")
    assert metadata["fps"] == 125 / 4  # every fourth step of Hopper
    assert len(frames) == 1 + np.ceil(episodes[1]["length"] / 4)
    first, last = (np.frombuffer(frames[index], np.uint8).astype(int) for index in (0, -1))
    assert first.std() > 20
    assert np.abs(first - last).max() > 50

    env_vars = HEADLESS_ENV_VARS | {"MUJOCO_GL": "glfw"}  # needs a display
    result = run_cli("record", "store", run_id, "--out", "b.mp4", env=env_vars)
    assert (result.returncode, "libegl1" in result.stderr) == (2, True)
    assert sorted(path.name for path in Path().glob("*mp4*")) == ["a.mp4"]


def test_a_gif_shows_the_evaluations_episode():
    run_id, episodes = run_pendulum_sweep({"id": "Pendulum-v1", "max_episode_steps": 20})
    recording = offsweep.record("store", run_id, "policy.gif")
    assert recording.episode_return == pytest.approx(episodes[0]["return"], rel=1e-12)
    with Image.open("policy.gif") as image:
        durations = [frame.info["duration"] for frame in ImageSequence.Iterator(image)]
    assert sum(durations) == 21 * 30  # ms
    for filename, message in ("policy.gif", "already exists"), ("a.avi", "use .mp4 or .gif"):
        with pytest.raises(InputError, match=message):
            offsweep.record("store", run_id, filename)


def test_a_run_needs_a_simulator_with_a_renderer():
    run_id, _ = run_pendulum_sweep(None)
    with pytest.raises(InputError, match="no simulator"):
        offsweep.record("store", run_id, "policy.gif")
    Path("blind.py").write_text(
        "from gymnasium.envs.classic_control import PendulumEnv\n"
        "class Blind(PendulumEnv):\n    metadata = dict(render_modes=[])\n"
    )
    run_id, _ = run_pendulum_sweep({"id": "blind.py:Blind", "max_episode_steps": 5})
    with pytest.raises(InputError, match="blind:Blind has no renderer"):
        offsweep.record("store", run_id, "policy.gif")
