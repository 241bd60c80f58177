"""Run empty trials on plain Ray Tune, reusing its Ray actors between trials.

Usage: empty_trials.py TRIALS TEMPORARY_DIRECTORY
"""

import sys

import ray
from ray import tune


class EmptyTrainable(tune.Trainable):
    def reset_config(self, new_config):
        return True

    def step(self):
        return {"done": True}


trial_count, temporary_directory = int(sys.argv[1]), sys.argv[2]
ray.init(address="local", include_dashboard=False, _temp_dir=temporary_directory)
results = tune.Tuner(
    EmptyTrainable,
    tune_config=tune.TuneConfig(num_samples=trial_count, reuse_actors=True),
    run_config=tune.RunConfig(
        storage_path=temporary_directory,
        verbose=0,
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
    ),
).fit()
assert results.num_terminated == trial_count
