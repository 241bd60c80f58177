"""Checking users' learners before a sweep starts. `execution/learner_check.py` runs this module.

The datasets may not exist yet, so the learners are built on random data of the same dimensions. A
worker repeats each check on the real data, before it trains.
"""

import pickle
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from offsweep.algorithms.learner import State
from offsweep.core.errors import InputError
from offsweep.planning.stage_node import StageNode, TrainingDetails
from offsweep.runners import preprocessing

ROW_COUNT, EPISODE_LENGTH = 1000, 50


def check_learners(nodes: Mapping[str, StageNode], checked_keys: Sequence[str]) -> None:
    """Build the learners of the stages `checked_keys`, and raise InputError if one is invalid.

    `nodes` maps a stage key to its stage, and includes the ancestors of those stages.
    """

    @cache
    def build_initial_state(key: str) -> State:
        node = nodes[key]
        assert isinstance(node.details, TrainingDetails) and node.details.dimensions
        parents = {
            role: build_initial_state(parent_key)
            for role, parent_key in node.parents.items()
            if role != "dataset"
        }
        columns = create_random_columns(*node.details.dimensions, ROW_COUNT, EPISODE_LENGTH)
        learner, _ = preprocessing.create_learner(
            node.code.stage_id, columns, node.settings, parents, node.rng_seed
        )
        return learner.state

    for key in checked_keys:
        try:
            build_initial_state(key)
        except InputError:
            raise
        except Exception:
            # The learner may need the real data, or a file that only a worker has. If it fails
            # there too, its run is reported as failed.
            continue
        finally:
            build_initial_state.cache_clear()


def create_random_columns(
    obs_dim: int, action_dim: int, row_count: int, episode_length: int
) -> preprocessing.TrainingColumns:
    """Return transitions that are uniform in [−1, 1), in episodes that end by a time limit."""
    rng = np.random.default_rng(seed=0)
    shapes = {
        "obs": [obs_dim],
        "next_obs": [obs_dim],
        "action": [action_dim],
        "reward": [],
        "log_prob": [],
    }
    columns = {
        name: 2 * rng.random((row_count, *shape), np.float32) - 1 for name, shape in shapes.items()
    }
    is_last_row = np.arange(row_count) % episode_length == episode_length - 1
    return columns | {
        "terminal": np.zeros(row_count, np.float32),
        "end": is_last_row.astype(np.float32),
    }


def main() -> None:
    """Read the arguments of `check_learners` from stdin. Write any error to the file argv[1]."""
    try:
        check_learners(*pickle.load(sys.stdin.buffer))
    except InputError as error:
        Path(sys.argv[1]).write_text(str(error), "utf-8")


if __name__ == "__main__":
    main()
