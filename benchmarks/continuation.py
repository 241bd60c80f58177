"""Time `offsweep sweep` after raising `steps` from N to 2N, against a run of 2N steps from zero."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from offsweep.execution.driver_process import create_temporary_directory
from offsweep.storage.attempt_resolution import CommitRecord
from offsweep.storage.store import Store

SPEC = """
datasets: [{ref: "det:halfcheetah-medium", transitions: 20_000}]
seeds: 1
algorithms: {td3_bc: {}}
"""


def time_sweep(spec_path: Path, store_path: Path, step_count: int) -> tuple[float, CommitRecord]:
    """Return the command's seconds, and the commit record of its training stage."""
    command = [sys.executable, "-m", "offsweep", "sweep", spec_path, "--out", store_path]
    start_time = time.perf_counter()
    subprocess.run([*command, "--set", f"steps={step_count}"], check=True, capture_output=True)
    seconds = time.perf_counter() - start_time
    store = Store.open(store_path)
    [run] = store.read_manifest().runs
    return seconds, store.read_commit_record(run.policy, store.get_committed_attempts()[run.policy])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000, help="N")
    step_count = parser.parse_args().steps
    with create_temporary_directory() as directory:
        spec_path, store_path = Path(directory, "spec.yaml"), Path(directory, "continued")
        spec_path.write_text(SPEC)
        time_sweep(spec_path, store_path, step_count)  # also fills the compiler's cache
        seconds, record = time_sweep(spec_path, store_path, 2 * step_count)
        zero_seconds, zero_record = time_sweep(spec_path, Path(directory, "zero"), 2 * step_count)
    print(f"\nFrom {step_count:,} to {2 * step_count:,} steps, against a run from zero")
    timings = {"command": (seconds, zero_seconds), "stage": (record.seconds, zero_record.seconds)}
    for name, (continued, from_zero) in timings.items():
        print(f"  {name:<8}{continued:7.1f} s{from_zero:7.1f} s  {continued / from_zero:.2f}×")
    print(f"  identical files: {record.files == zero_record.files}")


if __name__ == "__main__":
    main()
