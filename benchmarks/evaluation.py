"""Time ten evaluation episodes against the same episodes' `mj_step` calls alone, on one core."""

import copy
from functools import partial

import mujoco
import numpy as np

from benchmarks.timing import print_timings, run_on_one_core, time_interleaved
from offsweep.data.collection.policy_loader import load_policy
from offsweep.policy import Policy
from offsweep.simulation.environment import Environment
from offsweep.simulation.simulator import Simulator

REPEATS = 7
EPISODE_COUNT = 10
RNG_SEED = 0
POLICY_NAMES = {
    "Hopper-v4": "hopper-medium",
    "Walker2d-v4": "walker2d-expert",
    "HalfCheetah-v4": "halfcheetah-medium",
}


def replay_actions(mujoco_env, initial_states, episode_actions) -> None:
    """Apply each episode's actions with `mj_step`, starting from a copy of its `MjData`."""
    for initial_state, actions in zip(initial_states, episode_actions, strict=True):
        data = copy.copy(initial_state)
        control, model, frame_skip = data.ctrl, mujoco_env.model, mujoco_env.frame_skip
        for action in actions:
            control[...] = action
            mujoco.mj_step(model, data, frame_skip)


def evaluate_policy(environment: Environment, policy: Policy) -> None:
    with Simulator(environment) as simulator:
        simulator.compute_returns(policy, RNG_SEED, EPISODE_COUNT)


def main() -> None:
    for env_id, policy_name in POLICY_NAMES.items():
        environment = Environment(env_id)
        policy = load_policy(policy_name, environment)
        env = environment.make()
        episodes = list(Simulator(environment).generate_episodes(policy, RNG_SEED, EPISODE_COUNT))
        episode_actions = [episode.actions for episode in episodes]
        initial_states = []
        for episode_index in range(EPISODE_COUNT):
            # The seed with which the simulator resets this episode.
            reset_seed = np.random.default_rng([RNG_SEED, episode_index]).integers(2**32)
            env.reset(seed=int(reset_seed))
            initial_states.append(copy.copy(env.unwrapped.data))

        # Any keyword argument, even at its default, makes the simulator use Gymnasium's `step`.
        gymnasium_environment = Environment(env_id, {"forward_reward_weight": 1.0})
        replay = partial(replay_actions, env.unwrapped, initial_states, episode_actions)
        workloads = {
            "mj_step alone": replay,
            "evaluation": partial(evaluate_policy, environment, policy),
            "evaluation through Gymnasium": partial(evaluate_policy, gymnasium_environment, policy),
        }
        step_count = sum(len(episode.rewards) for episode in episodes)
        timings = time_interleaved(workloads, REPEATS)
        print_timings(f"{env_id}, per step", timings, scale=1e6 / step_count, unit="µs")


if __name__ == "__main__":
    run_on_one_core(main)
