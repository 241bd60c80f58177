"""Shared benchmark utilities: CPU pinning, interleaved timing, peer processes and output.

A peer is a competing library or implementation with which offsweep is compared.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from offsweep.core.hardware import WORKER_ENVIRONMENT_VARIABLES

PEERS_DIRECTORY = Path(__file__).with_name("peers")

Workload = Callable[[], object]
"""A function whose execution time is measured."""


def run_on_one_core(main: Callable[[], None]) -> None:
    """Run `main` pinned to one core, with a worker's thread and allocator settings.

    Those settings are environment variables that are read at start-up, so the interpreter is
    restarted if they are not set.
    """
    if not WORKER_ENVIRONMENT_VARIABLES.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | WORKER_ENVIRONMENT_VARIABLES)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    main()


def time_interleaved(
    workloads: Mapping[str, Workload], repeats: int, warm_up: bool = True
) -> dict[str, list[float]]:
    """Return `repeats` timings of each workload, in seconds.

    The workloads run round-robin, so a drift in the machine's speed affects them equally. With
    `warm_up`, an additional first round is run and discarded.
    """
    warm_up_rounds = 1 if warm_up else 0
    timings: dict[str, list[float]] = {name: [] for name in workloads}
    for _ in range(warm_up_rounds + repeats):
        for name, workload in workloads.items():
            start_time = time.perf_counter()
            workload()
            timings[name].append(time.perf_counter() - start_time)
    return {name: seconds[warm_up_rounds:] for name, seconds in timings.items()}


@contextmanager
def start_peer(interpreter: str, script: str, *args: object) -> Iterator[Workload]:
    """Start `script` from `PEERS_DIRECTORY` with a Python `interpreter`, and yield its workload.

    The script must run its workload once for each line on stdin, and then print `done`.
    """
    command = [interpreter, str(PEERS_DIRECTORY / script), *map(str, args)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def run_workload() -> None:
            assert process.stdout
            print(file=process.stdin, flush=True)
            if "done\n" not in process.stdout:  # reads lines up to the first match
                raise RuntimeError(f"{script} exited before it printed 'done'")

        yield run_workload


def print_timings(title: str, timings: Mapping[str, list[float]], scale: float, unit: str) -> None:
    """Print each workload's median, its range, and its ratio to the first workload's median.

    `timings` are in seconds, and are multiplied by `scale` to give `unit`.
    """
    print(f"\n{title}")
    first_timings = next(iter(timings.values()))
    baseline = statistics.median(first_timings) * scale
    for name, seconds in timings.items():
        median = statistics.median(seconds) * scale
        low, high = min(seconds) * scale, max(seconds) * scale
        ratio = median / baseline
        print(f"  {name:<32}{median:9.2f} {unit}  ({low:.2f} to {high:.2f})  {ratio:5.2f}×")
