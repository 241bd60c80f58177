"""Time one TD3+BC update against other implementations, at HalfCheetah's dimensions, on one core.

The lower bound is the time of the update's hidden-layer matrix multiplications alone.
"""

import argparse
import sys
from contextlib import ExitStack

from benchmarks.learners import TRANSITION_COUNT, create_matmul, create_update_workload
from benchmarks.timing import print_timings, run_on_one_core, start_peer, time_interleaved
from offsweep.algorithms.registry import TD3BC
from offsweep.algorithms.trainer import skip_compilation
from offsweep.compilation import inductor
from offsweep.core import hardware

UPDATE_COUNT = 200
REPEATS = 9
# Matmuls of 256 × 256 × 256. Every update has 9 for the critics, and every second has 5 for π.
MATMULS_PER_UPDATE = 9 + 5 / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--d3rlpy", help="a Python interpreter that has d3rlpy")
    parser.add_argument("--td3-bc", help="a checkout of github.com/sfujim/TD3_BC")
    parser.add_argument("--jax-corl", help="a checkout of github.com/nissymori/JAX-CORL")
    parser.add_argument(
        "--jax", default=sys.executable, help="a Python interpreter that can run JAX-CORL"
    )
    args = parser.parse_args()
    matmul = create_matmul(256, 256, 256)

    def run_hidden_layer_matmuls() -> None:
        for _ in range(int(UPDATE_COUNT * MATMULS_PER_UPDATE)):
            matmul()

    stage = TD3BC().stages()
    workloads = {
        "offsweep": create_update_workload(stage, UPDATE_COUNT, inductor.compile_step),
        "hidden-layer matmuls alone": run_hidden_layer_matmuls,
        "offsweep, eager": create_update_workload(stage, UPDATE_COUNT, skip_compilation),
    }
    if hardware.has_bf16():
        bf16_stage = TD3BC(precision="bf16").stages()
        bf16_workload = create_update_workload(bf16_stage, UPDATE_COUNT, inductor.compile_step)
        workloads["offsweep, bf16"] = bf16_workload

    peer_commands = {  # name → (interpreter, script, checkout if any); falsy if its option is unset
        "JAX-CORL": args.jax_corl and (args.jax, "jax_corl_update.py", args.jax_corl),
        "TD3+BC authors' code": args.td3_bc and (sys.executable, "td3_bc_update.py", args.td3_bc),
        "d3rlpy": args.d3rlpy and (args.d3rlpy, "d3rlpy_update.py"),
    }
    with ExitStack() as stack:
        for name, command in peer_commands.items():
            if not command:
                print(f"Skipping {name}: its path was not given.")
                continue
            interpreter, script, *checkout = command
            peer = start_peer(interpreter, script, TRANSITION_COUNT, UPDATE_COUNT, *checkout)
            workloads[name] = stack.enter_context(peer)
        timings = time_interleaved(workloads, REPEATS)
    title = f"One td3_bc update, including batch sampling, on {hardware.get_hardware_info()['cpu']}"
    print_timings(title, timings, scale=1000 / UPDATE_COUNT, unit="ms")


if __name__ == "__main__":
    run_on_one_core(main)
