"""Comparisons of what is computed from the dataset before training. Each returns a difference.

CORL ends an episode at a terminal or after 1,000 rows, and has no timeouts. It is therefore given
every episode's last row as a terminal.
"""

from pathlib import Path

import numpy as np

from benchmarks.parity.corl import import_corl_module
from benchmarks.peers.checkouts import import_peer_module
from offsweep.algorithms.baselines import IQL
from offsweep.algorithms.d4rl_baselines import PercentBC, ReBRAC
from offsweep.algorithms.stages import Algorithm
from offsweep.runners.preprocessing import TrainingColumns, create_learner, transform_rewards


def convert_to_d4rl(columns: TrainingColumns) -> dict[str, np.ndarray]:
    return {
        "observations": columns["obs"],
        "actions": columns["action"],
        "rewards": columns["reward"].copy(),
        "next_observations": columns["next_obs"],
        "terminals": columns["end"],
    }


def get_learner_data(algorithm: Algorithm, columns: TrainingColumns) -> dict[str, np.ndarray]:
    stage = algorithm.stages()
    learner, _ = create_learner(stage.learner, columns, stage.settings, {}, 0)
    return {name: column.numpy() for name, column in learner.data.items()}


def compare_scaled_rewards(columns: TrainingColumns, checkout: Path) -> float:
    """Return the largest difference in IQL's rewards, relative to the largest reward."""
    dataset = convert_to_d4rl(columns)
    import_corl_module(checkout, "iql").modify_reward(dataset, env_name="hopper")
    [expectile_stage] = IQL().stages().parents
    rewards = transform_rewards(columns, expectile_stage.settings)["reward"]
    return abs(rewards - dataset["rewards"]).max() / abs(dataset["rewards"]).max()


def compare_selected_rows(columns: TrainingColumns, checkout: Path) -> float:
    """Return the fraction of percentile BC's rows that only one implementation selects."""
    row_indices = np.arange(len(columns["obs"]))
    columns = columns | {"obs": row_indices[:, None]}
    dataset = convert_to_d4rl(columns)
    corl = import_corl_module(checkout, "any_percent_bc")
    corl.keep_best_trajectories(dataset, frac=0.1, discount=1.0)  # as in CORL's configs
    rows, expected_rows = get_learner_data(PercentBC(), columns)["obs"], dataset["observations"]
    return len(np.setxor1d(rows, expected_rows)) / len(np.union1d(rows, expected_rows))


def compare_next_actions(columns: TrainingColumns, checkout: Path) -> float:
    """Return the largest difference in ReBRAC's next actions, on rows that end no episode."""
    stub_names = "chex", "jax", "jax.numpy", "src.utils.vd4rl_utils"
    buffer = import_peer_module(checkout, "src.utils.buffer", *stub_names)
    # The authors' loader drops the rows that `timeouts` flags.
    dataset = buffer.qlearning_dataset(
        None, convert_to_d4rl(columns) | {"timeouts": columns["end"]}
    )
    data = get_learner_data(ReBRAC(), columns)
    return abs(data["next_action"][data["has_next"] > 0] - dataset["next_actions"]).max()
