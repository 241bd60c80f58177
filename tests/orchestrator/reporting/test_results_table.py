"""The results table, published results, display names, curves, and actions without a simulator."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import offsweep
from benchmarks.synthetic import create_synthetic_store
from offsweep import InputError
from offsweep.policy import Policy
from tests.support import (
    read_committed_files,
    record_pendulum_table,
    require_shared_file,
    run_in_process,
    tiny,
)

RUNS = """algorithm,dataset,seed,score
a,one,0,10
a,one,1,14
a,two,0,50
a,two,1,50
=b,one,0,20
=b,one,1,40
=b,two,0,49.98
=b,two,1,50
"""
PUBLISHED = """Algorithm;Dataset;Mean;Std;n;Source
a;one;35,5;1,5;4;X
a;two;20;;4;X
a;one;11;2;5;Y
c;three;70;3;5;Y
"""


def read_output(report, name):
    return Path(report.output_directory, "tables", name).read_text()


def test_the_table_has_means_deviations_the_best_in_bold_and_averages():
    Path("runs.csv").write_text(RUNS)
    report = offsweep.report("runs.csv", "out", reps=100)
    assert read_output(report, "results.md").splitlines() == [
        "| Dataset | =b | a |",
        "|---|---:|---:|",
        "| one | **30.0 ± 14.1** | 12.0 ± 2.8 |",
        "| two | **50.0 ± 0.0** | **50.0 ± 0.0** |",
        "| Average | **40.0** | 31.0 |",
    ]
    assert "\\midrule\nAverage & \\textbf{40.0} & 31.0 \\\\" in read_output(report, "results.tex")
    table = pd.read_csv("out/tables/results.csv")
    assert table["'=b"].tolist() == pytest.approx([30, 49.99, 39.995])
    assert report.results["a std"][0] == pytest.approx(8**0.5)


def test_published_results_are_marked_and_enter_no_test():
    Path("runs.csv").write_text(RUNS)
    Path("published.csv").write_text(PUBLISHED)
    alone = offsweep.report("runs.csv", "alone", reps=100)
    report = offsweep.report(["runs.csv", "published.csv"], "out", reps=100)
    assert report.tables[0].text.to_numpy().tolist() == [
        ["one", "30.0 ± 14.1", "12.0 ± 2.8", "35.5 ± 1.5", "11.0 ± 2.0", "–"],
        ["two", "50.0 ± 0.0", "50.0 ± 0.0", "20.0", "–", "–"],
        ["three", "–", "–", "–", "–", "70.0 ± 3.0"],
        ["Average of 2", "40.0", "31.0", "27.8", "–", "–"],
    ]
    assert list(report.tables[0].text.columns[3:]) == ["a [X]‡", "a [Y]‡", "c‡"]
    assert "not tested here: X (4 seeds) and Y (5 seeds)." in read_output(report, "results.md")
    for name in "runs", "summary", "pairs":
        pd.testing.assert_frame_equal(getattr(report, name), getattr(alone, name))


def test_published_results_are_read_from_any_format():
    table = pd.DataFrame({"algorithm": ["a", "b"], "dataset": "one", "mean": [0.5, 0.25]})
    table["std"] = [0.125, np.nan]
    table.to_excel("scores.xlsx", index=False)
    table.to_parquet("scores.parquet")
    table.to_csv("scores.csv.gz", encoding="utf-16")
    for source in table, "scores.xlsx", "scores.parquet", "scores.csv.gz":
        report = offsweep.report(source, "out", expert_score=1)
        assert report.tables[0].text.iloc[0].tolist() == ["one", "50.0 ± 12.5", "25.0"]
    assert "not tested" in report.conclusion[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a;one;30;1;4;X", "line 6 repeats line 2"),
        ("d;one;30;-1;4;X", "std is negative in line 6"),
        ("d;one;;1;4;X", "mean is empty in line 6"),
        ("d;hopper-medium-v2;3000;1;4;X", "score is 3000 in line 6"),
    ],
)
def test_an_invalid_published_result_is_rejected(row, message):
    Path("published.csv").write_text(f"{PUBLISHED}{row}\n")
    with pytest.raises(InputError, match=message):
        offsweep.report("published.csv", "out")


def test_a_missing_name_in_a_numeric_column_is_rejected():
    table = pd.DataFrame({"algorithm": "a", "dataset": [1, np.nan], "mean": [50, 60]})
    with pytest.raises(InputError, match="dataset is empty in row 1"):
        offsweep.report(table, "out")


def test_a_real_table_of_published_results():
    report = offsweep.report(require_shared_file("scores/published.csv"), "out")
    results = report.results.set_index("dataset")
    assert len(results) == 9 + 1
    assert results.loc["halfcheetah-medium-v2", "CQL [CORL] (published)"] == 47.04
    assert read_output(report, "results.tex").count(r"\begin{tabular}") > 1  # 18 columns


def test_a_display_name_is_typeset_in_every_format():
    algorithms = {
        "bc": {"display_name": "BC & co"},
        "phased": {"alpha": [1, 2], "display_name": r"Phased ($\alpha={alpha}$)"},
        "td3_bc": {"alpha": [1, 2], "display_name": r"TD3 \$"},
    }
    create_synthetic_store("store", tiny(seeds=2, algorithms=algorithms), lambda run: len(run.use))
    report = offsweep.report("store", reps=100)
    header = r"BC \& co & Phased ($\alpha=1.0$) & Phased ($\alpha=2.0$) & TD3 \$ (alpha=1.0)"
    assert header in read_output(report, "results.tex")
    assert r"| Phased ($\alpha=1.0$) |" in read_output(report, "aggregates.md")
    assert "Phased (<math" in report.page_html
    assert report.conclusion[0].startswith("Phased (α=1.0) has the highest")
    assert report.runs["algorithm"][2] == "phased(alpha=1.0)"
    legend = report.figures["profiles"].legends[0].get_texts()
    assert [text.get_parse_math() for text in legend] == [False, True, True, False, False]
    tick_labels = report.figures["aggregates"].axes[0].get_yticklabels()
    assert sum(label.get_parse_math() for label in tick_labels) == 2
    # The caveat of four configurations appears once, and names their two entries.
    [caveat] = [note for note in report.notes if "short run" in note]
    assert caveat.startswith("phased and td3_bc: ")


@pytest.mark.parametrize(
    ("display_name", "message"),
    [
        (r"$\input{secret}$", r"\\input is not a supported command"),
        (r"$\aplha$", r"did you mean \\alpha"),
        ("$^^5cinput$", "not a valid formula"),
        ("$x^{2$", "not a valid formula"),
        ("$<b>$", "< is not supported"),
        ("5 $ each", "no closing"),
    ],
)
def test_a_display_name_can_hold_only_mathematics(display_name, message):
    with pytest.raises(InputError, match=f"algorithms.bc.display_name .*{message}"):
        offsweep.dry_run(tiny(algorithms={"bc": {"display_name": display_name}}), "store")


def test_curves_have_steps_the_datasets_score_and_the_losses_beside_them():
    spec = tiny(algorithms={"bc": {}, "phased": {}})
    run_in_process(spec)
    report = offsweep.report("store", reps=100)
    dataset_score = offsweep.data.info(spec["datasets"][0])["score"]
    assert report.results["behaviour_policy"].tolist() == pytest.approx([dataset_score] * 2)
    bc_line, _, dataset_line = report.figures["learning_curves"].axes[0].lines
    assert list(bc_line.get_xdata()) == [10, 20]
    assert dataset_line.get_ydata() == pytest.approx([dataset_score] * 2)
    line_counts = {ax.get_ylabel(): len(ax.lines) for ax in report.figures["losses"].axes}
    assert line_counts == {"Normalised score": 3, "Policy loss": 2, "Critic loss": 1, "Q": 1}


def test_without_a_simulator_actions_are_compared_in_the_logs_units_and_without_torch():
    table = record_pendulum_table(1)
    table["action"] = 50 + 25 * table["action"]
    dataset = {"data": table, "action_bounds": [0, 100], "name": "rig"}
    algorithms = {"bc": {}, "elu": {"use": "bc", "activation": "elu"}}
    store, plan = run_in_process(tiny(datasets=[dataset], algorithms=algorithms))
    script = "import offsweep, sys; offsweep.report('store'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)

    [path] = Path("store/reports").glob("*/tables/actions_rig.csv")
    files = read_committed_files(store)
    observations = table[["obs_0", "obs_1", "obs_2"]].to_numpy()[:-1]
    for run, row in zip(plan.manifest.runs, pd.read_csv(path).to_dict("records"), strict=True):
        actions = Policy.from_bytes(files[run.policy]["policy.safetensors"])(observations)
        differences = actions[:, 0] - table["action"][:-1]
        assert row["max_difference"] == pytest.approx(differences.abs().max(), rel=1e-4)
        assert row["mean_difference"] == pytest.approx(differences.mean(), rel=1e-4)
