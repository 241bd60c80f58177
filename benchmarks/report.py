"""Time the bootstrap against rliable's, and measure a report's time and memory at three sizes.

rliable, a library for the same statistics, runs in its own interpreter.
"""

import argparse
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks.synthetic import create_synthetic_store
from benchmarks.timing import print_timings, run_on_one_core, start_peer, time_interleaved
from offsweep.reporting.statistics import bootstrap

DATASETS = [
    f"det:{env}-{quality}" for env in ("hopper", "walker2d") for quality in ("medium", "expert")
]

# Runs its arguments as a command, and prints the command's peak resident memory in KiB. A child
# process inherits its parent's peak, so the parent must be a small process such as this one.
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def benchmark_bootstrap(rliable_python: str) -> None:
    scores = np.random.default_rng(0).normal(50, 20, (10, 12))  # (seeds, datasets)
    dataset_scores = list(scores.T)
    with start_peer(rliable_python, "rliable_bootstrap.py") as run_rliable:
        workloads = {
            "offsweep": lambda: bootstrap.estimate_aggregates(dataset_scores),
            "rliable": run_rliable,
        }
        timings = time_interleaved(workloads, repeats=3)
    title = "50,000 bootstrap replications of four aggregates, for 10 seeds × 12 tasks"
    print_timings(title, timings, scale=1, unit="s")


def benchmark_report(configuration_count: int, seed_count: int) -> None:
    rng = np.random.default_rng(0)
    grid = {"alpha": list(range(1, configuration_count + 1))}
    spec = {"datasets": DATASETS, "seeds": seed_count, "algorithms": {"td3_bc": grid}}
    with tempfile.TemporaryDirectory() as store_path:
        create_synthetic_store(
            store_path, spec, lambda run: rng.normal(50 + run.settings["alpha"] % 7, 10)
        )
        report_command = [sys.executable, "-m", "offsweep", "report", store_path]
        command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, *report_command]
        start_time = time.perf_counter()
        result = subprocess.run(command, check=True, stdout=subprocess.PIPE)
        seconds = time.perf_counter() - start_time
    peak_mib = int(result.stdout) / 1024
    run_count = configuration_count * seed_count * len(DATASETS)
    print(
        f"  {run_count:>5,} runs ({configuration_count} configurations, {seed_count} seeds): "
        f"{seconds:5.1f} s, {peak_mib:,.0f} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rliable", required=True, help="a Python interpreter that can import rliable.library"
    )
    benchmark_bootstrap(parser.parse_args().rliable)
    print(f"\n`offsweep report`, on {len(DATASETS)} datasets")
    for configuration_count, seed_count in (25, 5), (25, 50), (250, 5):
        benchmark_report(configuration_count, seed_count)


if __name__ == "__main__":
    run_on_one_core(main)
