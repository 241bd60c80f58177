"""Importing score tables: CSV, Parquet or DataFrame results from other libraries, a row per run."""

from pathlib import Path

import pandas as pd
import pytest

import offsweep
from benchmarks.synthetic import create_synthetic_store
from offsweep import InputError
from offsweep.reporting.inputs.sources import load_runs
from tests.support import require_shared_file, run_cli, tiny

HOPPER_EXPERT_RETURN = 3234.3  # D4RL's reference return
VALID_CSV = """algorithm,dataset,seed,score
A,hopper-medium-v2,0,10.5
A,hopper-medium-v2,1,20
B,hopper-medium-v2,0,-3.25
"""


def load_csv_runs(text, expert_score=None):
    Path("scores.csv").write_text(text)
    return load_runs([], ["scores.csv"], expert_score, decimal=None).runs


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV.replace(",", ";").replace(".", ","),
        "\ufeffMy results,,,\n\n" + VALID_CSV.replace("\n", "\r\n,,,\r\n"),
        VALID_CSV.replace("algorithm,dataset,seed,score", "Algorithm, Dataset ,SEED,Score").replace(
            "A,", " A ,"
        ),
        "\n".join(VALID_CSV.splitlines()[:1] + VALID_CSV.splitlines()[:0:-1]),  # reversed rows
    ],
)
def test_delimiters_padding_case_and_row_order_do_not_change_the_runs(text):
    assert load_csv_runs(text).equals(load_csv_runs(VALID_CSV))


def test_parquet_and_dataframes_load_the_same_runs_as_csv():
    expected = load_csv_runs(VALID_CSV)
    frame = pd.read_csv("scores.csv")
    frame.to_parquet("scores.parquet")
    assert all(
        load_runs([], [source], expert_score=None, decimal=None).runs.equals(expected)
        for source in (frame, "scores.parquet")
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_CSV + "A,hopper-medium-v2,1,7\n", "line 5 repeats line 3"),
        (VALID_CSV.replace("20", "n/a"), "score is 'n/a' in line 3"),
        (VALID_CSV.replace("20", "nan"), "score is nan in line 3"),
        (VALID_CSV.replace("B,", ","), "algorithm is empty in line 4"),
        (VALID_CSV.replace("B,", "a,"), "algorithm is a in line 4, but A earlier"),
        (VALID_CSV.replace("B,", "Ａ.,"), "algorithm is Ａ. in line 4, but A earlier"),
        (VALID_CSV.replace("B,", "**A**,"), r"algorithm is \*\*A\*\* in line 4, but A earlier"),
        (VALID_CSV.replace("B,", "<b>A</b>&nbsp;,"), "in line 4, but A earlier"),
        (VALID_CSV.replace("B,", "\x1b[32mA\x1b[0m,"), "in line 4, but A earlier"),
        (VALID_CSV.replace(",1,", ",1.5,"), "seed is not an integer in line 3"),
        (VALID_CSV.replace("seed", "seeds"), r"no column seed; did you mean seeds\?"),
        (VALID_CSV.replace("score", "x"), "no column score or return"),
        ("algorithm,dataset,seed,score\nA,x,0,0.8\n", "an expert's score may be 1 and not 100"),
    ],
)
def test_an_invalid_table_raises_an_error_with_its_location(text, message):
    with pytest.raises(InputError, match=f"^scores.csv: .*{message}"):
        load_csv_runs(text)


def test_the_selection_runs_of_a_search_are_not_imported_as_results():
    text = "algorithm,dataset,seed,score,role\nA,x,0,90,selection\nA,x,1000,50,confirmation\n"
    assert list(load_csv_runs(text)["score"]) == [50]


def test_fractions_and_raw_returns_are_converted_to_scores_from_0_to_100():
    assert list(
        load_csv_runs("algorithm,dataset,seed,score\nA,x,0,0.8\n", expert_score=1)["score"]
    ) == [80]
    runs = load_csv_runs(
        "algorithm,dataset,seed,return\n"
        f"A,hopper-expert-v2,0,{HOPPER_EXPERT_RETURN}\nA,my-hopper,0,5\n"
    )
    # `my-hopper` has no reference returns, so its score is NaN.
    assert runs["score"].fillna(-1).tolist() == [100, -1]
    assert list(runs["group"]) == ["expert", "other"]


def test_imported_scores_are_compared_on_common_datasets_with_any_number_of_seeds():
    create_synthetic_store("store", tiny(seeds=3), lambda run: 40 + run.seed)
    external = pd.DataFrame(
        {"dataset": ["det:hopper-medium"] * 5 + ["unshared"] * 2, "seed": range(7)}
    )
    report = offsweep.report(
        ["store", external.assign(algorithm="bc", score=70.0)], "out", reps=100
    )
    means = report.summary.query("group == 'all' and metric == 'mean'")
    assert dict(zip(means["algorithm"], means["estimate"], strict=True)) == pytest.approx(
        {"bc": 41, "bc [table 1]": 70}
    )
    expected_note = "unshared has no score for bc, so it is excluded from the overall aggregates."
    assert expected_note in report.notes
    assert len(pd.read_parquet("out/runs.parquet")) == 3 + 7  # the sweep's and the imported runs


def test_published_scores_give_rliables_probability_of_improvement():
    result = run_cli("report", require_shared_file("scores/d3rlpy.csv"), "--out", "out")
    assert result.returncode == 0
    assert "TD3PlusBC has the highest IQM score, 49.7." in result.stdout
    actual = (
        pd.read_csv("out/tables/pairs.csv")
        .query("algorithm == 'TD3PlusBC' and versus == 'IQL'")
        .iloc[0]
    )
    # The last row of rliable's results is the probability of improvement of this pair.
    expected = pd.read_csv(require_shared_file("scores/d3rlpy_rliable.csv")).iloc[-1]
    assert actual["probability_of_improvement"] == pytest.approx(expected["estimate"], abs=1e-4)
    assert list(actual[["ci_low", "ci_high"]]) == pytest.approx(
        list(expected[["ci_low", "ci_high"]]), abs=0.005
    )
