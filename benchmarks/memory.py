"""Measure a Ray worker's resident memory during a long td3_bc run with the default networks."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

STEP_COUNT = 50_000
OVERRIDES = [
    "environments=[walker2d]",
    "seeds=1",
    f"steps={STEP_COUNT}",
    "snapshots=20",
    "checkpoint_seconds=10",
    "algorithms={td3_bc: {}}",
]


def main() -> None:
    rss_by_step: dict[int, int] = {}
    with tempfile.TemporaryDirectory() as store_path:
        command = [sys.executable, "-m", "offsweep", "sweep", "quickstart", "--out", store_path]
        command += [f"--set={override}" for override in OVERRIDES]
        sweep = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while sweep.poll() is None:
            for checkpoint in Path(store_path).glob("stages/*/*/checkpoint-*"):
                with suppress(psutil.NoSuchProcess):
                    step = int(checkpoint.name.split("-")[1])
                    processes = sweep.children(recursive=True)
                    rss_by_step[step] = max(process.memory_info().rss for process in processes)
            time.sleep(1)
    if sweep.returncode:
        raise RuntimeError(f"the sweep failed with exit code {sweep.returncode}")
    print(f"\nResident memory of the largest process (the worker) over {STEP_COUNT:,} updates")
    for step in sorted(rss_by_step)[:-1:3]:  # every third checkpoint, excluding the last
        print(f"  after {step:>7,}: {rss_by_step[step] / 2**20:6.1f} MiB")


if __name__ == "__main__":
    main()
