"""Time one update of each baseline against d3rlpy's and CORL's, on one core.

All use HalfCheetah's dimensions, and equal network sizes, batch sizes and sample counts. A peer
trains all of an algorithm's networks in one update, while offsweep may train them in separate
stages. offsweep's time is therefore the sum, over those stages, of the time of one update.
"""

import argparse
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from benchmarks.learners import TRANSITION_COUNT, create_fqe_stage, create_update_workload
from benchmarks.timing import (
    Workload,
    print_timings,
    run_on_one_core,
    start_peer,
    time_interleaved,
)
from offsweep.algorithms.baselines import BEAR, IQL
from offsweep.algorithms.d4rl_baselines import AWAC, CQL, EDAC, PercentBC, ReBRAC
from offsweep.algorithms.stages import Stage
from offsweep.compilation import inductor

REPEATS = 7


class Case(NamedTuple):
    stages: Sequence[Stage]
    update_count: int
    """The number of updates per repeat."""
    peer_names: Sequence[str]


CASES = {
    "iql": Case(IQL().stages().get_lineage(), 60, ["d3rlpy"]),
    "bear": Case(BEAR().stages().get_lineage(), 24, ["d3rlpy"]),
    "fqe": Case([create_fqe_stage()], 200, ["d3rlpy"]),
    "rebrac": Case([ReBRAC().stages()], 10, ["d3rlpy"]),  # CORL's ReBRAC is not in torch
    "cql": Case([CQL(warmup_steps=0).stages()], 3, ["d3rlpy", "CORL"]),
    "edac": Case([EDAC().stages()], 6, ["CORL"]),  # d3rlpy has no EDAC
    "awac": Case([AWAC().stages()], 30, ["d3rlpy", "CORL"]),
    "percent_bc": Case([PercentBC().stages()], 200, ["d3rlpy", "CORL"]),
}


def run_workloads(workloads: Sequence[Workload]) -> None:
    for workload in workloads:
        workload()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--d3rlpy", help="a Python interpreter that has d3rlpy")
    parser.add_argument("--corl", help="a checkout of github.com/corl-team/CORL")
    parser.add_argument("--algorithms", nargs="+", choices=CASES, default=CASES)
    args = parser.parse_args()
    peer_commands = {  # name → (interpreter, script, checkout if any); falsy if its option is unset
        "d3rlpy": args.d3rlpy and (args.d3rlpy, "d3rlpy_update.py"),
        "CORL": args.corl and (sys.executable, "corl_update.py", args.corl),
    }
    for algorithm in args.algorithms:
        stages, update_count, peer_names = CASES[algorithm]
        stage_workloads = [
            create_update_workload(stage, update_count, inductor.compile_step) for stage in stages
        ]
        workloads: dict[str, Workload] = {"offsweep": partial(run_workloads, stage_workloads)}
        with ExitStack() as stack:
            for name in peer_names:
                if not peer_commands[name]:
                    print(f"\nSkipping {name}'s {algorithm}: its path was not given.")
                    continue
                interpreter, script, *checkout = peer_commands[name]
                script_arguments = TRANSITION_COUNT, update_count, algorithm, *checkout
                peer = start_peer(interpreter, script, *script_arguments)
                workloads[name] = stack.enter_context(peer)
            timings = time_interleaved(workloads, REPEATS)
        print_timings(f"One {algorithm} update", timings, scale=1000 / update_count, unit="ms")


if __name__ == "__main__":
    run_on_one_core(main)
