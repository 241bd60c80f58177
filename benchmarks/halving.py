"""Compare successive halving with the full search, on searches of 27 candidates.

For each search, this prints the updates of both schedulers' selections, and the IQM of both
winners on the same unused seeds. It resumes from the stores in the given directory.
"""

import argparse
from collections import Counter
from pathlib import Path

import offsweep
from offsweep.algorithms.step_schedule import get_final_step
from offsweep.reporting.statistics.bootstrap import compute_iqm
from offsweep.storage.store import Store

COMPARISON_SEEDS = list(range(500, 510))
TD3_BC_GRID = {
    "alpha": [0.03, 0.1, 0.3, 1, 2, 4, 10, 30, 100],
    "actor_lr": [1e-4, 3e-4, 3e-3],
}
PHASED_GP_RANGES = {"alpha": [0.25, 2.5], "beta": {"low": 0.01, "high": 100, "log": True}}
SEARCHES = {
    "hopper": {"td3_bc": TD3_BC_GRID},
    "walker2d": {"phased_gp": PHASED_GP_RANGES},
    "halfcheetah": {"td3_bc": TD3_BC_GRID},
}


def count_selection_updates(store_directory: Path, sweep_name: str) -> Counter[str]:
    """Return the updates that the selection runs need, with those that were computed for them."""
    store = Store.open(store_directory)
    runs = store.read_manifest(sweep_name).runs
    keys = {key for run in runs if run.is_selection for key in run.stages.values()}
    records = store.read_selected_commit_records(keys, store.get_committed_attempts())
    counts: Counter[str] = Counter()
    for record in records.values():
        if "resumed_from" in record.facts:
            step_count = get_final_step(record.identity["settings"])
            counts["from zero"] += step_count
            counts["computed"] += step_count - record.facts["resumed_from"]
    return counts


def compare_schedulers(environment: str, store: Path, settings: dict[str, int]) -> None:
    spec = {
        "datasets": [{"ref": f"det:{environment}-medium", "transitions": 100_000}],
        "evaluation": {"curve_episodes": 0},
        "snapshots": 0,
        **settings,
    }
    updates, winners = {}, {}
    for scheduler in "halving", "none":  # in this order, halving finds nothing stored
        tune = {"budget": 27, "round_size": 9, "scheduler": scheduler, "confirmation_seeds": 6}
        search_spec = spec | {"seeds": 3, "algorithms": SEARCHES[environment], "tune": tune}
        report = offsweep.tune(search_spec, store, name=scheduler, quiet=True)
        [(algorithm, winner_settings)] = report.winning_spec["algorithms"].items()
        winners[scheduler] = {"use": algorithm, **winner_settings}
        updates[scheduler] = count_selection_updates(store, scheduler)
    comparison_spec = spec | {"seeds": COMPARISON_SEEDS, "algorithms": winners}
    runs = offsweep.sweep(comparison_spec, store, name="winners", quiet=True).runs

    fraction = updates["halving"]["computed"] / updates["none"]["from zero"]
    print(f"\n{environment}: halving computed {fraction:.1%} of the full search's updates")
    for scheduler, scores in runs.groupby("algorithm")["score"]:
        print(f"  {scheduler:<8} IQM {compute_iqm(scores.to_numpy()):5.1f}  {winners[scheduler]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--environments", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    parser.add_argument("--steps", type=int, default=9000)
    parser.add_argument("--width", type=int, default=64, help="the units of each hidden layer")
    args = parser.parse_args()
    for environment in args.environments:
        settings = {"steps": args.steps, "hidden": [args.width] * 2}
        compare_schedulers(environment, args.directory / environment, settings)


if __name__ == "__main__":
    main()
