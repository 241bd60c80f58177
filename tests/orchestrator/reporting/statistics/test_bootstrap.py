"""Aggregate metrics and bootstrap intervals, compared with the reference library, rliable."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from rliable import metrics

from offsweep.reporting.statistics import bootstrap
from offsweep.reporting.statistics.aggregates import compare_algorithms
from tests.support import require_shared_file

SCORE_MATRICES = arrays(  # shape (run count, dataset count)
    float, st.tuples(st.integers(1, 7), st.integers(1, 5)), elements=st.integers(-20, 130)
)


@given(SCORE_MATRICES)
def test_aggregates_match_rliable_and_profiles_match_their_definition(scores):
    expected = [
        metrics.aggregate_mean(scores),
        metrics.aggregate_iqm(scores),
        metrics.aggregate_median(scores),
        metrics.aggregate_optimality_gap(scores, gamma=100),
    ]
    assert bootstrap.estimate_aggregates(list(scores.T), reps=100).value == pytest.approx(expected)
    thresholds = np.arange(-20.0, 131, 10)
    fractions = [(scores > threshold).mean() for threshold in thresholds]
    profile = bootstrap.estimate_performance_profile(list(scores.T), thresholds, reps=100)
    assert profile.value == pytest.approx(fractions)


@given(st.data())
def test_probability_of_improvement_matches_rliable(data):
    x_scores = data.draw(SCORE_MATRICES)
    y_scores = data.draw(arrays(float, (3, x_scores.shape[1]), elements=st.integers(-20, 130)))
    probability = bootstrap.estimate_probability_of_improvement(
        list(x_scores.T), list(y_scores.T), reps=100
    ).value
    assert probability == pytest.approx([metrics.probability_of_improvement(x_scores, y_scores)])


@given(st.lists(st.integers(0, 100), min_size=1, max_size=7))
def test_the_expected_maximum_of_k_scores_is_the_mean_of_the_maxima_of_all_k_subsets(scores):
    expected = [
        np.mean([max(subset) for subset in combinations(scores, k)])
        for k in range(1, len(scores) + 1)
    ]
    assert bootstrap.compute_expected_maximum(np.array(scores, float)) == pytest.approx(expected)


def test_runs_are_resampled_only_within_their_dataset():
    estimate = bootstrap.estimate_aggregates([np.full(3, 10.0), np.full(5, 90.0)], reps=1000)
    # Metric 0 is the mean of the datasets' means, which only mixing the datasets could change.
    assert estimate.ci_low[0] == estimate.value[0] == estimate.ci_high[0] == 50


def test_the_same_scores_in_any_order_give_the_same_intervals():
    rng = np.random.default_rng(0)
    runs = pd.DataFrame({"dataset": [*"abc"] * 5, "score": rng.normal(50, 20, 15)})
    runs = runs.assign(algorithm="x", group="g")
    assert compare_algorithms(runs, reps=2000).summary.equals(
        compare_algorithms(runs.iloc[::-1], reps=2000).summary
    )


def test_algorithms_are_compared_only_on_the_datasets_that_they_share():
    rows = [("x", "a", 10.0), ("x", "b", 90.0), ("y", "a", 20.0)]
    runs = pd.DataFrame(rows, columns=["algorithm", "dataset", "score"]).assign(group="g")
    comparison = compare_algorithms(runs)
    means = comparison.summary.query("group == 'all' and metric == 'mean'")
    assert list(means["estimate"]) == [10, 20]
    assert comparison.summary["ci_low"].isna().all()
    assert "b has no score for y, so it is excluded" in comparison.notes[0]
    assert "only one run" in comparison.notes[-1]


def test_published_scores_give_rliables_estimates_and_intervals():
    runs = pd.read_csv(require_shared_file("scores/d3rlpy.csv")).assign(group="d4rl")
    expected = pd.read_csv(require_shared_file("scores/d3rlpy_rliable.csv")).set_index(
        ["algorithm", "metric"]
    )
    actual = (
        compare_algorithms(runs).summary.query("group == 'all'").set_index(["algorithm", "metric"])
    )
    errors = (actual[expected.columns] - expected.loc[actual.index]).abs().max()
    assert len(actual) == 20  # 5 algorithms × 4 metrics
    assert errors["estimate"] < 1e-4
    assert errors.max() < 0.25  # score points: the Monte Carlo error of the interval bounds

    for algorithm, algorithm_runs in runs.groupby("algorithm"):
        dataset_scores = [
            scores.to_numpy() for _, scores in algorithm_runs.groupby("dataset")["score"]
        ]
        profile = bootstrap.estimate_performance_profile(
            dataset_scores, np.array([25.0, 50, 75, 100])
        )
        expected_profile = expected.loc[algorithm].filter(like="fraction_above", axis=0)
        assert profile.value == pytest.approx(expected_profile["estimate"], abs=1e-4)
        bounds = np.column_stack([profile.ci_low, profile.ci_high])
        bound_errors = np.abs(bounds - expected_profile[["ci_low", "ci_high"]].to_numpy())
        # Each algorithm has 120 runs, so its fractions are multiples of 1/120 ≈ 0.0083.
        assert bound_errors.max() < 0.01
