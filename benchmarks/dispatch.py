"""Time 1,000 empty stages against as many empty trials of plain Ray Tune with `reuse_actors`.

Also measure the CPU time of offsweep's driver, the process that schedules the trials.
"""

import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import cloudpickle

from benchmarks.timing import PEERS_DIRECTORY, print_timings, time_interleaved
from offsweep.execution.driver_process import (
    create_temporary_directory,
    get_driver_environment,
    prepare_local_ray,
)
from offsweep.execution.executor import Executor
from offsweep.execution.options import ExecutionOptions
from offsweep.planning.planner import make_plan
from offsweep.planning.stage_node import CodeVersion, StageNode
from offsweep.runners.context import StageContext, StageGenerator, StageResult
from offsweep.storage.store import Store

STAGE_COUNT = 1000
REPEATS = 2
CPU_TIME_PATH_VARIABLE = "DRIVER_CPU_TIME_PATH"  # tells the driver process where to write


def run_empty_stage(context: StageContext) -> StageGenerator:
    yield from ()  # a stage function must be a generator
    return StageResult()


def create_cpu_time_callback():
    """Return a Tune callback that writes the driver's CPU seconds for the experiment to a file."""
    from ray.tune import Callback

    class CPUTimeCallback(Callback):
        def setup(self, **info):
            self.start_time = time.process_time()

        def on_experiment_end(self, trials, **info):
            cpu_seconds = time.process_time() - self.start_time
            Path(os.environ[CPU_TIME_PATH_VARIABLE]).write_text(str(cpu_seconds))

    return CPUTimeCallback()


def run_offsweep() -> float:
    """Execute `STAGE_COUNT` empty stages, and return the driver's CPU seconds."""
    code = CodeVersion("benchmarks.dispatch:run_empty_stage", version=1)
    nodes = [
        StageNode(kind="measure", name="empty", code=code, settings={}, seed=seed, title=str(seed))
        for seed in range(STAGE_COUNT)
    ]
    # Any spec would do, since its stages are replaced.
    plan = replace(make_plan("quickstart"), nodes={node.key: node for node in nodes})
    with create_temporary_directory() as directory:
        cpu_time_path = Path(directory, "cpu-seconds")
        os.environ[CPU_TIME_PATH_VARIABLE] = str(cpu_time_path)
        store = Store.open(f"{directory}/store")
        callbacks = cloudpickle.dumps(["benchmarks.dispatch:create_cpu_time_callback"])
        Executor(store, ExecutionOptions(device="cpu"), callbacks, quiet=True).run_plan(plan)
        assert len(store.get_committed_attempts()) == STAGE_COUNT
        return float(cpu_time_path.read_text())


def run_plain_tune() -> None:
    with create_temporary_directory() as directory:
        script = str(PEERS_DIRECTORY / "empty_trials.py")
        command = [sys.executable, script, str(STAGE_COUNT), directory]
        env_vars = get_driver_environment() | prepare_local_ray(Path(directory))
        subprocess.run(command, env=env_vars, check=True, capture_output=True)


def main() -> None:
    driver_cpu_seconds: list[float] = []
    workloads = {
        "plain Ray Tune": run_plain_tune,
        "offsweep": lambda: driver_cpu_seconds.append(run_offsweep()),
    }
    timings = time_interleaved(workloads, REPEATS, warm_up=False)
    print_timings(
        f"{STAGE_COUNT:,} empty stages, including Ray's start-up", timings, scale=1, unit="s"
    )
    print_timings(
        "Driver CPU time", {"per stage": driver_cpu_seconds}, scale=1000 / STAGE_COUNT, unit="ms"
    )


if __name__ == "__main__":
    main()
