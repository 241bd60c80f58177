"""Time td3_bc on a GPU at several population sizes, against JAX-CORL under `vmap` and `scan`.

A population is a set of independent runs, its members, that are trained as one vectorised batch.
The result is the population's seconds per million updates, divided by its number of members.
"""

import argparse
import sys
from contextlib import ExitStack

import numpy as np
import torch

from benchmarks.learners import TRANSITION_COUNT, create_trainer
from benchmarks.timing import Workload, print_timings, start_peer, time_interleaved
from offsweep.algorithms.population import Population
from offsweep.algorithms.registry import TD3BC
from offsweep.algorithms.sampling import DeviceSampler
from offsweep.algorithms.trainer import skip_compilation
from offsweep.compilation import inductor
from offsweep.runners.training_state import LOG_EVERY

REPEATS = 5
UPDATE_COUNT = 8 * LOG_EVERY  # JAX-CORL unrolls 8 updates


def create_population_workload(precision: str, size: int, device: str) -> Workload:
    """Train as a stage does: fetch the metrics and a check for NaN after each logging interval."""
    stage = TD3BC.model_validate({"precision": precision}).stages()
    # `Population` compiles its own vectorised updates, and never runs a trainer's.
    trainers = [create_trainer(stage, skip_compilation, seed=seed) for seed in range(size)]
    rngs = [np.random.default_rng(seed) for seed in range(size)]
    population = Population(trainers, DeviceSampler(trainers, rngs, device), inductor.compile_step)

    def train_population() -> None:
        results = [population.start_steps(LOG_EVERY) for _ in range(UPDATE_COUNT // LOG_EVERY)]
        for result in results:
            result.wait_for_members()

    return train_population


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument(
        "--sizes", type=int, nargs="+", default=[1, 16, 64], help="population sizes"
    )
    parser.add_argument("--precisions", nargs="+", default=["tf32", "bf16", "fp32"])
    parser.add_argument("--jax-corl", help="the path of a JAX-CORL checkout")
    parser.add_argument("--jax", default=sys.executable, help="a Python with JAX's CUDA build")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        print("\nSkipping the GPU benchmark: no CUDA device is available.")
        return
    torch.set_num_threads(1)
    for size in args.sizes:
        with ExitStack() as stack:
            workloads = {
                precision: create_population_workload(precision, size, args.device)
                for precision in args.precisions
            }
            if args.jax_corl:
                arguments = TRANSITION_COUNT, UPDATE_COUNT, args.jax_corl, size
                peer = start_peer(args.jax, "jax_corl_population.py", *arguments)
                workloads["JAX-CORL, in tf32"] = stack.enter_context(peer)
            timings = time_interleaved(workloads, REPEATS)
        title = f"1M td3_bc updates, per member of a population of {size}"
        print_timings(title, timings, scale=1e6 / (UPDATE_COUNT * size), unit="s")


if __name__ == "__main__":
    main()
