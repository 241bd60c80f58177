"""Time the update of every algorithm's stages, and of FQE, against its matmuls alone."""

import argparse
from statistics import median

from benchmarks.learners import create_fqe_stage, create_matmul_workload, create_update_workload
from benchmarks.stages import calibrate_update_count
from benchmarks.timing import run_on_one_core, time_interleaved
from offsweep.algorithms.registry import BUILT_IN_ALGORITHMS
from offsweep.algorithms.stages import Stage
from offsweep.compilation import inductor

REPEATS = 3
DIMENSIONS = {"small": (4, 2), "large": (45, 24)}  # those of PointMaze, and of Adroit's Pen


def list_stages() -> dict[str, Stage]:
    """Return the distinct stages of the built-in algorithms, at their default settings."""
    stages = {"fqe": create_fqe_stage()}
    for name, algorithm_class in BUILT_IN_ALGORITHMS.items():
        # With the default limit, an untrained ensemble would leave `model_based` without an update.
        settings = {"max_disagreement": 1e6} if name == "model_based" else {}
        for stage in algorithm_class(**settings).stages().get_lineage():
            stages.setdefault(
                "penalised critic" if stage.settings.get("beta") else stage.name, stage
            )
    return stages


def main() -> None:
    stages = list_stages()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=stages, default=list(stages))
    parser.add_argument("--inputs", nargs="+", choices=DIMENSIONS, default=list(DIMENSIONS))
    args = parser.parse_args()
    for input_name in args.inputs:
        dims = DIMENSIONS[input_name]
        print(f"\n(obs_dim, action_dim) = {dims}: ms of matmuls, ms of the update, and their ratio")
        for name in args.stages:
            stage = stages[name]
            count = calibrate_update_count(stage, dims)
            workloads = {
                "matmuls": create_matmul_workload(stage, count, dims),
                "update": create_update_workload(stage, count, inductor.compile_step, dims),
            }
            timings = time_interleaved(workloads, REPEATS).values()
            matmul_ms, update_ms = (1000 * median(seconds) / count for seconds in timings)
            print(
                f"  {name:<18}{matmul_ms:8.2f}{update_ms:8.2f}{update_ms / matmul_ms:6.2f}",
                flush=True,
            )


if __name__ == "__main__":
    run_on_one_core(main)
