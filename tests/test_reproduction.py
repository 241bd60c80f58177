"""The scripts in `reproduction/`, and the tables that docs/reproduction.md quotes from them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from ruamel.yaml import YAML

import offsweep
from offsweep.reporting import table_formats
from offsweep.storage.store import Store
from reproduction import draw
from reproduction import run as run_script
from tests.support import REPOSITORY_ROOT, disable_ray, tiny


def test_run_script_selects_beta_first_and_resumes_from_the_csv_files_alone(tmp_path):
    overrides = {key: value for key, value in tiny(steps=4).items() if key != "algorithms"}
    overrides |= {
        "environments": ["hopper"],
        "datasets": [{"ref": "det:{env}-medium", "transitions": 300}],
    }
    for name, seeds in ("choice", [100]), ("figures", [0]):
        spec = YAML(typ="safe").load(run_script.SCRIPT_DIRECTORY / f"{name}.yaml")
        Path(f"{name}.yaml").write_text(json.dumps(spec | overrides | {"seeds": seeds}))
    with disable_ray():
        run_script.main("store", tmp_path)
    selection_runs = pd.read_csv("choice.csv")
    figures_csv = Path("figures.csv").read_bytes()
    best_label = selection_runs["algorithm"][selection_runs["score"].idxmax()]
    runs = Store.open("store").read_manifest("figures-hopper-0").runs
    betas = {run.settings["beta"] for run in runs if run.use == "phased_gp"}
    assert [f"phased_gp(beta={beta})" for beta in betas] == [best_label]

    shutil.rmtree("store")
    run_script.main("store", tmp_path)
    assert not Path("store").exists()
    assert Path("figures.csv").read_bytes() == figures_csv
    assert len(offsweep.report("figures.csv", "second-report").runs) == 10  # one per configuration


def test_at_once_reruns_incomplete_seeds_and_keeps_complete_ones(tmp_path):
    datasets = [{"ref": "det:{env}-medium", "transitions": 300}]
    spec = tiny(environments=["hopper", "walker2d"], datasets=datasets, seeds=[0, 1], steps=2)
    header = ",".join(run_script.CSV_COLUMNS)
    complete_seed_rows = [f"bc,det:{env}-medium,0,0.25,0.5,done" for env in spec["environments"]]
    incomplete_seed_row = "bc,det:hopper-medium,1,0.0,0.0,done"
    csv_path = tmp_path / "scores.csv"
    csv_path.write_text("\n".join([header, *complete_seed_rows, incomplete_seed_row]))
    with disable_ray():
        scores = run_script.run_missing_seeds(spec, csv_path, "store", at_once=True)
    assert csv_path.read_text().splitlines()[1:3] == complete_seed_rows
    assert list(scores["seed"]) == [0, 0, 1, 1]
    assert [run.seed for run in Store.open("store").read_manifest("scores").runs] == [1, 1]


def write_synthetic_scores(directory):
    """Write both specs and their CSV files to `directory`, and return the rows of figures.csv.

    All algorithms share one random score per dataset and seed, except that phased(alpha=0.25)
    scores 2 more on the expert datasets. Only a paired test can detect that difference.
    """
    for name in "choice", "figures":
        spec_path = Path(shutil.copy(run_script.SCRIPT_DIRECTORY / f"{name}.yaml", directory))
        planned_runs = offsweep.dry_run(spec_path, "store").plan.manifest.runs
        rows = pd.DataFrame([run.model_dump() for run in planned_runs]).assign(status="done")
        pair_indices = rows.groupby(["dataset", "seed"]).ngroup()
        pair_scores = np.random.default_rng(0).uniform(0, 90, pair_indices.max() + 1)
        is_expert = rows["dataset"].str.endswith("expert")
        is_improved = (rows["algorithm"] == "phased(alpha=0.25)") & is_expert
        rows["score"] = pair_scores[pair_indices] + 2 * is_improved
        rows.to_csv(spec_path.with_suffix(".csv"), index=False)
    return rows


def test_claims_use_paired_tests_for_each_variant_and_dataset_group(tmp_path):
    write_synthetic_scores(tmp_path)
    runs = draw.load_complete_seeds(tmp_path / "figures.csv")
    claims = draw.build_claims_table(runs)
    significant_claims = claims[claims["verdict"] != "cannot tell"].drop(columns="corrected p")
    assert len(claims) == 12  # 3 variants × 2 figures × 2 dataset groups
    assert significant_claims.to_numpy().tolist() == [
        ["α = 0.25", "phased minus td3_bc", "expert", "+2.0", "better"],
        ["α = 0.25", "phased_gp minus phased", "expert", "-2.0", "worse"],
    ]


def test_documented_tables_match_the_committed_scores():
    runs = draw.load_complete_seeds(draw.SCRIPT_DIRECTORY / "figures.csv")
    page = (REPOSITORY_ROOT / "docs/reproduction.md").read_text()
    assert len(runs) == 300  # 10 configurations × 6 datasets × 5 seeds
    for table in draw.build_score_table(runs), draw.build_claims_table(runs):
        assert table_formats.to_markdown(table) in page


def test_only_seeds_that_ran_on_every_dataset_are_drawn(tmp_path, capsys):
    rows = write_synthetic_scores(tmp_path)
    in_incomplete_seed = (rows["seed"] == 2) & rows["dataset"].str.contains("hopper")
    rows[in_incomplete_seed].to_csv("figures.csv")
    with pytest.raises(SystemExit, match=r"No seed of figures\.csv"):
        draw.main(Path("out"), tmp_path)

    rows[(rows["seed"] < 2) | in_incomplete_seed].to_csv("figures.csv")
    draw.main(Path("out"), tmp_path, replications=100)
    assert capsys.readouterr().out.startswith("120 runs on 2 seeds, of which 0 diverged.")
    assert len(list(Path("out").iterdir())) == 8  # 4 figures, as PNG and PDF
