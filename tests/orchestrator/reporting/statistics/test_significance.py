"""The permutation test of a difference in IQM (interquartile mean), and Holm's correction."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats as scipy_stats

from offsweep.reporting.statistics import significance
from offsweep.reporting.statistics.significance import (
    apply_holm_correction,
    compare_runs,
    run_permutation_test,
)

NO_PAIRS = np.empty((2, 0))  # shape (algorithm, pair)


def compute_iqm_difference(x, y, axis):
    return scipy_stats.trim_mean(x, 0.25, axis) - scipy_stats.trim_mean(y, 0.25, axis)


def compute_scipy_p_value(x, y, permutation_type):
    """Return the exact two-sided p-value, from all permutations."""
    test = scipy_stats.permutation_test(
        [x, y], compute_iqm_difference, permutation_type=permutation_type, n_resamples=np.inf
    )
    return np.mean(abs(test.null_distribution) >= abs(test.statistic) - 1e-9)


# Above MAX_EXACT_PAIRS = 13 pairs, permutations are sampled, so the p-value is approximate.
@pytest.mark.parametrize(
    ("pair_count", "relative_tolerance"), [(3, 0), (8, 0), (13, 0), (15, 0.15)]
)
def test_the_paired_p_value_matches_scipy(pair_count, relative_tolerance):
    x, y = np.random.default_rng(pair_count).normal(loc=[[0.5], [0]], scale=1, size=(2, pair_count))
    assert run_permutation_test(np.array([x, y]), unpaired=[]).p == pytest.approx(
        compute_scipy_p_value(x, y, permutation_type="samples"), rel=relative_tolerance
    )


def test_the_unpaired_p_value_matches_scipy_for_unequal_sample_sizes():
    x, y = np.split(np.random.default_rng(0).normal(size=14), [5])
    assert run_permutation_test(NO_PAIRS, [(x + 1, y)]).p == pytest.approx(
        compute_scipy_p_value(x + 1, y, "independent"), rel=0.15
    )


def create_runs(values, role):
    """`role` is "sweep" for runs from a store, or "imported" for runs from a score table."""
    return pd.DataFrame(
        {"dataset": [*"aaaabbbb"], "seed": [0, 1, 2, 3] * 2, "role": role, "value": values}
    )


def test_stored_runs_are_paired_and_imported_runs_are_permuted_within_datasets():
    baseline = np.array([0.0, 10, 20, 30, 1000, 1010, 1020, 1030])
    stored_runs = create_runs(baseline, "sweep")
    imported_runs = create_runs(baseline, "imported")
    paired_test = compare_runs(create_runs(baseline + 1, "sweep"), stored_runs)
    assert paired_test.min_attainable_p == 2 / 2**8  # two-sided, with 8 pairs
    # Without pairing, a shift of 1 is small relative to the spread of 30 within a dataset.
    assert compare_runs(create_runs(baseline + 1, "imported"), imported_runs).p > 0.5
    assert compare_runs(create_runs(baseline + 40, "sweep"), imported_runs).p < 0.01


def test_fewer_than_six_pairs_are_never_significant():
    samples = [np.array([np.arange(n) + 100.0, np.arange(n)]) for n in (5, 6)]
    p_values = [run_permutation_test(paired, unpaired=[]).p for paired in samples]
    assert p_values[0] > 0.05 >= p_values[1]


def test_more_comparisons_require_more_pairs():
    # The smallest n with 2 / 2**n ≤ 0.05 / comparisons.
    pair_counts = [significance.get_min_pair_count(comparisons) for comparisons in (1, 6, 190)]
    assert pair_counts == [6, 8, 13]


def test_holm_correction_matches_hand_computed_values():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])
    assert apply_holm_correction([0.02, 0.01], comparison_count=10) == pytest.approx([0.18, 0.1])
