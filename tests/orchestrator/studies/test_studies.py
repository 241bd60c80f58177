"""Tests that compare each study's results with analytic values."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import offsweep
from offsweep.studies import bandit_domain, bandits, bounds, linear, lineworld, shift
from offsweep.studies.critic_fitting import fit_critics
from offsweep.studies.fourier import FourierSeries
from tests.support import run_cli


def test_the_covering_radius_stays_large_for_a_deterministic_policy():
    result = run_cli("study", "coverage", "--out", "out", "--seeds", 2)
    assert "covering radius goes from" in result.stdout
    suffixes = {file.suffix for file in Path("out").glob("coverage.*")}
    assert suffixes == {".png", ".pdf", ".csv", ".md", ".tex"}
    radii = offsweep.study("coverage", "out", seeds=2).runs.groupby(["policy", "samples"])["eta"]
    # The distance from the sine curve to the corner (0, −1) is about 0.8.
    assert radii.min()["deterministic", 10_000] > 0.75
    assert radii.max()["stochastic", 10_000] < 0.5


def test_a_state_only_critic_reaches_the_loss_threshold_with_zero_action_gradient():
    data = bandit_domain.apply_sine_policy(np.linspace(0, 1, 100), amplitude=0.6)
    rewards = bandits.REWARD_FUNCTIONS["quadratic"](data)
    for zero_action_weights in False, True:
        critics = fit_critics(
            data,
            rewards,
            seed_count=2,
            loss_threshold=1e-3,
            max_steps=5000,
            zero_action_weights=zero_action_weights,
        )
        errors = np.square(critics.compute_values(data) - rewards).mean(1)
        # Training stops at the first step with an MSE of at most 1e-3, so the MSE is just below it.
        assert errors == pytest.approx([9e-4] * 2, abs=1.1e-4)
        assert (critics.compute_gradients(data)[..., 1] == 0).all() == zero_action_weights


def test_the_reward_functions_match_their_documented_formulas():
    points = np.array([[0.5, 0], [1, 1], [0.5, 0.6], [0.25, 0.6], [0.25, -0.6]])
    assert bandits.REWARD_FUNCTIONS["quadratic"](points)[:3] == pytest.approx([0, -1, -0.18])
    assert bandits.REWARD_FUNCTIONS["ring"](points)[2] == pytest.approx(1)
    assert bandits.REWARD_FUNCTIONS["four pits"](points)[3:] == pytest.approx([-1, -1], abs=1e-4)


def test_gradient_descent_preserves_the_difference_of_a_linear_critics_paired_weights():
    rng = np.random.default_rng(0)
    # The weights are for 10 state and 9 action coordinates, and the policy is aᵢ = sᵢ.
    initial_weights, states = rng.uniform(-1, 1, (50, 19)), rng.standard_normal((1000, 10))
    weights, losses = linear.run_gradient_descent(initial_weights, states, beta=0)
    assert losses.max() < 1e-20
    # The weights on aᵢ and sᵢ converge to a sum of 1, and keep their initial difference.
    expected = (1 + initial_weights[:, 10:] - initial_weights[:, :9]) / 2
    assert weights[:, 10:] == pytest.approx(expected)


def test_the_wrong_sign_fraction_matches_its_analytic_probability(monkeypatch):
    monkeypatch.setattr(linear, "STEP_COUNT", 5000)
    runs = offsweep.study("linear", "out", seeds=3).runs
    fractions = runs[runs["beta"] == 0].groupby("scale")["wrong_sign"].mean()
    # The weight on aᵢ ends negative if the initial weight on sᵢ exceeds that on aᵢ by more than 1.
    # Both are drawn from U(±half_width), so their difference has a triangular distribution.
    half_width = fractions.index.to_numpy() / np.sqrt(19)  # 19 inputs, of which 9 are actions
    probability_per_action = np.maximum(2 * half_width - 1, 0) ** 2 / (8 * half_width**2)
    expected = 1 - (1 - probability_per_action) ** 9
    assert fractions.to_numpy() == pytest.approx(expected, abs=0.08)
    assert fractions[1] == 0  # at PyTorch's default scale


def test_fourier_series_gradients_match_finite_differences():
    series = FourierSeries.sample_random(bandwidth=2, seed_count=3, rms=1, base_seed=0)
    points = bandit_domain.make_grid(5)
    for axis, offset in enumerate(np.eye(2) * 1e-6):
        change = series.compute_values(points + offset) - series.compute_values(points - offset)
        assert series.compute_gradients(points)[..., axis] == pytest.approx(change / 2e-6, abs=1e-5)


def test_the_measured_errors_are_within_the_papers_bounds(monkeypatch):
    monkeypatch.setattr(bounds, "MAX_STEPS", 100)
    runs = offsweep.study("bounds", "out", seeds=2).runs
    assert len(runs) == 20  # 5 periods × 2 critics × 2 seeds
    assert (runs["value_error"] <= runs["value_bound"]).all()
    # The `slope_*` columns are about ∇ₐQ, whose bound applies only to a bandlimited critic.
    bandlimited_runs = runs[runs["critic"] == "Fourier"]
    assert (bandlimited_runs["slope_error"] <= bandlimited_runs["slope_bound"]).all()
    # The policy takes every action within one period, which bounds the covering radius η.
    assert (runs["eta"] <= runs["period"] + 0.01).all()
    assert runs.loc[runs["critic"] == "ReLU", "slope_bound"].isna().all()


def test_the_gradient_bound_fails_for_a_critic_that_is_not_bandlimited():
    reward = FourierSeries.sample_random(bandwidth=1, seed_count=1, rms=0.01, base_seed=0)
    data = bandit_domain.apply_sine_policy(np.linspace(0, 1, 20_000), amplitude=1, period=1 / 200)
    # The critic is the reward plus one small high-frequency cosine.
    cosine_weights, sine_weights = np.split(reward.weights, 2, axis=1)
    frequencies = np.vstack([reward.frequencies, [0, 37]])
    weights = np.c_[cosine_weights, 0.01, sine_weights, 0]
    critic = replace(reward, frequencies=frequencies, weights=weights)
    errors = bounds.measure_errors(reward, critic, data, bandwidth=1).iloc[0]
    assert errors["value_error"] <= errors["value_bound"]
    assert errors["slope_error"] > errors["slope_bound"]


def test_invalid_arguments_are_rejected_before_any_output_is_written():
    with pytest.raises(offsweep.InputError, match="did you mean bandits"):
        offsweep.study("bandit", "out")
    with pytest.raises(offsweep.InputError, match="seeds"):
        offsweep.study("linear", "out", seeds=1)
    assert not Path("out").exists()


def test_in_lineworld_the_support_constraint_succeeds_and_the_kl_penalty_fails():
    always_right = np.tile([0.0, 1.0, 0.0], (lineworld.STATE_COUNT, 1))
    assert lineworld.compute_success_probability(always_right) == 1
    right_or_terminate = always_right * 0.5 + [0, 0, 0.5]
    steps_to_goal = lineworld.STATE_COUNT - lineworld.START_STATE
    assert lineworld.compute_success_probability(right_or_terminate) == 0.5**steps_to_goal
    runs = offsweep.study("lineworld", "out", seeds=2).runs
    assert (runs.loc[runs["constraint"] == "support", "success"] == 1).all()
    assert (runs.loc[runs["weight"] == 1, "success"] < 1e-4).all()


@pytest.mark.slow
def test_without_a_policy_constraint_q_diverges_at_every_dataset_size(monkeypatch):
    monkeypatch.setattr(shift, "DATASET_SIZES", (500, 2000))
    monkeypatch.setattr(shift, "EPOCH_COUNT", 2)
    monkeypatch.setattr(shift, "STEPS_PER_EPOCH", 600)
    monkeypatch.setattr(shift, "EVALUATION_EPISODES", 1)
    medians = offsweep.study("shift", "out", seeds=2).runs.groupby(["step", "learner"]).median()
    initial, final = medians.loc[0], medians.loc[shift.EPOCH_COUNT * shift.STEPS_PER_EPOCH]
    td3_bc = "TD3+BC, 2,000 transitions"
    assert (final["q"].drop(td3_bc) > 3 * final["q"][td3_bc]).all()
    assert (final["return"] < initial["return"] / 2).drop(td3_bc).all()
