"""Time a phased_gp sweep against plain Ray Tune, on all cores, with empty compiler caches.

The sweep is a grid of 5 values of β by 4 values of α.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import offsweep
from benchmarks.timing import PEERS_DIRECTORY, print_timings
from offsweep.execution.driver_process import create_temporary_directory, prepare_local_ray
from offsweep.storage.store import Store

ENV_ID = "HalfCheetah-v4"


class OffsweepResult(NamedTuple):
    wall_seconds: float
    total_stage_seconds: float
    mean_return: float


class PlainTuneResult(NamedTuple):
    wall_seconds: float
    mean_return: float


def run_offsweep(spec: dict[str, Any]) -> OffsweepResult:
    """Run `offsweep sweep` with empty compiler caches, and print the stages' durations."""
    with create_temporary_directory() as directory:
        Path(directory, "spec.yaml").write_text(json.dumps(spec))
        cache_env_vars = {"TORCHINDUCTOR_CACHE_DIR": f"{directory}/cache", "TMPDIR": directory}
        env_vars = os.environ | cache_env_vars
        command = [sys.executable, "-m", "offsweep", "sweep", "spec.yaml", "--out", "store"]
        start_time = time.perf_counter()
        subprocess.run(command, cwd=directory, env=env_vars, check=True, stdout=subprocess.DEVNULL)
        wall_seconds = time.perf_counter() - start_time

        store = Store.open(Path(directory, "store"))
        commit_records = store.read_commit_records(store.get_committed_attempts().items()).values()
        rows = [(record.identity["name"], record.seconds) for record in commit_records]
        stages = pd.DataFrame(rows, columns=["stage", "seconds"])
        summary = stages.groupby("stage")["seconds"].agg(["count", "median", "max", "sum"])
        print(summary.round(1), flush=True)
        runs = pd.read_parquet(Path(directory, "store/reports/spec/runs.parquet"))
        return OffsweepResult(wall_seconds, stages["seconds"].sum(), runs["return"].mean())


def run_plain_tune(spec: dict[str, Any]) -> PlainTuneResult:
    with create_temporary_directory() as directory:
        env_vars = (
            os.environ | prepare_local_ray(Path(directory)) | {"RAY_USAGE_STATS_ENABLED": "0"}
        )
        script = str(PEERS_DIRECTORY / "plain_tune.py")
        command = [sys.executable, script, json.dumps(spec), directory]
        start_time = time.perf_counter()
        output = subprocess.run(command, env=env_vars, check=True, capture_output=True, text=True)
        wall_seconds = time.perf_counter() - start_time
        [returns_json] = [line for line in output.stdout.splitlines() if line.startswith("[")]
        return PlainTuneResult(wall_seconds, statistics.fmean(json.loads(returns_json)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--repeats", type=int, default=1, help="one repeat takes about an hour")
    args = parser.parse_args()
    offsweep_results, tune_results = [], []
    with create_temporary_directory() as directory:
        dataset_path = Path(directory, "data.hdf5")
        offsweep.data.collect(ENV_ID, "halfcheetah-medium", 100_000, dataset_path)
        spec = {
            "datasets": [{"path": str(dataset_path), "env": ENV_ID}],
            "seeds": 1,
            "steps": args.steps,
            "clone_loss": "norm",  # as in plain_tune.py: mean ‖a − π(s)‖₂, no weight averaging
            "evaluation": {"episodes": 10, "curve_episodes": 3},
            "algorithms": {
                "phased_gp": {"beta": [0.01, 0.1, 1, 10, 100], "alpha": [0.1, 0.25, 1, 2.5]}
            },
        }
        for _ in range(args.repeats):
            offsweep_results.append(run_offsweep(spec))
            tune_results.append(run_plain_tune(spec))

    core_count = len(os.sched_getaffinity(0))
    timings = {
        "offsweep": [result.wall_seconds for result in offsweep_results],
        f"total stage time / {core_count} cores": [
            result.total_stage_seconds / core_count for result in offsweep_results
        ],
        "plain Ray Tune": [result.wall_seconds for result in tune_results],
    }
    print_timings(
        f"5 β × 4 α at {args.steps:,} steps, with empty caches", timings, scale=1, unit="s"
    )
    print(
        f"  mean return: {offsweep_results[0].mean_return:,.0f} with offsweep, "
        f"{tune_results[0].mean_return:,.0f} with plain Ray Tune"
    )


if __name__ == "__main__":
    main()
