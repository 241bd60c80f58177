"""A tank's level under PID control. Run this file to write ten days of its log to logs/."""

from pathlib import Path

import numpy as np
import pandas as pd

DAY_COUNT = 10
SHIFT_MINUTES = 16 * 60  # the plant runs from 06:00 to 22:00
TARGET_MINUTES = 60  # between set-point changes
VALVE_BOUNDS = 0.0, 100.0  # %


class PidController:
    """Its integrator and previous error are not logged."""

    def __init__(self):
        self.integral, self.previous_error = 50.0, 0.0

    def __call__(self, obs):
        level, target = obs
        error = target - level
        unlimited = self.integral + 60 * error + 20 * (error - self.previous_error)
        valve = np.clip(unlimited, *VALVE_BOUNDS)
        if valve == unlimited:  # the integrator stops while the valve is saturated
            self.integral += 3 * error
        self.previous_error = error
        return np.array([valve])


def simulate_day(controller, day):
    """Run `controller`, which maps (level, target) to a valve opening. Return a row per minute."""
    rng = np.random.default_rng(day)
    level, rows = rng.uniform(1, 3), []
    for minute in range(SHIFT_MINUTES):
        if minute % TARGET_MINUTES == 0:
            target = rng.uniform(1, 3)
        [valve] = controller(np.array([level, target]))
        rows.append((level, target, valve))
        level += 0.002 * valve - 0.07 * np.sqrt(level) + 0.002 * rng.standard_normal()
    start = pd.Timestamp("2026-03-01 06:00") + pd.Timedelta(days=day)
    times = pd.date_range(start, periods=SHIFT_MINUTES, freq="min", name="timestamp")
    return pd.DataFrame(rows, times, ["level", "target", "valve"])


def compute_rms_error(create_controller):
    """Return the level's RMS error, in metres, on ten days that are not in the log."""
    days = range(DAY_COUNT, 2 * DAY_COUNT)
    log = pd.concat(simulate_day(create_controller(), day) for day in days)
    return np.sqrt(np.square(log["level"] - log["target"]).mean())


if __name__ == "__main__":
    directory = Path(__file__).with_name("logs")
    directory.mkdir(exist_ok=True)
    for day in range(DAY_COUNT):
        simulate_day(PidController(), day).to_csv(directory / f"day-{day + 1}.csv")
