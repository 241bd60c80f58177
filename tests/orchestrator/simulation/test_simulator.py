"""Environments, D4RL's physics, and the reproducibility of the simulator's episodes."""

from dataclasses import replace

import numpy as np
import pytest

from offsweep import InputError
from offsweep.core.reference_scores import D4RL_REFERENCE_RETURNS
from offsweep.data.collection.policy_loader import load_policy
from offsweep.planning.planner import make_plan
from offsweep.simulation.environment import Environment
from offsweep.simulation.simulator import Simulator
from offsweep.simulation.vector_env import (
    LOCOMOTION_TASKS,
    GymnasiumVectorEnv,
    MujocoVectorEnv,
    make_vector_env,
)
from tests.support import tiny

SHORT_HOPPER = Environment("Hopper-v4", max_episode_steps=60)
MIN_OBS_DIM = 11  # the observation size of Hopper and Reacher, the smallest of the tasks below


def test_episode_does_not_depend_on_episode_count():
    policy = load_policy("hopper-medium", SHORT_HOPPER)
    returns = Simulator(SHORT_HOPPER).compute_returns(policy, rng_seed=1, episode_count=13)
    assert (
        Simulator(SHORT_HOPPER).compute_returns(policy, rng_seed=1, episode_count=3) == returns[:3]
    )
    other_seed_returns = Simulator(SHORT_HOPPER).compute_returns(
        policy, rng_seed=2, episode_count=13
    )
    assert len({*returns, *other_seed_returns}) == 2 * 13  # all distinct


def test_episodes_match_a_plain_gymnasium_loop():
    policy = load_policy("hopper-medium", SHORT_HOPPER)
    env = SHORT_HOPPER.make()
    *_, episode = Simulator(SHORT_HOPPER).generate_episodes(policy, rng_seed=4, episode_count=12)
    # An episode's random generator is seeded with [rng_seed, episode index].
    obs, _ = env.reset(seed=int(np.random.default_rng([4, 11]).integers(2**32)))
    for step, action in enumerate(episode.actions):
        np.testing.assert_allclose(action, policy(obs), atol=1e-4)
        obs, reward, _, truncated, _ = env.step(action)
        assert np.array_equal(episode.observations[step + 1], obs.astype(np.float32))
        assert reward == episode.rewards[step]
    assert truncated
    assert not episode.terminated


def test_normalized_score_is_0_for_random_and_100_for_expert():
    scores = [
        D4RL_REFERENCE_RETURNS["Hopper"].compute_score(episode_return)
        for episode_return in (-20.272305, 3234.3)  # D4RL's random and expert returns
    ]
    assert scores == pytest.approx([0, 100])
    assert Environment("Hopper-v4").reference_returns == D4RL_REFERENCE_RETURNS["Hopper"]
    assert (
        SHORT_HOPPER.reference_returns is None
    )  # a different time limit makes it a different task


def test_d4rl_physics_has_the_masses_and_inertias_of_mujoco_before_2_1_1():
    def make_model(env_id, physics):
        return Environment(env_id, physics=physics).make().unwrapped.model

    assert make_model("Hopper-v4", "current").body("torso").mass == pytest.approx(3.665, abs=1e-3)
    torso = make_model("Hopper-v4", "d4rl").body("torso")
    assert torso.mass == pytest.approx(3.534, abs=1e-3)
    # The moments of inertia of a cylinder of mass 3.5343, radius 0.05 and length 0.4 + 0.05.
    axial = 3.5343 * 0.05**2 / 2
    transverse = 3.5343 * (3 * 0.05**2 + 0.45**2) / 12
    assert sorted(torso.inertia) == pytest.approx([axial, transverse, transverse], rel=1e-3)
    d4rl_masses = make_model("HalfCheetah-v4", "d4rl").body_mass
    current_masses = make_model("HalfCheetah-v4", "current").body_mass
    assert d4rl_masses.sum() == pytest.approx(14)  # the model file's `settotalmass`
    assert not np.allclose(d4rl_masses, current_masses)
    assert (
        make_model("Ant-v4", "d4rl").body_mass.sum()
        < make_model("Ant-v4", "current").body_mass.sum()
    )


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (Environment("Hoper-v4"), "did you mean Hopper-v4"),
        (Environment("CartPole-v1"), "action space is Discrete"),
        (Environment("FrozenLake-v1"), "observation space is Discrete"),
        (Environment("Pendulum-v1", physics="d4rl"), "not a MuJoCo task"),
        (Environment("Pendulum-v1", {"mass": 1}), "cannot be created"),
        (Environment("gymnasium.envs.classic_control:PendulumEnv"), "give max_episode_steps"),
    ],
)
def test_unsupported_environment_is_rejected(environment, message):
    with pytest.raises(InputError, match=message):
        environment.get_spaces()


@pytest.mark.parametrize(
    ("old_id", "replacement_id"),
    [
        ("Hopper-v2", "Hopper-v4"),
        ("Walker2d-v3", "Walker2d-v4"),
        ("HalfCheetah-v3", "HalfCheetah-v4"),
        ("Ant-v3", "Ant-v4"),
        ("Humanoid-v3", "Humanoid-v4"),
        ("Reacher-v2", "Reacher-v4"),
        ("Pusher-v2", "Pusher-v5"),
    ],
)
def test_error_for_mujoco_py_id_names_a_working_replacement(old_id, replacement_id):
    with pytest.raises(InputError, match=f"env: {replacement_id} with physics: d4rl"):
        make_plan(tiny(datasets=[{"path": "log.hdf5", "env": old_id}]))
    assert Environment(replacement_id, physics="d4rl").get_spaces().obs_dim >= MIN_OBS_DIM


@pytest.mark.parametrize("physics", ["current", "d4rl"])
@pytest.mark.parametrize("env_id", LOCOMOTION_TASKS)
def test_mujoco_vector_env_is_bitwise_identical_to_gymnasium(env_id, physics):
    default_environment = Environment(env_id, max_episode_steps=120, physics=physics)
    # Any keyword argument, even at its default value, selects the Gymnasium implementation.
    gymnasium_environment = replace(default_environment, kwargs={"forward_reward_weight": 1.0})
    assert type(make_vector_env(default_environment)) is MujocoVectorEnv
    assert type(make_vector_env(gymnasium_environment)) is GymnasiumVectorEnv
    task_name, _ = env_id.lower().split("-")
    policy = load_policy(f"{task_name}-medium", default_environment)

    def collect_episodes(environment):
        return [
            episode
            for noise_std in (0, 2)
            for episode in Simulator(environment, noise_std).generate_episodes(
                policy, rng_seed=3, episode_count=4
            )
        ]

    mujoco_episodes = collect_episodes(default_environment)
    gymnasium_episodes = collect_episodes(gymnasium_environment)
    for actual, expected in zip(mujoco_episodes, gymnasium_episodes, strict=True):
        np.testing.assert_equal(vars(actual), vars(expected))
    # Both timeouts and terminations were compared, except that HalfCheetah never terminates.
    assert {episode.terminated for episode in mujoco_episodes} == {False, "Cheetah" not in env_id}
