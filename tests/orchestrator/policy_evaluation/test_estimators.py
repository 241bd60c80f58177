"""The off-policy estimators, compared with exact values on the Markov chain of `tests.chain`.

In estimator names, `is` is importance sampling, `sn` self-normalised, `pd` per-decision, and `dr`
doubly robust.
"""

import numpy as np
import pytest
import torch

from offsweep.algorithms import fqe
from offsweep.algorithms.trainer import Trainer
from offsweep.policy_evaluation.importance_sampling import (
    Trajectories,
    compute_estimates,
    compute_standard_errors,
    compute_weight_diagnostics,
)
from offsweep.policy_evaluation.lower_bound import (
    compute_improvement_bound,
    compute_mean_lower_bound,
)
from tests import chain

ESTIMATORS = ["is", "snis", "pdis", "snpdis", "dr"]
TARGET_POLICY_MEANS = np.array([0.1, 0.3, 0.3])
TARGET_VALUE = chain.compute_exact_value(TARGET_POLICY_MEANS).item()
TRUE_IMPROVEMENT = TARGET_VALUE - chain.compute_exact_value(chain.BEHAVIOUR_MEANS).item()
INACCURATE_Q = np.array([[1.0, 2.0], [0.0, 3.0], [1.0, 1.5]])  # (state, left or right)


def sample_trajectories(episode_count, rng):
    data = chain.collect_transitions(episode_count, rng)
    state, action = data["obs"].argmax(1), data["action"][:, 0]
    right_probability = torch.special.ndtr(
        torch.tensor(TARGET_POLICY_MEANS / chain.POLICY_STD)
    ).numpy()
    left_q, right_q = INACCURATE_Q.T
    state_values = (1 - right_probability) * left_q + right_probability * right_q
    return Trajectories(
        gamma=chain.GAMMA,
        timestep=data["step"],
        reward=data["reward"],
        log_ratio=chain.compute_log_prob(action, TARGET_POLICY_MEANS[state]) - data["log_prob"],
        q_value=INACCURATE_Q[state, (action > 0).astype(int)],
        state_value=state_values[state],
    )


def test_estimates_and_weight_diagnostics_match_worked_examples():
    # The two episodes have returns 3 and 2. Their cumulative importance weights are (2, 3) at
    # t = 0 and (1, 3) at t = 1, since the second episode has ended and keeps its last weight.
    trajectories = Trajectories(
        gamma=0.5,
        timestep=np.array([0, 1, 0]),
        reward=np.array([1.0, 4.0, 2.0]),
        log_ratio=np.log([2, 0.5, 3]),
        q_value=np.ones(3),
        state_value=np.full(3, 2.0),
    )
    assert compute_estimates(trajectories) == pytest.approx(
        {
            "is": (3 + 6) / 2,
            "snis": 9 / 4,
            "pdis": (4 + 6) / 2,
            "snpdis": 8 / 5 + 0.5,
            "dr": (5.5 + 5) / 2,
        }
    )
    # The effective sample size is 25 / 13 at t = 0 and 16 / 10 at t = 1, and the normalised
    # discounts are 2 / 3 and 1 / 3.
    assert compute_weight_diagnostics(trajectories) == pytest.approx(
        {
            "episode_ess": 16 / 10,
            "episode_weight": 2,
            "decision_ess": 1 / (2 / 3 * 13 / 25 + 1 / 3 * 10 / 16),
            "decision_weight": 2 / 3 * 2.5 + 1 / 3 * 2,
        }
    )


def test_is_pdis_and_dr_are_unbiased_on_five_episodes_and_snis_is_not():
    rng = np.random.default_rng(0)
    replicates = [compute_estimates(sample_trajectories(5, rng)) for _ in range(1500)]
    for estimator in "is", "pdis", "dr", "snis":
        values = np.array([estimates[estimator] for estimates in replicates])
        z_score = abs(values.mean() - TARGET_VALUE) / values.std() * len(values) ** 0.5
        assert z_score > 4 if estimator == "snis" else z_score < 3, estimator


def test_all_estimators_converge_and_their_standard_errors_are_calibrated():
    rng = np.random.default_rng(1)
    assert compute_estimates(sample_trajectories(200_000, rng)) == pytest.approx(
        dict.fromkeys(ESTIMATORS, TARGET_VALUE), rel=0.01
    )
    datasets = [sample_trajectories(1000, rng) for _ in range(100)]
    replicates = [compute_estimates(dataset) for dataset in datasets]
    standard_errors = [compute_standard_errors(dataset) for dataset in datasets[:20]]
    for estimator in ESTIMATORS:
        empirical_std = np.std([estimates[estimator] for estimates in replicates])
        mean_standard_error = np.mean([errors[f"{estimator}_error"] for errors in standard_errors])
        assert mean_standard_error == pytest.approx(empirical_std, rel=0.25)


@pytest.mark.parametrize("log_ratio", [-900.0, 900.0])
def test_weights_that_would_overflow_or_underflow_are_still_normalised(log_ratio):
    rewards = np.array([1.0, 1, 3, 3])
    timesteps = np.array([0, 1, 0, 1])
    trajectories = Trajectories(
        gamma=1.0,
        timestep=timesteps,
        reward=rewards,
        log_ratio=np.full(4, log_ratio),
        q_value=rewards,
        state_value=rewards,
    )
    facts = compute_estimates(trajectories) | compute_weight_diagnostics(trajectories)
    assert np.isfinite(list(facts.values())).all()
    assert (facts["snis"], facts["episode_ess"]) == pytest.approx((4, 2))


def test_the_improvement_bound_has_its_nominal_coverage_and_tightens_with_data():
    rng = np.random.default_rng(2)
    mean_gaps_to_truth = []
    for episode_count in 100, 1000, 10_000:
        dataset_count = 30_000 // episode_count + 20
        datasets = (sample_trajectories(episode_count, rng) for _ in range(dataset_count))
        bounds = np.array(
            [compute_improvement_bound(dataset, significance_level=0.05) for dataset in datasets]
        )
        assert (bounds > TRUE_IMPROVEMENT).mean() <= 0.05
        mean_gaps_to_truth.append(TRUE_IMPROVEMENT - bounds.mean())
    assert mean_gaps_to_truth[0] > 2 * mean_gaps_to_truth[1] > 4 * mean_gaps_to_truth[2] > 0
    assert bounds.min() > 0  # with 10,000 episodes, the improvement is always detected


@pytest.mark.parametrize("significance_level", [0.05, 0.5])
def test_the_mean_lower_bound_has_its_nominal_coverage_with_rare_large_values(significance_level):
    rng = np.random.default_rng(3)
    sample_sets = [50.0 * (rng.random(100) < 0.02) for _ in range(400)]  # the true mean is 1
    bounds = np.array(
        [compute_mean_lower_bound(samples, significance_level) for samples in sample_sets]
    )
    assert (bounds > 0.2).mean() > 0  # the bound is not trivially 0
    assert (bounds > 1).mean() <= significance_level


def test_fqe_evaluates_the_target_policy_and_not_the_behaviour_policy():
    policy_means = np.array([0.5, 0.5, 0.5])
    settings = {"gamma": chain.GAMMA, "steps": 1500, "hidden": [32, 32], "batch_size": 256}
    task = chain.make_task(20_000, settings, {"policy": {"actor": chain.make_actor(policy_means)}})
    trainer = Trainer(fqe.build_fqe_learner(task), settings | {"critic_lr": 3e-3})
    trainer.run_steps(settings["steps"], task.rng)
    initial_obs, initial_action = torch.eye(3)[:1], torch.tensor([[0.5]])
    remaining_fraction = torch.ones(1)  # FQE's input `remaining` is 1 at t = 0
    scaled_q = fqe.compute_q(
        trainer.state["q_target"], initial_obs, remaining_fraction, initial_action
    )
    [reward_scale] = trainer.state["unit"]  # the divisor that FQE applied to the rewards
    estimate = scaled_q * reward_scale
    expected = chain.compute_exact_value(policy_means, std=1e-9)
    assert estimate.item() == pytest.approx(expected.item(), rel=0.06)


@pytest.mark.parametrize(
    ("episode_lengths", "terminals", "expected_horizon"),
    [
        ([5, 5, 2], [0, 0, 0], 5),  # collection stopped during the last episode
        ([3, 9, 7], [1, 1, 0], 9),  # no earlier episode is truncated, so the longest applies
        ([2, *20 * [8]], 21 * [0], 8),  # up to 10% of the episodes may be truncated below 8
        ([2, *20 * [8]], [0, *20 * [1]], 8),  # as above, but the other episodes terminate
        ([500], [0], 66),  # 66 is the first t with 0.9ᵗ < 0.001
    ],
)
def test_the_horizon_is_inferred_from_truncations_and_capped_by_the_discount(
    episode_lengths, terminals, expected_horizon
):
    row_count = sum(episode_lengths)
    last_rows = np.cumsum(episode_lengths) - 1
    ends = torch.zeros(row_count, dtype=torch.bool)
    ends[last_rows] = True
    terminal = torch.zeros(row_count)
    terminal[last_rows] = torch.Tensor(terminals)
    assert fqe.infer_horizon(ends, terminal, gamma=0.9) == expected_horizon
