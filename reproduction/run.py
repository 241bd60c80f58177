"""Run choice.yaml to select β, then figures.yaml; save the scores in choice.csv and figures.csv.

Each (seed, environment) pair is one sweep, and is skipped if the CSV file already has its scores.
The script therefore resumes from the CSV files alone, without the store. On a GPU, use --at-once,
so that the seeds can be trained as one vectorised batch.
"""

import argparse
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
from ruamel.yaml import YAML

import offsweep
from offsweep.core.atomic_files import replace_atomically
from offsweep.reporting.statistics.bootstrap import compute_iqm

SCRIPT_DIRECTORY = Path(__file__).parent
CSV_COLUMNS = ["algorithm", "dataset", "seed", "return", "score", "status"]


def has_scores(scores: pd.DataFrame | None, seed: int, env: str) -> bool:
    """Return whether `scores` has a run with `seed` on a dataset of the environment `env`."""
    if scores is None:
        return False
    env_scores = scores[scores["dataset"].str.contains(env)]
    return bool(env_scores["seed"].eq(seed).any())


def run_missing_seeds(
    spec: dict[str, Any], csv_path: Path, store_uri: str, at_once: bool
) -> pd.DataFrame:
    """Add the runs of `spec` that `csv_path` lacks to that file, and return all of its rows.

    With `at_once`, all incomplete seeds run as one sweep, which replaces their existing rows.
    """
    scores = pd.read_csv(csv_path) if csv_path.exists() else None
    missing_pairs = [
        (seed, env)
        for seed, env in product(spec["seeds"], spec["environments"])
        if not has_scores(scores, seed, env)
    ]
    sweep_specs = {
        f"{csv_path.stem}-{env}-{seed}": spec | {"seeds": [seed], "environments": [env]}
        for seed, env in missing_pairs
    }
    if at_once and missing_pairs:
        incomplete_seeds = sorted({seed for seed, _ in missing_pairs})
        sweep_specs = {csv_path.stem: spec | {"seeds": incomplete_seeds}}
        if scores is not None:
            scores = scores[~scores["seed"].isin(incomplete_seeds)]
    for sweep_name, sweep_spec in sweep_specs.items():
        runs = offsweep.sweep(sweep_spec, store_uri, name=sweep_name).runs
        if not runs["status"].isin(["done", "diverged"]).all():
            raise SystemExit(
                f"Some runs of the sweep {sweep_name} failed; see `offsweep status {store_uri}`."
            )
        scores = pd.concat([scores, runs[CSV_COLUMNS]])
        with replace_atomically(csv_path) as temporary_path:
            scores.to_csv(temporary_path, index=False)
    return scores


def main(store_uri: str, directory: Path = SCRIPT_DIRECTORY, at_once: bool = False) -> None:
    selection_spec = YAML(typ="safe").load(directory / "choice.yaml")
    figures_spec = YAML(typ="safe").load(directory / "figures.yaml")
    selection_runs = run_missing_seeds(selection_spec, directory / "choice.csv", store_uri, at_once)
    # There is one `algorithm` label per β, in the order of the list in choice.yaml.
    scores_by_beta = selection_runs.groupby("algorithm", sort=False)["score"]
    iqms = scores_by_beta.agg(lambda scores: compute_iqm(scores.to_numpy()))
    beta = selection_spec["algorithms"]["phased_gp"]["beta"][iqms.argmax()]
    print(iqms.round(1).to_string(), f"β = {beta}", sep="\n")
    run_missing_seeds(figures_spec | {"beta": beta}, directory / "figures.csv", store_uri, at_once)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="runs", help="the store's path or URI")
    parser.add_argument(
        "--at-once", action="store_true", help="run all incomplete seeds as one sweep"
    )
    args = parser.parse_args()
    main(args.out, at_once=args.at_once)
