"""D4RL's Ant, whose contact forces and contact cost are zero."""

import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

import gymnasium as gym
import h5py
import numpy as np
import pytest

import offsweep
from offsweep import InputError
from offsweep.data.readers import d4rl
from offsweep.data.sources import resolve_source
from offsweep.diagnosis import simulator_probe
from offsweep.planning.planner import make_plan
from offsweep.policy import Normalizer, Policy
from offsweep.simulation.d4rl_physics import apply_legacy_capsule_inertia
from offsweep.simulation.environment import Environment
from offsweep.simulation.simulator import Simulator
from tests.support import disable_ray, run_in_process, tiny

POLICY_WEIGHTS = np.random.default_rng(0).normal(size=(111, 8)).astype("f4") / 4
POLICY = Policy(
    [POLICY_WEIGHTS, np.zeros(8, "f4")],
    Normalizer.from_action_bounds(111, -np.ones(8, "f4"), np.ones(8, "f4")),
)
ANT_WITH_CONTACT_FORCES = {"id": "Ant-v4", "kwargs": {"use_contact_forces": True}}
# offsweep 0.3.1 simulated D4RL's Ant with these settings, which give nonzero contact forces. The
# settings are hashed into the stage keys, so different settings give a different key.
LEGACY_ENVIRONMENT = ANT_WITH_CONTACT_FORCES | {
    "max_episode_steps": None,
    "wrappers": [],
    "physics": "d4rl",
}


def write_ant_file(path, has_contact_forces=False):
    """Collect with gym's Ant-v2 reward: forward velocity − 0.5 ‖a‖² − contact cost + 1."""
    env, rows = gym.make("Ant-v4", use_contact_forces=True).unwrapped, []
    apply_legacy_capsule_inertia(env.model, env.fullpath)
    # Dimensions 27 to 110 are contact forces.
    is_observed = (np.arange(111) < 27) | has_contact_forces
    for seed in range(3):
        obs = env.reset(seed=seed)[0] * is_observed
        for step in range(60):
            action, x_before = POLICY(obs), env.get_body_com("torso")[0]
            next_obs = env.step(action)[0] * is_observed
            velocity = (env.get_body_com("torso")[0] - x_before) / 0.05  # seconds per step
            reward = velocity - 0.5 * action @ action - 5e-4 * next_obs[27:] @ next_obs[27:] + 1
            rows.append((obs, action, reward, next_obs, False, step == 59))
            obs = next_obs
    keys = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True))
        file["metadata/policy/last_fc/weight"] = POLICY_WEIGHTS.T
        file["metadata/policy/last_fc/bias"] = np.zeros(8)
    return str(path)


@pytest.fixture
def cached_path():
    return write_ant_file(Path(os.environ["D4RL_DATASET_DIR"], "ant_medium-v2.hdf5"))


def get_evaluation_environment_settings(entry):
    *_, evaluation = make_plan(tiny(datasets=[entry])).nodes.values()
    return evaluation.identity["settings"]["environment"]


@pytest.mark.parametrize(
    "entry",
    [
        {"ref": "ant-medium-v2"},
        {"ref": "ant-medium-v2", "env": "Ant-v4"},
        {"ref": "det:d4rl:ant-medium-v2", "transitions": 100},
        {"path": "copy.hdf5", "env": "Ant-v4"},
        {"path": "copy.hdf5", "env": ANT_WITH_CONTACT_FORCES, "physics": "d4rl"},
    ],
)
def test_evaluation_has_zero_contact_forces_and_d4rls_physics_and_reference_returns(
    cached_path, entry
):
    Path("copy.hdf5").symlink_to(cached_path)
    settings = get_evaluation_environment_settings(entry)
    assert settings != LEGACY_ENVIRONMENT
    environment = Environment(**settings)
    assert environment.physics == "d4rl"
    assert environment.reference_returns[:2] == (-325.6, 3879.7)  # random and expert
    [episode] = Simulator(replace(environment, max_episode_steps=40)).generate_episodes(
        POLICY, 0, 1
    )
    assert episode.observations.shape[1] == 111
    assert not episode.observations[:, 27:].any()


def test_the_reward_has_no_contact_cost():
    env, contact_env = d4rl.ENVIRONMENTS["ant"].make(), Environment(**LEGACY_ENVIRONMENT).make()
    obs, _ = env.reset(seed=0)
    contact_env.reset(seed=0)
    contact_costs = []
    for _ in range(40):
        action = POLICY(obs)
        obs, reward, *_, info = env.step(action)
        assert reward == pytest.approx(info["x_velocity"] - 0.5 * action @ action + 1, abs=1e-6)
        contact_costs.append(reward - contact_env.step(action)[1])
    assert max(contact_costs) > 1e-3


def test_collection_has_zero_contact_forces_unlike_the_legacy_environment(cached_path):
    entry = {"ref": "det:d4rl:ant-medium-v2", "transitions": 100}
    collection, *_ = make_plan(tiny(datasets=[entry])).nodes.values()
    assert collection.identity["settings"]["environment"] != LEGACY_ENVIRONMENT
    assert not offsweep.data.load(entry).next_observations[:, 27:].any()


def test_a_policy_with_111_inputs_collects_in_d4rls_ant():
    Path("policy").write_bytes(POLICY.to_bytes())
    dataset = offsweep.data.collect("Ant-v4", "policy", 100, "ant.h5", physics="d4rl")
    assert not dataset.next_observations[:, 27:].any()
    assert (
        resolve_source({"path": "ant.h5", "env": "Ant-v4"}).environment == d4rl.ENVIRONMENTS["ant"]
    )
    with pytest.raises(InputError, match="the policy has observation size 111"):
        offsweep.data.collect("Ant-v4", "policy", 100, "current.h5")


def test_check_replays_observations_and_rewards(cached_path):
    [finding] = [
        finding for finding in offsweep.data.check("ant-medium-v2") if finding.topic == "replay"
    ]
    assert finding.level == "ok", finding.message


def test_a_dataset_with_nonzero_contact_forces_keeps_the_legacy_environment():
    entry = {
        "path": write_ant_file("contacts.hdf5", has_contact_forces=True),
        "env": ANT_WITH_CONTACT_FORCES,
        "physics": "d4rl",
    }
    assert get_evaluation_environment_settings(entry) == LEGACY_ENVIRONMENT


def test_diagnose_zeroes_contact_forces_in_a_store_from_version_0_3_1(cached_path, monkeypatch):
    legacy_environment = Environment(**LEGACY_ENVIRONMENT | {"max_episode_steps": 10})
    with (
        mock.patch.dict(d4rl.ENVIRONMENTS, ant=legacy_environment),
        mock.patch("offsweep.data.d4rl_ant.zero_contact_forces", lambda environment: environment),
    ):
        run_in_process(tiny(datasets=["ant-medium-v2"], algorithms={"td3_bc": {}}))
    monkeypatch.setattr(simulator_probe, "PROBE_STATE_COUNT", 5)
    with (
        disable_ray(),
        mock.patch.object(
            simulator_probe, "make_vector_env", wraps=simulator_probe.make_vector_env
        ) as make_vector_env,
    ):
        offsweep.diagnose("store")
    [environment] = make_vector_env.call_args.args
    [episode] = Simulator(replace(environment, max_episode_steps=40)).generate_episodes(
        POLICY, 0, 1
    )
    assert not episode.observations[:, 27:].any()
