"""Time each stage's update against its matrix multiplications alone, on one core.

td3_bc is also timed at other dimensions, network sizes and batch sizes.
"""

import time

from benchmarks.learners import (
    HALFCHEETAH_DIMS,
    Dimensions,
    create_matmul_workload,
    create_update_workload,
)
from benchmarks.timing import print_timings, run_on_one_core, time_interleaved
from offsweep.algorithms.registry import TD3BC, Phased, PhasedGP
from offsweep.algorithms.stages import Stage
from offsweep.compilation import inductor

REPEATS = 7
SECONDS_PER_REPEAT = 0.4
ANT_DIMS: Dimensions = (111, 8)
HUMANOID_DIMS: Dimensions = (376, 17)
BC_STAGE, CRITIC_STAGE = Phased().stages().parents
CASES = {
    "BC policy": (BC_STAGE, HALFCHEETAH_DIMS),
    "critic": (CRITIC_STAGE, HALFCHEETAH_DIMS),
    "critic with gradient penalty": (PhasedGP().stages().parents[1], HALFCHEETAH_DIMS),
    "actor": (Phased().stages(), HALFCHEETAH_DIMS),
    "td3_bc": (TD3BC().stages(), HALFCHEETAH_DIMS),
    "td3_bc, Ant's dimensions": (TD3BC().stages(), ANT_DIMS),
    "td3_bc, Humanoid's dimensions": (TD3BC().stages(), HUMANOID_DIMS),
    "td3_bc, 2 × 1,024 units": (TD3BC(hidden=(1024,) * 2).stages(), HALFCHEETAH_DIMS),
    "td3_bc, 4 × 256 units": (TD3BC(hidden=(256,) * 4).stages(), HALFCHEETAH_DIMS),
    "td3_bc, batch 64": (TD3BC(batch_size=64).stages(), HALFCHEETAH_DIMS),
    "td3_bc, batch 1,024": (TD3BC(batch_size=1024).stages(), HALFCHEETAH_DIMS),
}


def calibrate_update_count(stage: Stage, dims: Dimensions) -> int:
    """Return an even number of updates, at least 4, whose matmuls take `SECONDS_PER_REPEAT`.

    The number is even because the delayed policy and target updates run on every second step.
    """
    timed_update_count = 10
    workload = create_matmul_workload(stage, timed_update_count, dims)
    start_time = time.perf_counter()
    workload()
    seconds_per_update = (time.perf_counter() - start_time) / timed_update_count
    pair_count = round(SECONDS_PER_REPEAT / seconds_per_update / 2)
    return 2 * max(2, pair_count)


def main() -> None:
    for title, (stage, dims) in CASES.items():
        update_count = calibrate_update_count(stage, dims)
        workloads = {
            "matrix multiplications alone": create_matmul_workload(stage, update_count, dims),
            "full update": create_update_workload(stage, update_count, inductor.compile_step, dims),
        }
        timings = time_interleaved(workloads, REPEATS)
        print_timings(title, timings, scale=1000 / update_count, unit="ms")


if __name__ == "__main__":
    run_on_one_core(main)
