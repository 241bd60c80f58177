"""`report` on stores: its tables, figures, notes and conclusion, for one sweep or several."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import offsweep
from benchmarks.synthetic import create_synthetic_store
from offsweep.storage import parquet_logs
from offsweep.storage.artifact_names import EPISODES_FILENAME
from tests.support import read_committed_files, record_pendulum_table, run_in_process, tiny


def read_files(directory):
    paths = [path for path in Path(directory).rglob("*") if path.is_file()]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def test_a_report_has_the_expected_runs_summary_and_figures_and_is_reproducible():
    datasets = [
        {"ref": f"det:hopper-{level}", "transitions": 500} for level in ("medium", "expert")
    ]
    spec = tiny(datasets=datasets, seeds=2, algorithms={"bc": {}, "phased": {"alpha": [0.25, 2.5]}})
    store, plan = run_in_process(spec)
    offsweep.report("store", "out", reps=1000)

    runs = pd.read_parquet("out/runs.parquet")
    stage_files = read_committed_files(store)
    assert list(runs.columns[:8]) == [
        "run",
        "algorithm",
        "dataset",
        "seed",
        "alpha",
        "status",
        "return",
        "score",
    ]
    assert runs["run"].nunique() == 2 * 2 * 3  # datasets × seeds × algorithms
    for run, row in zip(plan.manifest.runs, runs.to_dict("records"), strict=True):
        episodes = parquet_logs.decode_table(
            stage_files[run.stages["evaluation"]][EPISODES_FILENAME]
        ).to_pandas()
        # One episode for each of the 2 snapshots, then 2 episodes of the final policy.
        assert list(episodes["final"]) == [False, False, True, True]
        assert row["return"] == episodes["return"][2:].mean()
        # D4RL's Hopper returns: random is -20.272305, and expert is 3254.572305 above it.
        assert row["score"] == pytest.approx(100 * (row["return"] + 20.272305) / 3254.572305)

    summary = pd.read_csv("out/summary.csv").set_index(["group", "algorithm", "metric"])
    assert list(summary.columns) == ["estimate", "ci_low", "ci_high"]
    assert len(summary) == 3 * 3 * 4  # groups × algorithms × metrics
    mean = runs.query("group == 'expert' and alpha == 0.25")["score"].mean()
    assert summary.loc["expert", "phased(alpha=0.25)", "mean"]["estimate"] == pytest.approx(mean)
    figures = [
        "aggregates",
        "aggregates_medium",
        "aggregates_expert",
        "profiles",
        "learning_curves",
    ]
    figures += ["losses", "improvement", "against_alpha_phased", "expected_best_phased"]
    assert set(read_files("out/figures")) == {
        f"{name}.{extension}" for name in figures for extension in ("png", "pdf")
    }

    offsweep.report("store", "repeated", reps=1000)
    assert read_files("repeated") == read_files("out")


def test_a_diverged_run_scores_zero_and_a_missing_run_is_listed():
    spec = tiny(seeds=2, algorithms={"diverging": {"use": "td3_bc", "critic_lr": 1e30}, "bc": {}})
    run_in_process(spec, stop_before=lambda node: node.name == "clone" and node.seed == 1)
    report = offsweep.report("store")
    assert list(report.runs["status"]) == ["diverged", "diverged", "done", "missing"]
    iqms = report.summary.query("algorithm == 'diverging' and metric == 'iqm'")
    assert list(iqms["estimate"]) == [0, 0]  # the groups `all` and `medium`
    page = Path(report.output_directory, "report.html").read_text()
    assert "bc on det:hopper-medium, seed 1: missing" in page
    assert "2 diverged run(s) count with a score of 0" in page
    assert "1 of 4 runs failed or are missing" in page


def test_a_short_run_gets_a_note_on_critic_convergence():
    run_in_process(tiny(steps=10_000, algorithms={"phased": {}}), stop_before=lambda node: True)
    assert "about 22% of its converged values" in offsweep.report("store").notes[0]


def test_a_dataset_without_reference_returns_has_raw_returns_and_is_not_aggregated():
    unscored = {"data": record_pendulum_table(2), "env": "Pendulum-v1"}
    scored = unscored | {
        "data": record_pendulum_table(3),
        "name": "scored",
        "reference": {"random": -2000, "expert": 0},
    }
    run_in_process(tiny(datasets=[unscored, scored]))
    report = offsweep.report("store")
    unscored_run, scored_run = report.runs.to_dict("records")
    assert np.isnan(unscored_run["score"])
    assert unscored_run["return"] < 0
    assert scored_run["score"] == pytest.approx(100 + scored_run["return"] / 20)
    assert set(report.summary.query("metric == 'mean'")["estimate"]) == {scored_run["score"]}


def test_without_an_environment_there_are_training_curves_and_no_score():
    dataset = {"data": record_pendulum_table(2), "action_bounds": [-2, 2], "name": "no_env"}
    run_in_process(tiny(datasets=[dataset], algorithms={"bc": {}, "phased_gp": {}}))
    report = offsweep.report("store")
    assert list(report.runs["status"]) == ["done", "done"]
    assert report.runs[["return", "score"]].isna().all(axis=None)
    assert report.summary.empty
    assert set(read_files(f"{report.output_directory}/figures")) == {
        f"{name}_no_env.{extension}"
        for name in ("training", "episode", "actions")
        for extension in ("png", "pdf")
    }


def test_a_new_report_deletes_only_the_stale_figures_of_the_previous_report():
    run_in_process(tiny())
    offsweep.report("store", "out")
    Path("out/figures/user_figure.png").write_text("kept")
    run_in_process(tiny(evaluation={"curve_episodes": 0}))
    offsweep.report("store", "out")
    assert {path.stem for path in Path("out/figures").iterdir()} == {
        "aggregates",
        "profiles",
        "training_det_hopper_medium",
        "user_figure",
    }


def test_a_policy_with_a_lower_return_than_the_bc_policy_is_marked():
    def get_score(run):
        return 50 if run.is_clone else 45 + 10 * run.seed

    create_synthetic_store(
        "store", tiny(seeds=2, algorithms={"bc": {}, "td3_bc": {}, "phased": {}}), get_score
    )
    report = offsweep.report("store")
    # Two seeds each of bc, td3_bc and phased. Seed 0 scores 45 and seed 1 scores 55, against 50.
    assert report.runs["below_clone"].tolist() == [pd.NA, pd.NA, True, False, True, False]
    assert (
        "† 1 of 2"
        in Path(report.output_directory, "tables/dataset_det_hopper_medium.md").read_text()
    )
    assert f"phased on det:hopper-medium, seed 0 (run {report.runs['run'][4]})" in report.page_html


def test_a_report_states_its_conclusion_and_its_figures_have_paper_widths():
    def get_score(run):
        # The mean seed is 4.5, so the IQM is 93.5 with beta=1, and 49 otherwise.
        return 80 + 3 * run.seed if run.settings.get("beta") == 1 else 40 + 2 * run.seed

    create_synthetic_store(
        "store", tiny(seeds=10, algorithms={"bc": {}, "phased_gp": {"beta": [0, 1]}}), get_score
    )
    report = offsweep.report("store", reps=500)
    assert report.conclusion == [
        "phased_gp(beta=1.0) has the highest IQM score, 93.5. "
        "It is better than bc and phased_gp(beta=0.0)."
    ]
    assert list(report.pairs["verdict"]) == ["better", "better", "cannot tell"]
    # The smallest p-value for 10 seeds is 2 / 2**10. Holm's factor is the 3 comparisons.
    assert list(report.pairs["p_holm"]) == pytest.approx([3 * 2 / 2**10, 3 * 2 / 2**10, 1])
    assert {figure.get_figwidth() for figure in report.figures.values()} == {3.25, 6.75}  # inches
    assert list(
        report.figures["against_beta_phased_gp"].axes[0].lines[0].get_ydata()
    ) == pytest.approx([49, 93.5])


def test_a_note_gives_the_seed_count_needed_for_significance():
    create_synthetic_store(
        "store", tiny(algorithms={"bc": {}, "td3_bc": {}, "phased": {}}), lambda run: len(run.use)
    )
    report = offsweep.report("store")
    assert report.summary["ci_low"].isna().all()
    assert set(report.pairs["verdict"]) == {"cannot tell"}
    assert "only one run" in report.notes[-2]
    # 7 is the smallest n for which 3 × 2 / 2**n ≤ 0.05.
    assert (
        "for 3 comparisons. That needs 7 pairs of runs, which is 7 seeds here" in report.notes[-1]
    )


def test_combined_sweeps_pool_only_identical_configurations_and_datasets():
    create_synthetic_store(
        "a", tiny(seeds=2, algorithms={"bc": {}, "phased": {"alpha": 1}}), lambda run: 10
    )
    create_synthetic_store(
        "b", tiny(seeds=3, algorithms={"bc": {}, "phased": {"alpha": 2}}), lambda run: 10
    )
    counts = offsweep.report(["a", "b"], "out", reps=100).runs["algorithm"].value_counts()
    assert dict(counts) == {"bc": 3, "phased(alpha=1.0)": 2, "phased(alpha=2.0)": 3}

    create_synthetic_store("c", tiny(), lambda run: 10, name="two")
    create_synthetic_store("c", tiny(evaluation={"episodes": 9}), lambda run: 10, name="nine")
    assert set(offsweep.report("c", "out", all_sweeps=True).runs["algorithm"]) == {
        "bc [two]",
        "bc [nine]",
    }

    create_synthetic_store(
        "d", tiny(datasets=[{"ref": "det:hopper-medium", "transitions": 7}]), lambda run: 10
    )
    assert offsweep.report(["a", "d"], "out", reps=100).runs["dataset"].nunique() == 2
