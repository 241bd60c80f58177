"""The parts of ReBRAC, CQL, EDAC and percentile BC, against values that are derived separately.

`benchmarks/parity.py` compares their whole updates with their authors' code.
"""

import math
from itertools import permutations

import numpy as np
import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from offsweep.algorithms import cql, edac, percent_bc, rebrac, sac
from offsweep.algorithms.d4rl_baselines import CQL, PercentBC, ReBRAC
from offsweep.algorithms.learner import Task
from offsweep.algorithms.networks import act, replace_params
from offsweep.algorithms.trainer import Trainer

ENDS = torch.tensor([0, 1, 1, 0, 0, 1], dtype=torch.bool)


def create_task(algorithm):
    generator = torch.Generator().manual_seed(0)
    data = {
        "obs": torch.randn(6, 3, generator=generator),
        "next_obs": torch.randn(6, 3, generator=generator),
        "action": torch.tensor([0.1, 0.2, 0.3, 0.4, 0.5, 0.6])[:, None],
        "reward": torch.tensor([2.0, 2.0, 3.0, 1.0, 1.0, 3.0]),  # episode returns: 4, 3 and 5
        "terminal": torch.zeros(6),
    }
    return Task(data, algorithm.stages().settings, {}, np.random.default_rng(0), ENDS)


def test_the_tanh_gaussians_density_matches_torch_distributions():
    torch.manual_seed(0)
    policy = sac.TanhGaussian(0.5 * torch.randn(9, 2), torch.rand(9, 2) - 1.5)
    action, log_prob = policy.sample(torch.randn(4, 9, 2))
    reference = TransformedDistribution(Normal(policy.mean, policy.log_std.exp()), TanhTransform())
    for actual in log_prob, policy.compute_log_prob(action):
        torch.testing.assert_close(actual, reference.log_prob(action).sum(-1), atol=1e-3, rtol=0)
    assert policy.compute_log_prob(torch.ones(9, 2)).isfinite().all()


@pytest.mark.parametrize("layer_norm", [False, True])
def test_the_evaluated_action_is_the_tanh_of_the_gaussians_mean(layer_norm):
    task = create_task(CQL(hidden=[8, 4], layer_norm=layer_norm))
    state, obs = sac.init_sac_state(task, critic_count=2), task.data["obs"]
    policy = sac.compute_policy(state["actor"], state["log_std_head"], obs)
    torch.testing.assert_close(policy.mean.tanh(), act(state["actor"], obs), atol=1e-9, rtol=1e-4)
    assert len(policy.log_std.unique()) > 1  # it depends on the observation


def test_cqls_proposals_estimate_the_integral_of_exp_q():
    torch.manual_seed(0)
    policy = sac.TanhGaussian(torch.tensor([[0.3, -0.2]]), torch.zeros(1, 2))
    next_policy = sac.TanhGaussian(torch.tensor([[-0.1, 0.4]]), torch.zeros(1, 2))
    actions, log_densities = cql.sample_proposals(policy, next_policy, torch.randn(60_000, 1, 2))
    # For Q = a₁, the integral of exp Q over [−1, 1]² is 2 (e − 1/e), from each proposal.
    for samples in (actions[..., 0] - log_densities).exp().chunk(3):
        assert samples.mean().item() == pytest.approx(2 * (math.e - 1 / math.e), rel=0.03)


def test_edacs_penalty_is_the_sum_of_pairwise_cosines_over_n_minus_1():
    torch.manual_seed(0)
    gradients = torch.randn(4, 7, 3)
    expected = sum(torch.cosine_similarity(*pair).mean() for pair in permutations(gradients, 2)) / 3
    torch.testing.assert_close(edac.compute_gradient_similarity(gradients), expected)


def test_rebrac_penalises_the_next_action_only_within_an_episode():
    task = create_task(ReBRAC(hidden=[4], gamma=0.5, critic_beta=10, policy_noise=0))
    learner = rebrac.build_rebrac_learner(task)
    # With zero weights, Q = 0 and a′ = 0, so the target is r − 0.5 · 10 · (next action)².
    state = {name: replace_params(x, map(torch.zeros_like, x)) for name, x in learner.state.items()}
    hyper = Trainer(learner, task.settings).hyper
    _, metrics = rebrac.update_critic(state, learner.data, torch.zeros(6, 1), hyper)
    targets = np.array([2 - 5 * 0.2**2, 2, 3, 1 - 5 * 0.5**2, 1 - 5 * 0.6**2, 3])
    assert metrics["td_loss"].item() == pytest.approx(2 * np.square(targets).mean())


@pytest.mark.parametrize(
    ("fraction", "expected_actions"),
    [(0.1, [0.4, 0.5, 0.6]), (0.7, [0.1, 0.2, 0.4, 0.5, 0.6]), (1, [0.1, 0.2, 0.3, 0.4, 0.5, 0.6])],
)
def test_percent_bc_keeps_the_episodes_with_the_highest_returns(fraction, expected_actions):
    learner = percent_bc.build_percent_bc_learner(create_task(PercentBC(fraction=fraction)))
    assert learner.data["action"].flatten().tolist() == pytest.approx(expected_actions)
