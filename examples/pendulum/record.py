"""Record a deterministic Pendulum controller's episodes in pendulum.csv, one row per step."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd

EPISODE_LENGTH = 200
STEPS_PER_SECOND = 20


def compute_swing_up_torque(obs):
    """Return a torque in [−2, 2]: PD control near upright, and energy shaping elsewhere."""
    cos, sin, speed = obs  # of the angle from upright; `speed` is its signed angular velocity
    if cos > 0.85:  # within about 32° of upright
        torque = -10 * np.arctan2(sin, cos) - 2 * speed
    else:
        # The energy is 0 when upright and at rest. 15 is 3g / (2l), with g = 10 and length l = 1.
        energy = speed**2 / 2 + 15 * (cos - 1)
        torque = -0.5 * speed * energy
    return float(np.clip(torque, -2, 2))


def record_episodes(episode_count, controller=compute_swing_up_torque, **env_kwargs):
    """Run `controller` on Pendulum-v1, and return a DataFrame with one row per step."""
    env = gym.make("Pendulum-v1", **env_kwargs)
    rows = []
    for episode in range(episode_count):
        obs, _ = env.reset(seed=episode)
        for step in range(EPISODE_LENGTH):
            torque = controller(obs)
            next_obs, reward, *_ = env.step(np.array([torque], np.float32))
            rows.append((episode, step / STEPS_PER_SECOND, *obs.tolist(), torque, reward))
            obs = next_obs
    # "trial" is the episode index, and "t" the time in seconds.
    return pd.DataFrame(rows, columns=["trial", "t", "cos", "sin", "speed", "torque", "reward"])


if __name__ == "__main__":
    record_episodes(100).to_csv(Path(__file__).with_name("pendulum.csv"), index=False)
