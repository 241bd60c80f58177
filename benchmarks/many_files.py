"""Time the loading of a thousand files, against that of one file with the same rows."""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd

FILE_COUNT, ROWS_PER_FILE = 1000, 2000
REPEATS = 3
MEASURES = "process, s", "without imports, s", "peak memory, MiB"
# Prints the load's seconds without the imports, the peak memory in MiB, and the content hash.
LOAD_SCRIPT = """
import json, resource, sys, time
import offsweep, offsweep.data.tabular.reader, pandas
start_time = time.perf_counter()
content_hash = offsweep.data.info(sys.argv[1])["content_hash"]
seconds = time.perf_counter() - start_time
peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(json.dumps([seconds, peak_mib, content_hash]))
"""


def create_table() -> pd.DataFrame:
    """Return a random walk in four dimensions, with one episode per file."""
    rng = np.random.default_rng(0)
    observations = rng.standard_normal((FILE_COUNT, ROWS_PER_FILE, 4)).cumsum(1).reshape(-1, 4)
    table = pd.DataFrame(observations, columns=[f"obs_{index}" for index in range(4)])
    episodes, steps = np.divmod(np.arange(len(table)), ROWS_PER_FILE)
    actions, rewards = rng.random((2, len(table)))
    return table.assign(action=actions, reward=rewards, episode=episodes, step=steps).round(5)


def measure_load(path: Path) -> tuple[float, float, float, str]:
    """Return the values of MEASURES, and the content hash."""
    start_time = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", LOAD_SCRIPT, str(path)])
    load_seconds, peak_mib, content_hash = json.loads(output)
    return time.perf_counter() - start_time, load_seconds, peak_mib, content_hash


def main() -> None:
    table = create_table()
    for extension in "csv", "parquet":
        write_table = partial(getattr(pd.DataFrame, f"to_{extension}"), index=False)
        with tempfile.TemporaryDirectory() as directory:
            paths = Path(directory, f"all.{extension}"), Path(directory, "parts")
            write_table(table, paths[0])
            paths[1].mkdir()
            for index, rows in table.groupby("episode"):
                write_table(rows, paths[1] / f"{index}.{extension}")
            results = [[measure_load(path) for path in paths] for _ in range(REPEATS)]
        assert len({content_hash for pair in results for *_, content_hash in pair}) == 1
        for index, measure in enumerate(MEASURES):
            one, many = (median(pair[side][index] for pair in results) for side in (0, 1))
            print(f"{extension}, {measure}: one file {one:.2f}, many {many:.2f}: {many / one:.2f}×")


if __name__ == "__main__":
    main()
