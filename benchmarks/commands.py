"""Time the commands that train nothing, relative to `import pandas`. Also time planning."""

import subprocess
import sys
import tempfile
from functools import partial
from importlib import resources
from unittest import mock

from ruamel.yaml import YAML

from benchmarks.synthetic import create_synthetic_store
from benchmarks.timing import Workload, print_timings, time_interleaved
from offsweep.execution.ready_queue import ReadyQueue
from offsweep.planning.planner import make_plan
from offsweep.storage.directory import StorageDirectory
from offsweep.storage.store import Store

FIGURE4_YAML = resources.files("offsweep.search_spaces").joinpath("figure4.yaml").read_text("utf-8")
FIGURE4_RUNS_PER_SEED = 18  # 6 datasets × 3 algorithms
# `benchmark_planning`'s grid has a BC policy, 3 critics, 3 × 16 actors and their 48 evaluations.
PLANNING_STAGES_PER_SEED = 100
PLANNING_REPEATS = 3


def create_python_workload(*args: str) -> Workload:
    """Return a workload that runs a new Python interpreter with `args`."""
    return partial(subprocess.run, [sys.executable, *args], check=True, capture_output=True)


def benchmark_commands(store_path: str, seed_count: int, repeats: int) -> None:
    """Time the commands on a store that holds synthetic results for the figure4 spec."""
    spec = YAML(typ="safe").load(FIGURE4_YAML) | {"seeds": seed_count}
    create_synthetic_store(store_path, spec, get_score=lambda run: 50)

    create_cli_workload = partial(create_python_workload, "-m", "offsweep")
    # figure5 shares some stages with figure4, so the dry run finds both stored and missing stages.
    sweep_arguments = ["sweep", "figure5", "--set", f"seeds={seed_count}", "--out", store_path]
    workloads = {
        "import pandas": create_python_workload("-c", "import pandas"),
        "--help": create_cli_workload("--help"),
        "--dry-run": create_cli_workload(*sweep_arguments, "--dry-run"),
        "status": create_cli_workload("status", store_path),
        "clean": create_cli_workload("clean", store_path),
    }
    api_arguments = {
        "dry_run": f"'figure5', {store_path!r}, overrides={{'seeds': {seed_count}}}",
        "status": repr(store_path),
    }
    for function, arguments in api_arguments.items():
        script = f"import offsweep; offsweep.{function}({arguments})"
        workloads[f"{function}, from Python"] = create_python_workload("-c", script)

    timings = time_interleaved(workloads, repeats)
    print_timings(
        f"Commands, on {FIGURE4_RUNS_PER_SEED * seed_count:,} runs", timings, scale=1, unit="s"
    )


def benchmark_planning(store_path: str, stage_count: int) -> None:
    """Time planning a sweep of `stage_count` stages, half of which are already committed."""
    grid = {"beta": [0.1, 1, 10], "alpha": [0.1 * (1 + index) for index in range(16)]}
    spec = {
        "datasets": ["det:hopper-medium"],
        "algorithms": {"phased_gp": grid},
        "seeds": stage_count // PLANNING_STAGES_PER_SEED,
    }
    plan = make_plan(spec)
    store = Store.open(store_path)
    store.create_if_missing()
    for key in list(plan.nodes)[: stage_count // 2]:
        # Planning reads only the names of the commit records, so they can be empty.
        store.directory.write(f"done/{key}.attempt", b"")

    def plan_missing_stages() -> None:
        nodes = make_plan(spec).nodes
        committed_attempts = store.get_committed_attempts()
        missing_nodes = [node for key, node in nodes.items() if key not in committed_attempts]
        ReadyQueue(missing_nodes, committed_attempts)

    workloads = {f"{len(plan.nodes):,} stages": plan_missing_stages}
    list_directory = StorageDirectory.list_entries
    with mock.patch.object(
        StorageDirectory, list_directory.__name__, autospec=True, side_effect=list_directory
    ) as listing_spy:
        timings = time_interleaved(workloads, PLANNING_REPEATS, warm_up=False)
    listing_count = listing_spy.call_count / PLANNING_REPEATS
    title = f"Planning, with {listing_count:g} directory listing(s)"
    print_timings(title, timings, scale=1e6 / stage_count, unit="µs per stage")


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        benchmark_commands(f"{directory}/small", seed_count=5, repeats=7)
        benchmark_commands(f"{directory}/large", seed_count=300, repeats=2)
        for stage_count in 1000, 10_000, 100_000:
            benchmark_planning(f"{directory}/{stage_count}", stage_count)


if __name__ == "__main__":
    main()
