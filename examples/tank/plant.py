"""A heated tank under PI control. Run this file to write the controller's log to tank.csv."""

from pathlib import Path

import numpy as np
import pandas as pd

EPISODE_LENGTH = 100  # minutes
POWER_BOUNDS = 0.0, 10.0  # kW
NOMINAL_POWER = 5.0  # holds the temperature at its set point
DISTURBANCE_STD = 0.05  # °C per minute
OBSERVATION_COLUMNS = ["error", "heater", "integral"]


def compute_pi_power(obs):
    """Return the heater's power, (episodes, 1), from a PI controller that is tuned too slow."""
    error, _heater, integral = obs.T
    return np.clip(NOMINAL_POWER - 0.8 * error - 0.1 * integral, *POWER_BOUNDS)[:, None]


def simulate_episodes(controller, episode_count, seed, max_initial_error=8.0):
    """Run `controller`, which maps observations to powers, and return one row per minute.

    `error` is the temperature minus its set point, `heater` the heat flow above nominal, which
    lags the power, and `integral` the sum of past errors.
    """
    rng = np.random.default_rng(seed)
    error = rng.uniform(-max_initial_error, max_initial_error, episode_count)
    heater, integral = np.zeros((2, episode_count))
    tables = []
    for minute in range(EPISODE_LENGTH):
        obs = np.stack([error, heater, integral], axis=1)
        power = controller(obs)[:, 0]
        reward = -(error**2) - 0.01 * (power - NOMINAL_POWER) ** 2
        columns = {"batch": np.arange(episode_count), "minute": minute}
        columns |= dict(zip(OBSERVATION_COLUMNS, obs.T, strict=True))
        tables.append(pd.DataFrame(columns | {"power": power, "reward": reward}))
        integral = integral + error
        error = 0.98 * error + 0.2 * heater + DISTURBANCE_STD * rng.standard_normal(episode_count)
        heater = 0.7 * heater + 0.3 * (power - NOMINAL_POWER)
    return pd.concat(tables).sort_values(["batch", "minute"], ignore_index=True)


def compute_mean_cost(controller, **options):
    """Return the mean cost of an episode, on initial states that are not in the log."""
    log = simulate_episodes(controller, episode_count=1000, seed=1, **options)
    return -log.groupby("batch")["reward"].sum().mean()


if __name__ == "__main__":
    log = simulate_episodes(compute_pi_power, episode_count=200, seed=0)
    log.to_csv(Path(__file__).with_name("tank.csv"), index=False)
