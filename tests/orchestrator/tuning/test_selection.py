"""Selection and confirmation, on synthetic scores instead of trained policies."""

import numpy as np
import pandas as pd
import pytest

from offsweep import InputError
from offsweep.spec import loader
from offsweep.tuning.confirmation import compute_verdicts
from offsweep.tuning.search_space import parse_search_space
from offsweep.tuning.selection import build_confirmation_configurations, select_winners

DATASETS = ["det:hopper-medium", "det:walker2d-medium", "det:halfcheetah-medium"]
BETA_RANGE = {"low": 0.01, "high": 100, "log": True}


def make_search_space(entry, tune=None, use="phased_gp", **overrides):
    spec = {"datasets": DATASETS, "algorithms": {use: entry}, "tune": tune} | overrides
    return parse_search_space(loader.read_spec(spec, {}))


def simulate_search(space, get_mean_score, noise_std=0, rng=None, get_early_score=None):
    """Return the selections, the verdicts, and the labels of each round's candidates.

    A run's score is `get_mean_score(algorithm, dataset)` plus Gaussian noise. At a rung of
    successive halving before the last, `get_early_score` replaces `get_mean_score`, if given.
    """
    rng = rng or np.random.default_rng(0)
    labels_by_round = []
    selection_scores = {}

    def sample_runs(configurations, seeds, scores):
        for configuration in configurations:
            get_score = (configuration.truncation and get_early_score) or get_mean_score
            for dataset, algorithm in configuration.algorithms_by_dataset.items():
                for seed, noise in zip(seeds, rng.normal(0, noise_std, len(seeds)), strict=True):
                    score = get_score(algorithm, dataset) + noise
                    scores.setdefault((configuration.label, dataset, seed), score)
        runs = pd.DataFrame(
            [(*key, score, score) for key, score in scores.items()],
            columns=["algorithm", "dataset", "seed", "score", "return"],
        )
        return runs.assign(status="done", role="sweep")

    def run_round(configurations):
        candidates = configurations[::2]  # each candidate is followed by its baseline
        labels_by_round.append([candidate.label for candidate in candidates])
        return sample_runs(configurations, space.spec.seeds, selection_scores)

    selections = select_winners(space, run_round)
    winner, *competitors = build_confirmation_configurations(space, selections)
    confirmation_seeds = range(space.options.confirmation_seeds)
    confirmation_runs = sample_runs([winner, *competitors], confirmation_seeds, scores={})
    competitor_labels = [competitor.label for competitor in competitors]
    per_dataset = len(selections) > 1
    verdicts = compute_verdicts(confirmation_runs, winner.label, competitor_labels, per_dataset)
    return selections, verdicts, labels_by_round


def estimate_positive_rate(effect_size, search_count, scheduler):
    """Return the fraction of searches with the verdict "better".

    Of 20 candidates, the one with β = 7 has a mean score that is `effect_size` standard deviations
    of the noise above that of every other configuration.
    """
    space = make_search_space({"beta": list(range(1, 21))}, {"scheduler": scheduler})
    rng = np.random.default_rng(2027)

    def get_mean_score(algorithm, dataset):
        return 50 + effect_size * (getattr(algorithm, "beta", 0) == 7)

    positive_count = 0
    for _ in range(search_count):
        _, verdicts, _ = simulate_search(space, get_mean_score, noise_std=1, rng=rng)
        positive_count += verdicts["verdict"][0] == "better"
    return positive_count / search_count


@pytest.mark.parametrize("scheduler", ["halving", "none"])
@pytest.mark.parametrize("search_count", [400, pytest.param(4000, marks=pytest.mark.slow)])
def test_the_false_positive_rate_is_at_most_5_percent_and_the_power_at_least_80(
    search_count, scheduler
):
    false_positive_rate = estimate_positive_rate(0, search_count, scheduler)
    power = estimate_positive_rate(1, search_count, scheduler)
    print(f"False positive rate: {false_positive_rate:.1%}; power: {power:.1%}")
    assert false_positive_rate <= 0.05
    assert power >= 0.8


def test_the_baseline_uses_the_alpha_that_is_best_for_it():
    scores = {(1, 0): 70, (2, 0): 40, (1, 5): 45, (2, 5): 60}  # by (alpha, beta)

    def get_mean_score(algorithm, dataset):
        return 10 if algorithm.is_clone else scores[algorithm.alpha, algorithm.beta]

    selections, verdicts, _ = simulate_search(
        make_search_space({"alpha": [1, 2], "beta": [0, 5]}), get_mean_score
    )
    [selection] = selections.values()
    assert (selection.winner, selection.baseline) == (
        {"alpha": 2, "beta": 5},
        {"alpha": 1, "beta": 0},
    )
    assert verdicts[["verdict", "rival", "against_rival", "difference"]].to_numpy().tolist() == [
        ["worse", "phased_gp(alpha=1.0, beta=0.0)", "worse", -10],
        ["worse", "bc", "better", 50],
    ]


def test_the_verdict_is_cannot_tell_if_the_winner_beats_the_baseline_but_ties_with_bc():
    _, verdicts, _ = simulate_search(
        make_search_space({"beta": [1, 2]}), lambda algorithm, _: getattr(algorithm, "beta", 2)
    )
    # The baseline (β = 0) scores 0. BC scores 2, as the winner (β = 2) does.
    assert list(verdicts["against_rival"]) == ["better", "cannot tell"]
    assert set(verdicts["verdict"]) == {"cannot tell"}


def get_score_with_peak_at_beta_3(algorithm, dataset):
    return -abs(np.log((getattr(algorithm, "beta", 0) or 1e-3) / 3))


def test_a_range_is_searched_deterministically_in_rounds_within_its_budget():
    space = make_search_space({"beta": BETA_RANGE}, {"budget": 22, "scheduler": "none"})
    selections, _, rounds = simulate_search(space, get_score_with_peak_at_beta_3)
    assert list(map(len, rounds)) == [4, 4, 4, 4, 4, 2]
    assert len({label for labels in rounds for label in labels}) == 22
    assert 2 < selections[tuple(DATASETS)].winner["beta"] < 4.5  # within a factor 1.5 of 3
    assert simulate_search(space, get_score_with_peak_at_beta_3)[2] == rounds

    rounds_with_negated_scores = simulate_search(
        space, lambda *args: -get_score_with_peak_at_beta_3(*args)
    )[2]
    assert rounds_with_negated_scores[0] == rounds[0]
    assert rounds_with_negated_scores[1] != rounds[1]


@pytest.mark.parametrize(
    ("candidate_count", "scheduler", "expected"),
    [
        (27, None, [27, 9, 3]),
        (9, None, [9, 3, 1]),
        (8, None, [8]),
        (4, "halving", [4, 2, 1]),
        (27, "none", [27]),
    ],
)
def test_halving_promotes_the_best_third_and_is_the_default_for_over_8_candidates(
    candidate_count, scheduler, expected
):
    betas = list(range(1, candidate_count + 1))
    space = make_search_space({"beta": betas}, {"scheduler": scheduler})
    selections, _, rounds = simulate_search(space, get_score_with_peak_at_beta_3)
    assert [sum("beta=0.0" not in label for label in labels) for labels in rounds] == expected
    [selection] = selections.values()
    assert (selection.winner, selection.candidate_count) == ({"beta": 3}, candidate_count)


def test_halving_keeps_the_winners_own_baseline_so_that_a_useless_penalty_is_not_better():
    """β has no effect at full length, but the baseline of the best α starts slowly."""

    def get_final_score(algorithm, dataset):
        return getattr(algorithm, "alpha", 0)

    def get_early_score(algorithm, dataset):
        return algorithm.alpha if algorithm.beta else -algorithm.alpha

    space = make_search_space({"alpha": [1, 2, 3], "beta": [1, 2, 3]})
    selections, verdicts, _ = simulate_search(
        space, get_final_score, get_early_score=get_early_score
    )
    assert [selection.baseline for selection in selections.values()] == [{"alpha": 3, "beta": 0}]
    assert set(verdicts["verdict"]) == {"cannot tell"}


def test_any_setting_can_be_searched_against_its_default():
    entry = {"batch_size": {"low": 1, "high": 3}, "hidden": [[8], [8, 8]]}
    selections, _, rounds = simulate_search(
        make_search_space(entry, {"budget": 50, "scheduler": "none"}, use="td3_bc"),
        lambda algorithm, _: algorithm.batch_size * len(algorithm.hidden),
    )
    [selection] = selections.values()
    assert sum(map(len, rounds)) == 6  # all 3 × 2 points, although the budget is 50
    assert selection.winner == {"batch_size": 3, "hidden": (8, 8)}
    assert selection.baseline == {"batch_size": 256, "hidden": (256, 256)}


def test_per_dataset_gives_each_dataset_a_winner_and_a_holm_corrected_verdict():
    def get_mean_score(algorithm, dataset):
        best_beta = 1 + DATASETS.index(dataset)
        return float(getattr(algorithm, "beta", 0) == best_beta)

    selections, verdicts, _ = simulate_search(
        make_search_space({"beta": [1, 2]}, {"per_dataset": True}), get_mean_score, noise_std=0.01
    )
    assert [selection.winner["beta"] for selection in selections.values()][:2] == [1, 2]
    # Each dataset has one row for the baseline and one for BC.
    # The third dataset's best β is 3, which is not searched.
    assert list(verdicts["verdict"][::2]) == ["better", "better", "cannot tell"]
    # The smallest p-value for 10 seeds is 2 / 2**10. Holm's correction multiplies it by 3.
    assert verdicts["p"][0] >= 3 * 2 / 2**10


@pytest.mark.parametrize(
    ("entry", "tune", "overrides", "message"),
    [
        # Significance needs 6 pairs of runs, or 7 with Holm's correction for 3 datasets. A seed
        # gives one pair per pooled dataset.
        ({"beta": [1, 2]}, {"confirmation_seeds": 1}, {}, "this search needs at least 2"),
        ({"beta": [1, 2]}, {"confirmation_seeds": 5}, {"datasets": DATASETS[:1]}, "at least 6"),
        ({"beta": [1, 2]}, {"confirmation_seeds": 6, "per_dataset": True}, {}, "at least 7"),
        ({"beta": BETA_RANGE}, None, {}, "tune.budget is missing"),
        (
            {"beta": BETA_RANGE | {"low": 0}},
            None,
            {},
            "low must be greater than 0 in a logarithmic range",
        ),
        (
            {"beta": {"low": -1, "high": 1}},
            None,
            {},
            "phased_gp.beta is -1.0, but should be greater",
        ),
        (
            {"beta": {"low": 1, "hi": 2}},
            None,
            {},
            "beta.hi is not a key of a range; did you mean high",
        ),
        ({"beta": 1}, None, {}, "none has a list or a range"),
        ({"beta": [1, 2]}, {"budgt": 1}, {}, "did you mean budget"),
        ({"beta": [1, 2]}, {"baseline": {"bta": 0}}, {}, "tune.baseline.bta is not a setting"),
    ],
)
def test_an_invalid_search_is_rejected(entry, tune, overrides, message):
    with pytest.raises(InputError, match=message):
        make_search_space(entry, tune, **overrides)


def test_the_built_in_search_space_is_valid():
    space = parse_search_space(loader.read_spec("tune_beta", {}))
    assert (list(space.ranges), space.baseline_settings) == (["beta"], {"beta": 0})
