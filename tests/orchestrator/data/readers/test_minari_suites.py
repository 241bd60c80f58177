"""Minari's D4RL suites: Dict observations, evaluation environments and success rates."""

import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import gymnasium as gym
import minari
import numpy as np
import onnxruntime
import pytest
import torch

import offsweep
from offsweep import InputError
from offsweep.data.sources import resolve_source
from offsweep.policy import Policy
from offsweep.simulation import robotics
from offsweep.simulation.environment import Environment
from offsweep.simulation.spaces import describe_observation_space
from offsweep.simulation.vector_env import update_success
from offsweep.spec.minari_ids import resolve_minari_id
from tests.mazes import (
    create_oscillator,
    create_waypoint_controller,
    make_robotics_env,
    write_minari_dataset,
)
from tests.support import run_in_process, tiny

EVALUATION_MAP = [[1] * 5, [1, "g", 0, 0, 1], [1, 1, 1, 0, 1], [1, 0, 0, 0, 1], [1] * 5]
KITCHEN_TASKS = ["microwave", "kettle"]


def write_point_maze(episode_count, **options):
    env = make_robotics_env("PointMaze_UMaze-v3", continuing_task=False)
    controller = create_waypoint_controller(env)
    return write_minari_dataset(
        "D4RL/pointmaze/umaze-v2", env, controller, episode_count, **options
    )


def edit_metadata(dataset_id, edit):
    path = Path(os.environ["MINARI_DATASETS_PATH"], dataset_id, "data/metadata.json")
    metadata = json.loads(path.read_text())
    edit(metadata)
    path.write_text(json.dumps(metadata))


def test_a_dict_observation_is_flattened_by_sorted_key_in_the_dataset_and_the_simulator():
    write_point_maze(2)
    source = resolve_source("D4RL/pointmaze/umaze-v2")
    dataset = source.load_dataset()
    stored = minari.load_dataset("D4RL/pointmaze/umaze-v2")[0].observations
    keys = "achieved_goal", "desired_goal", "observation"
    expected = np.concatenate([stored[key][0] for key in keys], dtype="f4")
    assert dataset.observation_names[1:3] == ["achieved_goal[1]", "desired_goal[0]"]
    assert np.array_equal(dataset.observations[0], expected)
    with source.environment.make() as env:
        assert np.array_equal(env.reset(seed=0)[0], expected)


def test_the_order_does_not_depend_on_that_of_the_space():
    box = gym.spaces.Box(0, 1, (2,))
    inner = gym.spaces.Dict([("y", gym.spaces.Box(0, 1, (2, 3))), ("x", gym.spaces.Box(0, 1, ()))])
    obs_dim, layout = describe_observation_space(gym.spaces.Dict([("b", box), ("a", inner)]), "it")
    assert (obs_dim, [field.name for field in layout]) == (9, ["a/x", "a/y", "b"])
    for space in gym.spaces.Discrete(3), gym.spaces.Box(0, 255, (8, 8, 3), np.uint8):
        with pytest.raises(InputError, match=r"the observation camera is .* discrete .* images"):
            describe_observation_space(gym.spaces.Dict(a=box, camera=space), "the observation")


@pytest.mark.parametrize(
    ("d4rl_id", "env_id", "kwargs", "obs_dim"),
    [
        ("antmaze-umaze-v2", "AntMaze_UMaze-v4", {}, 2 + 2 + 27),
        ("pen-human-v1", "AdroitHandPen-v1", {}, 45),
        ("kitchen-mixed-v0", "FrankaKitchen-v1", {"tasks_to_complete": KITCHEN_TASKS}, 8 + 8 + 59),
    ],
)
def test_a_sweep_on_a_d4rl_id_reports_a_success_rate(d4rl_id, env_id, kwargs, obs_dim):
    minari_id = resolve_minari_id(d4rl_id)
    env = make_robotics_env(env_id, max_episode_steps=8, **kwargs)
    write_minari_dataset(minari_id.removeprefix("minari:"), env, create_oscillator(env), 2)
    _, plan = run_in_process(tiny(datasets=[d4rl_id], snapshots=0))
    [run] = plan.manifest.runs
    assert run.dataset == minari_id
    assert "gymnasium-robotics" in plan.nodes[run.stages["evaluation"]].settings["simulator"]
    assert offsweep.report("store").runs["success_rate"].tolist() == [0]

    offsweep.export("store", run.id, "policy.safetensors")
    policy = Policy.from_bytes(Path("policy.safetensors").read_bytes())
    assert policy.obs_dim == obs_dim
    assert env.action_space.contains(policy(env.reset(seed=0)[0]))


def test_old_ids_have_minari_counterparts():
    ids = (
        "d4rl:maze2d-large-dense-v1",
        "antmaze-medium-play-v0",
        "door-cloned-v1",
        "hopper-medium-v2",
    )
    assert list(map(resolve_minari_id, ids)) == [
        "minari:D4RL/pointmaze/large-dense-v2",
        "minari:D4RL/antmaze/medium-play-v1",
        "minari:D4RL/door/cloned-v2",
        "hopper-medium-v2",
    ]


def test_an_episode_succeeds_if_it_reaches_the_goal_on_any_step():
    assert update_success(None, {"x": 1}) is None
    assert update_success(None, {"success": np.False_}) is False
    assert update_success(True, {"success": False}) is True
    assert update_success(False, {"is_success": np.float32(1)}) is True
    kitchen_info = {"tasks_to_complete": KITCHEN_TASKS, "episode_task_completions": ["kettle"]}
    assert update_success(None, kitchen_info) is False
    assert update_success(False, kitchen_info | {"episode_task_completions": KITCHEN_TASKS}) is True


def test_policies_are_evaluated_in_the_evaluation_environment_without_recording_wrappers():
    evaluation_env = make_robotics_env("PointMaze_UMaze-v3", maze_map=EVALUATION_MAP)
    write_point_maze(1, eval_env=evaluation_env, ref_min_score=0, ref_max_score=200)

    def add_monitor(metadata):
        spec = json.loads(metadata["eval_env_spec"])
        entry_point = "stable_baselines3.common.monitor:Monitor"
        spec["additional_wrappers"] = [{"name": "", "entry_point": entry_point, "kwargs": None}]
        metadata["eval_env_spec"] = json.dumps(spec)

    edit_metadata("D4RL/pointmaze/umaze-v2", add_monitor)
    source = resolve_source("maze2d-umaze-v1")
    assert source.environment.kwargs["maze_map"] == EVALUATION_MAP
    assert not source.environment.wrappers
    assert source.reference_returns == (0, 200)
    # The dataset's episodes end at the goal and the evaluation's go on, so their returns differ.
    assert offsweep.data.info("maze2d-umaze-v1")["score"] is None
    # The reference returns do not hold in the maze with random goals.
    other_source = resolve_source({"ref": "maze2d-umaze-v1", "env": "PointMaze_UMaze-v3"})
    assert other_source.reference_returns is None


def test_every_exported_format_takes_the_dict_observation():
    write_point_maze(2)
    _, plan = run_in_process(tiny(datasets=["maze2d-umaze-v1"], snapshots=0))
    results = offsweep.report("store").results
    assert results["measure"].tolist() == ["return", "success_rate"]
    assert results["behaviour_policy"].tolist() == [1, 1]
    for extension in "safetensors", "onnx", "pt2":
        metadata = offsweep.export("store", plan.manifest.runs[0].id, f"policy.{extension}")
    obs, _ = make_robotics_env("PointMaze_UMaze-v3").reset(seed=5)
    policy = Policy.from_bytes(Path("policy.safetensors").read_bytes())
    expected = policy(np.concatenate([obs[key] for key in metadata["inputs"]]))
    assert np.array_equal(policy(obs), expected)

    batch = {key: value[None].astype("f4") for key, value in obs.items()}
    [[action]] = onnxruntime.InferenceSession("policy.onnx").run(["action"], batch)
    assert action == pytest.approx(expected, abs=1e-5)
    module = torch.export.load("policy.pt2").module()
    [action] = module({key: torch.tensor(value) for key, value in batch.items()})
    assert action.numpy() == pytest.approx(expected, abs=1e-5)


def test_a_maze_leaves_no_file_in_the_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Environment("PointMaze_UMaze-v3").get_spaces()
    assert not list(tmp_path.glob("*.xml"))


def test_a_missing_extra_is_named():
    write_point_maze(1)
    robotics.register_environments.cache_clear()
    with (
        mock.patch.dict(sys.modules, {"gymnasium_robotics.utils.mujoco_utils": None}),
        pytest.raises(InputError, match=r"gymnasium-robotics is not installed.*\[robotics\]"),
    ):
        offsweep.data.load("maze2d-umaze-v1")


@pytest.mark.slow
def test_bc_reaches_most_of_the_controllers_success_rate_on_point_maze():
    controller_rate = write_point_maze(300)
    settings = {"steps": 4000, "hidden": [64, 64], "batch_size": 256, "actor_lr": 2e-3}
    evaluation = {"episodes": 100, "curve_episodes": 0}
    run_in_process(tiny(datasets=["maze2d-umaze-v1"], evaluation=evaluation, **settings))
    [success_rate] = offsweep.report("store").runs["success_rate"]
    print(f"The controller succeeds in {controller_rate:.0%}, and BC in {success_rate:.0%}.")
    assert controller_rate > 0.95
    assert success_rate >= 0.8 * controller_rate
