"""Pendulum datasets with known episode boundaries, and a writer for each file format."""

from functools import cache

import gymnasium as gym
import h5py
import numpy as np
import pandas as pd

from examples.pendulum.record import compute_swing_up_torque

FORMATS = ("csv", "parquet", "npz", "hdf5")
EPISODE_COUNT, EPISODE_LENGTH = 12, 100
ROW_COUNT = EPISODE_COUNT * EPISODE_LENGTH
# One value per row: its step within its episode, and its episode's index.
STEP = np.arange(ROW_COUNT) % EPISODE_LENGTH
EPISODE = np.arange(ROW_COUNT) // EPISODE_LENGTH
IS_FIRST, IS_LAST = STEP == 0, STEP == EPISODE_LENGTH - 1


@cache
def simulate_pendulum():
    """Return the arrays (observations, actions, rewards, next_observations), of ROW_COUNT rows."""
    env, rows = gym.make("Pendulum-v1"), []
    for seed in range(EPISODE_COUNT):
        observation = env.reset(seed=seed)[0]
        for _ in range(EPISODE_LENGTH):
            action = np.array([compute_swing_up_torque(observation)], np.float32)
            next_observation, reward, *_ = env.step(action)
            rows.append((observation, action, np.float32(reward), next_observation))
            observation = next_observation
    return tuple(map(np.array, zip(*rows, strict=True)))


def make_pendulum_columns(has_next=False, **extra_columns):
    """Return the arrays by name, including `next_observations` only if `has_next`."""
    observations, actions, rewards, next_observations = simulate_pendulum()
    columns = {"observations": observations, "actions": actions, "rewards": rewards}
    return columns | ({"next_observations": next_observations} if has_next else {}) | extra_columns


def select_rows(columns, rows):
    return {name: values[rows] for name, values in columns.items()}


def write_columns(columns, file_format):
    """Write `columns` and return the path. CSV and Parquet split a matrix into NAME_0, ..."""
    path = f"log.{file_format}"
    if file_format == "npz":
        np.savez(path, **columns)
    elif file_format == "hdf5":
        with h5py.File(path, "w") as file:
            file.update(columns)
    else:
        flat_columns = {}
        for name, values in columns.items():
            if values.ndim == 1:
                flat_columns[name] = values
            else:
                flat_columns |= {f"{name}_{i}": column for i, column in enumerate(values.T)}
        getattr(pd.DataFrame(flat_columns), f"to_{file_format}")(path, index=False)
    return path
