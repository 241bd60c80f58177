"""Compares the baselines' components with independently computed values.

`stretch` is the n-step segment length, and `spread` is a Gaussian policy's standard deviation.
`ends` flags each episode's last transition.
"""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad
from scipy.stats import expectile, norm

from offsweep.algorithms import (
    abm,
    awr,
    bear,
    ensemble,
    episodes,
    gaussian,
    iql,
    policy_gradient,
    values,
)
from offsweep.algorithms.divergence import build_divergence_learner, compute_divergence
from offsweep.algorithms.learner import Task
from offsweep.algorithms.networks import compute_state_value
from offsweep.algorithms.trainer import Trainer
from tests import chain

POLICY_MEANS = [0.1, 0.3, -0.3]
SMALL_SETTINGS = {"hidden": [32], "batch_size": 256, "critic_lr": 3e-3, "actor_lr": 3e-3}


def make_task(rewards, ends, terminals, settings, parents=None):
    """Return a task whose row i is a transition from state i to state i + 1."""
    obs = torch.arange(len(rewards) + 1.0)[:, None]
    data = {"obs": obs[:-1], "next_obs": obs[1:], "action": 0 * obs[1:]}
    data |= {"reward": torch.Tensor(rewards), "terminal": torch.Tensor(terminals)}
    return Task(
        data,
        SMALL_SETTINGS | settings,
        parents or {},
        np.random.default_rng(0),
        torch.Tensor(ends) > 0,
    )


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.sampled_from([0, 0.5, 1]))
def test_discounted_sums_and_segments_stop_at_episode_boundaries(lengths, discount):
    episode_rewards = torch.arange(float(sum(lengths))).split(lengths)
    ends = [step == length - 1 for length in lengths for step in range(length)]
    task = make_task(torch.cat(episode_rewards).tolist(), ends, terminals=ends, settings={})
    expected_sums = [
        sum(discount**delay * reward for delay, reward in enumerate(rewards[start:].tolist()))
        for rewards in episode_rewards
        for start in range(len(rewards))
    ]
    sums = episodes.compute_discounted_sum(task.data["reward"], discount, task.ends)
    assert sums.tolist() == pytest.approx(expected_sums)
    segments = episodes.split_into_segments(task, 4)
    padded, valid = segments["reward"], segments["valid"]
    actual = [row[mask > 0].tolist() for row, mask in zip(padded, valid, strict=True)]
    assert actual == [
        segment.tolist() for rewards in episode_rewards for segment in rewards.split(4)
    ]
    # `path` holds the observations, and row i has both observation i and reward i.
    assert torch.equal(segments["path"][:, :-1, 0] * valid, padded * valid)


@pytest.mark.parametrize(
    ("kind", "f"),
    [
        ("kl", lambda t: t * np.log(t)),
        ("chi2", lambda t: (t - 1) ** 2),
        ("tv", lambda t: abs(t - 1) / 2),
    ],
)
def test_a_divergence_is_the_mean_of_f_under_the_prior(kind, f):
    policy, prior = norm(0.5, 0.3), norm(0.1, 0.3)
    expected, _ = quad(
        lambda a: prior.pdf(a) * f(policy.pdf(a) / prior.pdf(a)), -3, 4, points=[0.3]
    )
    # The means are equal in the second action dimension, so it adds no divergence.
    mean, prior_mean, std = torch.tensor([[0.5, 0.2], [0.1, 0.2], [0.3, 0.7]])
    actual = compute_divergence(kind, mean, prior_mean, std)
    assert actual.item() == pytest.approx(expected, rel=1e-4)


def test_a_clipped_action_has_the_probability_of_the_gaussian_tail():
    actions = np.array([-1, -0.4, 0.9, 1])
    mean, std = torch.tensor([0.7, chain.POLICY_STD])
    actual = gaussian.compute_log_prob(torch.tensor(actions)[:, None], mean, std)
    assert actual.tolist() == pytest.approx(chain.compute_log_prob(actions, 0.7), rel=1e-5)


def compute_exact_gradient(value_function):
    """Return the gradient of `value_function(means)` in the actor's weights, at `POLICY_MEANS`."""
    weights = chain.make_actor(POLICY_MEANS)[0].requires_grad_()
    return torch.autograd.grad(value_function(weights[:, 0].tanh()), weights)[0].flatten().tolist()


@pytest.mark.parametrize("baseline", [[0.0, 0, 0], [1.0, -1, 2]])
def test_the_weighted_policy_gradient_matches_the_exact_gradient_with_any_baseline(baseline):
    task = chain.make_task(300_000, settings={}, parents={})
    task.data["terminal"][task.ends] = 1  # the exact value stops at the time limit
    batch = episodes.split_into_segments(task, chain.HORIZON, log_prob=task.log_probs)
    state = {"spread": [torch.tensor([chain.POLICY_STD])]}
    state["value"] = [torch.tensor(baseline)[:, None], torch.zeros(1)]
    hyper = {"gamma": torch.tensor(chain.GAMMA), "max_weight": torch.tensor(1e9)}
    compute_gradients = torch.func.grad(policy_gradient.compute_weighted_objective, has_aux=True)
    gradients, _ = compute_gradients(chain.make_actor(POLICY_MEANS), state, batch, hyper)
    expected = compute_exact_gradient(chain.compute_exact_value)
    assert gradients[0].flatten().tolist() == pytest.approx(expected, rel=0.05)


def test_the_approximate_policy_gradient_is_the_gradient_of_mean_q_over_dataset_states():
    # Q = relu(1000 a + 1) − relu(1000 a) is about 0 for a negative action a, and 1 for a positive
    # one. Its mean under π is therefore Φ(mean / std).
    hidden_layer = [torch.tensor([3 * [0.0] + [1e3]] * 2).T, torch.tensor([1.0, 0.0])]
    critic = [
        param[None] for param in (*hidden_layer, torch.tensor([[1.0], [-1.0]]), torch.zeros(1))
    ]
    state = {"critic": critic, "spread": [torch.tensor([chain.POLICY_STD])]}
    task = chain.make_task(100_000, settings={}, parents={})
    obs = task.data["obs"]
    noise = torch.from_numpy(task.rng.standard_normal((len(obs), 1), np.float32))
    compute_gradients = torch.func.grad(policy_gradient.compute_approximate_objective)
    gradients = compute_gradients(chain.make_actor(POLICY_MEANS), state, obs, noise)
    expected = compute_exact_gradient(
        lambda means: obs.mean(0) @ torch.special.ndtr(means / chain.POLICY_STD)
    )
    assert gradients[0].flatten().tolist() == pytest.approx(expected, rel=0.05)


def test_v_bootstraps_through_a_time_limit_but_not_a_terminal():
    settings = {"gamma": 0.5, "td_lambda": 0.9, "stretch": 2}
    task = make_task(rewards=[1] * 4, ends=[0, 0, 1, 1], terminals=[0, 0, 0, 1], settings=settings)
    trainer = Trainer(values.build_value_learner(task), task.settings)
    trainer.run_steps(800, task.rng)
    actual = compute_state_value(trainer.state["value"], task.data["obs"])
    # Row 2 ends at a time limit, so V(2) = 1 + γ V(3). Row 3 is terminal, so V(3) = 1.
    assert actual.tolist() == pytest.approx([1.875, 1.75, 1.5, 1], abs=0.03)


def test_awr_weights_are_clipped_exponentials_of_standardised_advantages():
    settings = {"gamma": 0.5, "td_lambda": 0.5, "temperature": 2.0, "max_weight": 1.5}
    identity_value = {"value": {"value": [torch.ones(1, 1), torch.zeros(1)]}}
    learner = awr.build_actor_learner(
        make_task(
            rewards=[1, 4, 0],
            ends=[0, 1, 1],
            terminals=[0, 1, 0],
            settings=settings,
            parents=identity_value,
        )
    )
    # With V(s) = s, the TD errors are 1.5, 3 and 1.5 − 2, and γλ = 0.25.
    advantages = np.array([1.5 + 0.25 * 3, 3, 1.5 - 2])
    expected = np.exp((advantages - advantages.mean()) / advantages.std() / 2).clip(max=1.5)
    assert learner.data["weight"].tolist() == pytest.approx(expected, rel=1e-4)


def test_abm_n_step_returns_extend_to_the_end_of_each_segment():
    settings = {"gamma": 0.5, "stretch": 2, "target_every": 1}
    parents = {"behaviour": {"actor": chain.make_actor([0.0]), "spread": [torch.ones(1)]}}
    data = abm.build_abm_learner(
        make_task(
            rewards=[1, 2, 4, 8],
            ends=[0, 0, 1, 1],
            terminals=[0, 0, 1, 0],
            settings=settings,
            parents=parents,
        )
    ).data
    assert data["n_step_return"].tolist() == [2, 2, 4, 8]
    assert data["bootstrap_discount"].tolist() == [0.25, 0.5, 0, 0.5]
    assert data["bootstrap_obs"].flatten().tolist() == [2, 2, 3, 4]


def test_iql_v_is_the_expectile_of_q():
    settings = {"gamma": 0.0, "tau": 0.1, "expectile": 0.8}
    task = make_task(rewards=[0, 1, 4], ends=[1] * 3, terminals=[1] * 3, settings=settings)
    task.data.update(obs=torch.zeros(3, 1), action=torch.tensor([[-1.0], [0.0], [1.0]]))
    trainer = Trainer(iql.build_expectile_learner(task), task.settings)
    trainer.run_steps(600, task.rng)
    actual = compute_state_value(trainer.state["value"], torch.zeros(1, 1)).item()
    assert actual == pytest.approx(expectile([0, 1, 4], 0.8), abs=0.1)


def test_mmd_and_pessimistic_q_match_analytic_values():
    policy_actions = torch.tensor([[[0.0, 0]], [[1.0, 1]]])
    behaviour_actions = torch.tensor([[[0.0, 0]]])
    # The mean kernel within the policy's actions, plus that within the behaviour policy's, minus
    # twice that between them. The kernel is 1 for equal actions, and 1 / e for the unequal pair.
    squared_mmd = (2 + 2 / np.e) / 4 + 1 - (1 + 1 / np.e)
    mmd = bear.compute_mmd(policy_actions, behaviour_actions, torch.tensor(1.0))
    assert mmd.item() == pytest.approx(squared_mmd**0.5, rel=1e-4)
    q = torch.tensor([[1.0], [3.0], [5.0]])
    lower_bound = ensemble.compute_pessimistic_q(q, {"caution": "std", "k": 0.5})
    assert lower_bound.item() == pytest.approx(2)
    assert ensemble.compute_pessimistic_q(q, {"caution": "worst"}).item() == 1


@pytest.mark.parametrize("kind", ["kl", "chi2", "tv"])
def test_the_divergence_penalty_is_subtracted_in_the_critic_target(kind):
    settings = {"gamma": 1.0, "f": kind, "weight": 2.0, "target_every": 9}
    parents = {"behaviour": {"actor": chain.make_actor([0.0]), "spread": [torch.ones(1)]}}
    task = make_task(rewards=[0], ends=[1], terminals=[0], settings=settings, parents=parents)
    learner = build_divergence_learner(task)
    zero_critic = [0 * param for param in learner.state["critic"]]
    learner.state.update(
        actor=chain.make_actor([0.5]), critic=zero_critic, critic_target=zero_critic
    )
    # The means of the actor and the prior are 0.5 standard deviations apart.
    divergence = {"kl": 0.125, "chi2": np.expm1(0.25), "tv": 2 * norm.cdf(0.25) - 1}[kind]
    metrics = Trainer(learner, task.settings).run_steps(1, task.rng)
    # Q is 0 and the target is −weight · divergence, with weight = 2. The loss sums 2 critics.
    assert metrics["td_loss"].mean == pytest.approx(2 * (2 * divergence) ** 2, rel=1e-4)
