"""`history` is stacked in the same way by the dataset, the simulator and an exported policy."""

import io
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import offsweep
from examples.daily_logs import plant
from offsweep import InputError
from offsweep.data.quality.dynamics_replay import measure_replay_errors
from offsweep.data.readers import hdf5
from offsweep.data.sources import resolve_source
from offsweep.policy import Policy
from offsweep.runners.evaluation import restore_environment
from offsweep.simulation.simulator import Simulator, create_episode_rng, draw_reset_seed
from tests.support import read_committed_files, record_pendulum_table, run_in_process, tiny


def test_a_history_is_oldest_first_and_never_crosses_an_episodes_start():
    data = {
        "episode": [0, 0, 0, 1, 1],
        "obs": [1, 2, 3, 7, 8],
        "next_obs": [2, 3, 4, 8, 9],
        "action": [10, 20, 30, 70, 80],
        "reward": [0] * 5,
    }
    dataset = offsweep.data.load({"data": data, "history": 3, "action_bounds": [0, 100]})
    assert dataset.observation_names == [
        *("obs[t-2]", "action[t-2]", "obs[t-1]", "action[t-1]", "obs")
    ]
    # Before the start, the observation is the first one, and the action is the bounds' midpoint.
    assert dataset.observations.tolist() == [
        [1, 50, 1, 50, 1],
        [1, 50, 1, 10, 2],
        [1, 10, 2, 20, 3],
        [7, 50, 7, 50, 7],
        [7, 50, 7, 70, 8],
    ]
    assert dataset.next_observations[[2, 4]].tolist() == [[2, 20, 3, 30, 4], [7, 70, 8, 80, 9]]


def test_a_history_is_rejected_where_there_is_none():
    rng = np.random.default_rng(0)
    data = {name: rng.normal(size=100) for name in ("obs", "next_obs", "action", "reward")}
    with pytest.raises(InputError, match="history needs the rows of whole episodes"):
        offsweep.data.load({"data": data, "history": 2})
    with pytest.raises(InputError, match="history is not for det"):
        offsweep.data.load({"ref": "det:hopper-medium", "history": 2})


def test_the_simulator_reproduces_the_datasets_histories():
    source = resolve_source({"data": record_pendulum_table(2), "env": "Pendulum-v1", "history": 3})
    dataset = source.load_dataset()
    assert source.reference_returns is None
    with source.evaluation_environment.make() as env:
        histories = [env.reset(seed=0)[0]] + [env.step(action)[0] for action in dataset.actions[:9]]
    assert np.array_equal(histories, dataset.observations[:10])
    # `diagnose` restores a state from a history.
    assert measure_replay_errors(dataset, source.evaluation_environment).is_within_tolerance


def test_a_history_keeps_the_reference_returns_of_its_task():
    offsweep.data.collect("Hopper-v4", "hopper-medium", 60, "hopper.hdf5")
    info = offsweep.data.info({"path": "hopper.hdf5", "env": "Hopper-v4", "history": 2})
    assert info["observation_size"] == 11 + 3 + 11
    assert info["score"] is not None


def create_onnx_step(path):
    session = onnxruntime.InferenceSession(path)
    names = ["observation", "history", "is_first"]
    return lambda *inputs: session.run(["action", "next_history"], dict(zip(names, inputs)))  # noqa: B905


def create_pt2_step(path):
    module = torch.export.load(path).module()
    return lambda *inputs: [tensor.numpy() for tensor in module(*map(torch.tensor, inputs))]


def test_every_exported_format_stacks_the_history_as_the_simulator_does():
    entry = {"data": record_pendulum_table(2), "env": "Pendulum-v1", "history": 3}
    store, plan = run_in_process(tiny(datasets=[entry]))
    [run] = plan.manifest.runs
    files = read_committed_files(store)
    assert hdf5.read_dataset(io.BytesIO(files[run.stages["dataset"]]["dataset.hdf5"])).obs_dim == 11
    environment = restore_environment(plan.nodes[run.stages["evaluation"]].settings)
    with Simulator(environment) as simulator:
        stored_policy = Policy.from_bytes(files[run.policy]["policy.safetensors"])
        [episode] = simulator.generate_episodes(stored_policy, rng_seed=0, episode_count=1)
    expected_actions = episode.actions[:20]

    def run_plain_environment(compute_action):
        env, actions = gym.make("Pendulum-v1"), []
        obs, _ = env.reset(seed=draw_reset_seed(create_episode_rng(0, 0)))
        for _ in expected_actions:
            actions.append(compute_action(obs))
            obs, *_ = env.step(actions[-1])
        return np.array(actions)

    for extension, create_step in ("onnx", create_onnx_step), ("pt2", create_pt2_step):
        offsweep.export("store", run.id, f"policy.{extension}")
        step, state = create_step(f"policy.{extension}"), [np.full((1, 8), np.nan, "f4"), True]

        def compute_action(obs, step=step, state=state):
            action, next_history = step(obs[None], state[0], np.array([state[1]]))
            state[:] = next_history, False
            return action[0]

        assert run_plain_environment(compute_action) == pytest.approx(expected_actions, abs=1e-4)

    offsweep.export("store", run.id, "policy.safetensors")
    policy = Policy.from_bytes(Path("policy.safetensors").read_bytes())
    controller = policy.start_episode()
    assert run_plain_environment(controller) == pytest.approx(expected_actions, abs=1e-4)
    controller(np.array([1.0, 0, 0]), previous_action=np.array([1.5]))
    assert controller.history[-4:].tolist() == [1.5, 1, 0, 0]
    with pytest.raises(ValueError, match="start_episode"):
        policy(np.zeros(3))


def get_history_finding(entry):
    [finding] = [finding for finding in offsweep.data.check(entry) if finding.topic == "history"]
    return finding


def test_check_suggests_a_history_for_a_hidden_integrator():
    log = pd.concat(plant.simulate_day(plant.PidController(), day) for day in range(20, 24))
    columns = {"observation": ["level", "target"], "action": "valve"}
    finding = get_history_finding({"data": log, "columns": columns, "reward_expression": "level"})
    assert finding.level == "warning"
    assert finding.message.endswith(("set history: 2.", "set history: 3."))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hopper-medium", "walker2d-expert", "halfcheetah-medium"])
def test_check_suggests_no_history_for_a_policy_without_memory(name):
    assert get_history_finding({"ref": f"det:{name}", "transitions": 20_000}).level == "ok"
