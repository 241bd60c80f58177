"""Time dataset loading against a plain h5py read, and collection against `env.step` alone."""

import tempfile
import tracemalloc
from pathlib import Path

import h5py
import numpy as np

import offsweep
from benchmarks.timing import print_timings, run_on_one_core, time_interleaved
from offsweep.data.sources import resolve_source

COLLECTED_TRANSITIONS = 100_000


def write_hdf5_dataset(path: Path, row_count: int, compression: str | None) -> int:
    """Write a random dataset of HalfCheetah's dimensions, and return its arrays' size in bytes."""
    rng = np.random.default_rng(0)
    # A random walk. As in a real dataset, each next observation is the following row's observation.
    states = rng.standard_normal((row_count + 1, 17), np.float32).cumsum(0)
    arrays = {
        "observations": states[:-1],
        "next_observations": states[1:],
        "actions": rng.random((row_count, 6), np.float32),
        "rewards": rng.random(row_count, np.float32),
    }
    with h5py.File(path, "w") as file:
        for key, array in arrays.items():
            file.create_dataset(key, data=array, compression=compression)
        file["terminals"] = np.zeros(row_count, bool)
        file["timeouts"] = np.arange(row_count) % 1000 == 999
        return sum(array.nbytes for array in file.values())


def benchmark_loading(row_count: int, compression: str | None) -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "dataset.hdf5")
        array_bytes = write_hdf5_dataset(path, row_count, compression)

        def read_with_h5py() -> object:
            with h5py.File(path) as file:
                return {key: array[()] for key, array in file.items()}

        workloads = {
            "plain h5py": read_with_h5py,
            "load": lambda: offsweep.data.load(path),
            "load and hash": lambda: offsweep.data.load(path).content_hash(),
        }
        timings = time_interleaved(workloads, repeats=7)
        title = f"Loading {row_count:,} transitions ({compression or 'uncompressed'})"
        print_timings(title, timings, scale=1000, unit="ms")

        tracemalloc.start()
        workloads["load and hash"]()
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        print(f"  peak memory: {peak_bytes / array_bytes:.2f}× the size of the arrays")


def benchmark_collection(dataset_name: str) -> None:
    """Time collection against replaying the same episodes' recorded actions with `env.step`."""
    source = resolve_source({"ref": f"det:{dataset_name}", "transitions": COLLECTED_TRANSITIONS})
    assert source.environment
    dataset = source.load_dataset()
    env = source.environment.make()
    episode_starts = np.flatnonzero(dataset.ends)[:-1] + 1
    episode_actions = np.split(dataset.actions, episode_starts)

    def replay_actions() -> None:
        for episode_index, actions in enumerate(episode_actions):
            # The seed with which the simulator resets this episode at rng_seed=0.
            reset_seed = np.random.default_rng([0, episode_index]).integers(2**32)
            env.reset(seed=int(reset_seed))
            for action in actions:
                env.step(action)

    workloads = {"env.step alone": replay_actions, "collection": source.load_dataset}
    timings = time_interleaved(workloads, repeats=3)
    title = f"Collecting {COLLECTED_TRANSITIONS:,} transitions of det:{dataset_name}"
    print_timings(title, timings, scale=1e6 / COLLECTED_TRANSITIONS, unit="µs")


def main() -> None:
    benchmark_loading(1_000_000, "gzip")
    benchmark_loading(1_000_000, None)
    benchmark_loading(10_000_000, None)
    for dataset_name in "hopper-medium", "walker2d-medium", "halfcheetah-expert":
        benchmark_collection(dataset_name)


if __name__ == "__main__":
    run_on_one_core(main)
