"""Time `diagnose` and `ope` on one run, with a small and with a large dataset."""

import time
from collections import Counter
from pathlib import Path

import offsweep
from offsweep.execution.driver_process import create_temporary_directory
from offsweep.storage.store import Store

TRANSITION_COUNTS = 20_000, 1_000_000
LISTED_STAGE_COUNT = 5


def time_analyses(store_path: Path, transition_count: int) -> None:
    spec = {
        "datasets": [{"ref": "det:halfcheetah-expert", "transitions": transition_count}],
        "seeds": 1,
        "steps": 1000,
        "snapshots": 0,
        "algorithms": {"phased": {}},
    }
    offsweep.sweep(spec, store_path, quiet=True)
    store = Store.open(store_path)
    for analyse in offsweep.diagnose, offsweep.ope:
        earlier_attempts = store.get_committed_attempts().items()
        start_time = time.perf_counter()
        analyse(store_path, quiet=True)
        total_seconds = time.perf_counter() - start_time
        new_attempts = store.get_committed_attempts().items() - earlier_attempts
        seconds: Counter[str] = Counter()
        for record in store.read_commit_records(new_attempts).values():
            seconds[record.identity["name"]] += round(record.seconds)
        longest_stages = dict(seconds.most_common(LISTED_STAGE_COUNT))
        print(f"\n{analyse.__name__}, {transition_count:,} transitions: {total_seconds:.0f} s")
        print(f"  {seconds.total()} s in stages, of which {longest_stages}")


def main() -> None:
    for transition_count in TRANSITION_COUNTS:
        with create_temporary_directory() as directory:
            time_analyses(Path(directory, "store"), transition_count)


if __name__ == "__main__":
    main()
