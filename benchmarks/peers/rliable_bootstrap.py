"""For each line on stdin, bootstrap the mean, IQM, median and optimality gap with rliable.

Run this in rliable's virtual environment.
"""

import sys

import numpy as np
from rliable import library, metrics


def compute_aggregates(scores):
    return np.array(
        [
            metrics.aggregate_mean(scores),
            metrics.aggregate_iqm(scores),
            metrics.aggregate_median(scores),
            metrics.aggregate_optimality_gap(scores, 100),
        ]
    )


scores = np.random.default_rng(0).normal(50, 20, (10, 12))  # (seeds, datasets)
for _ in sys.stdin:
    library.get_interval_estimates({"algorithm": scores}, compute_aggregates, reps=50_000)
    print("done", flush=True)
