"""Minari datasets in Gymnasium-Robotics' environments, from scripted controllers."""

import warnings
from collections import deque

import gymnasium as gym
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer

from offsweep.simulation import robotics


def make_robotics_env(env_id, **kwargs):
    robotics.register_environments()
    with warnings.catch_warnings(action="ignore"):  # AntMaze's v4 is out of date
        env = gym.make(env_id, disable_env_checker=True, **kwargs)
    robotics.remove_temporary_model(env.unwrapped)
    return env


def create_waypoint_controller(env):
    """Return a PD controller that steers PointMaze's ball along the shortest path of cells."""
    maze = env.unwrapped.maze

    def find_next_cell(start, goal):
        next_cells, queue = {goal: goal}, deque([goal])
        while queue:
            row, column = cell = queue.popleft()
            for other in (row + 1, column), (row - 1, column), (row, column + 1), (row, column - 1):
                if other not in next_cells and maze.maze_map[other[0]][other[1]] != 1:
                    next_cells[other] = cell
                    queue.append(other)
        return next_cells.get(start, goal)

    def compute_force(obs):
        position, velocity, goal = obs["achieved_goal"], obs["observation"][2:], obs["desired_goal"]
        cell, goal_cell = (tuple(map(int, maze.cell_xy_to_rowcol(xy))) for xy in (position, goal))
        next_cell = find_next_cell(cell, goal_cell)
        waypoint = goal if next_cell == goal_cell else maze.cell_rowcol_to_xy(np.array(next_cell))
        return np.clip(10 * (waypoint - position) - velocity, -1, 1).astype(np.float32)

    return compute_force


def create_oscillator(env):
    """Return an open-loop controller, which moves each joint on a sine wave."""
    phases = np.arange(env.action_space.shape[0], dtype=np.float32)

    def compute_action(_obs):
        phases[:] += 0.3
        return 0.3 * np.sin(phases)

    return compute_action


def stack_observations(observations):
    if not isinstance(observations[0], dict):
        return np.array(observations)
    return {key: stack_observations([obs[key] for obs in observations]) for key in observations[0]}


def write_minari_dataset(dataset_id, env, controller, episode_count, **options):
    """Write episodes with the `minari` library, and return the fraction that succeeded."""
    buffers, successes = [], []
    for seed in range(episode_count):
        observations, steps, flags = [env.reset(seed=seed)[0]], [], [False]
        while not (steps and any(steps[-1][2:])):  # until terminated or truncated
            action = controller(observations[-1])
            obs, *outcome, info = env.step(action)
            observations.append(obs)
            steps.append((action, *outcome))
            flags.append(bool(info.get("success")))
        fields = ["actions", "rewards", "terminations", "truncations"]
        columns = dict(zip(fields, map(list, zip(*steps, strict=True)), strict=True))
        columns["infos"] = {"success": np.array(flags)}
        buffers.append(EpisodeBuffer(observations=stack_observations(observations), **columns))
        successes.append(any(flags))
    with warnings.catch_warnings(action="ignore"):  # Minari warns of missing optional metadata
        minari.create_dataset_from_buffers(dataset_id, buffers, env, **options)
    return np.mean(successes)
