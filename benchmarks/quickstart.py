"""Time the quickstart with an empty compiler cache."""

import os
import subprocess
import sys
import time

import pandas as pd

from offsweep.execution.driver_process import create_temporary_directory
from offsweep.storage.store import Store


def main() -> None:
    with create_temporary_directory() as directory:
        cache_env_vars = {"TORCHINDUCTOR_CACHE_DIR": f"{directory}/cache", "TMPDIR": directory}
        command = [sys.executable, "-m", "offsweep", "sweep", "quickstart"]
        command += ["--out", f"{directory}/store"]
        start_time = time.perf_counter()
        subprocess.run(command, env=os.environ | cache_env_vars, check=True, capture_output=True)
        print(f"\nThe quickstart: {time.perf_counter() - start_time:.0f} s")
        store = Store.open(f"{directory}/store")
        records = store.read_commit_records(store.get_committed_attempts().items()).values()
    rows = [(record.identity["name"], record.seconds) for record in records]
    seconds = pd.DataFrame(rows, columns=["stage", "seconds"]).groupby("stage")["seconds"]
    print("Seconds per stage. The maximum includes the time to compile.")
    print(seconds.agg(["median", "max", "sum"]).round(1))


if __name__ == "__main__":
    main()
