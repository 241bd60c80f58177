"""Compares the losses with analytic values, and their gradients with finite differences."""

import numpy as np
import pytest
import torch

from offsweep.algorithms import losses, networks


def make_tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


# One-layer critics, so Q₁ = 3s₁ + 4s₂ + 2a + 1 and Q₂ = −a + 5.
CRITICS = [make_tensor([[3], [4], [2]], [[0], [0], [-1]]), make_tensor([1], [5])]
BATCH = {
    "obs": make_tensor([1, 0], [0, 1]),
    "action": make_tensor([0.5], [-1]),
    "reward": make_tensor(1, 2),
    "next_obs": make_tensor([0, 0], [1, 1]),
    "terminal": make_tensor(0, 1),
}


def test_the_td_target_uses_the_minimum_critic_and_does_not_bootstrap_at_a_terminal():
    target = losses.td_target(CRITICS, BATCH, make_tensor([1], [1]), torch.tensor(0.5))
    # In the first row, Q₁ is 3 and Q₂ is 4. The second row is terminal.
    assert target.tolist() == [1 + 0.5 * min(3, 4), 2]


def test_the_critic_loss_is_the_sum_of_both_critics_mean_squared_errors():
    loss, _ = losses.critic_loss(CRITICS, BATCH, make_tensor(4, 4))
    # Q₁ is 5 and 3, and Q₂ is 4.5 and 6.
    assert loss == pytest.approx((1**2 + 1**2) / 2 + (0.5**2 + 2**2) / 2)


def test_the_penalty_sums_each_gradient_norm_divided_by_its_dimension():
    loss, metrics = losses.critic_loss(CRITICS, BATCH, make_tensor(4, 4), beta=torch.tensor(10.0))
    # Each critic adds ‖∇ₛQ‖ / obs_dim + ‖∇ₐQ‖ / action_dim.
    expected_penalty = (5 / 2 + 2 / 1) + (0 / 2 + 1 / 1)
    assert metrics["penalty"] == pytest.approx(expected_penalty)
    td_loss = 3.125  # as in the previous test
    assert loss == pytest.approx(td_loss + 10 * expected_penalty)


@pytest.mark.parametrize(
    ("is_squared", "expected"), [(True, (0.09 + 0.16 + 0 + 1) / 4), (False, (0.5 + 1) / 2)]
)
def test_the_bc_loss_is_the_mean_squared_error_or_the_mean_norm(is_squared, expected):
    zero_actor = [torch.zeros(2, 2, dtype=torch.float64), make_tensor(0, 0)]
    batch = {"obs": BATCH["obs"], "action": make_tensor([0.3, 0.4], [0, -1])}
    assert losses.compute_bc_loss(zero_actor, batch, is_squared)[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("variant", "expected"),
    [("reference", (0.25 + 1) / 4 - 2 / 2 * 2), ("printed", (0.25 + 1) / 2 - 2 / 4 * 2)],
)
def test_both_actor_loss_variants_match_analytic_values(variant, expected):
    """The loss is BC − α / mean |Q| · Q(s, π(s)).

    |Q| is evaluated at π(s) for `reference`, and at the dataset actions for `printed`.
    """
    zero_actor = [torch.zeros(1, 2, dtype=torch.float64), make_tensor(0, 0)]
    # Q is 2 at π(s) = 0, and 3 and 5 at the dataset actions.
    critics = [make_tensor([[0], [2], [-3]]), make_tensor([2])]
    batch = {"obs": make_tensor([1], [2]), "action": make_tensor([0.5, 0], [0, -1])}
    loss, _ = losses.compute_td3_bc_actor_loss(
        zero_actor, critics, batch, {"alpha": 2, "actor_loss": variant}
    )
    assert loss == pytest.approx(expected)


def test_gradients_are_finite_where_a_norm_is_zero():
    zero_critics = [torch.zeros_like(param) for param in CRITICS]
    compute_critic_grads = torch.func.grad(losses.critic_loss, has_aux=True)
    critic_grads, _ = compute_critic_grads(
        zero_critics, BATCH, target=make_tensor(0, 0), beta=make_tensor(1)[0]
    )
    zero_actor = [make_tensor([0], [0]), make_tensor(0)]
    zero_action_batch = {"obs": BATCH["obs"], "action": make_tensor([0], [0])}
    compute_actor_grads = torch.func.grad(losses.compute_bc_loss, has_aux=True)
    actor_grads, _ = compute_actor_grads(zero_actor, zero_action_batch, is_squared=False)
    assert all((grad == 0).all() for grad in critic_grads + actor_grads)


@pytest.mark.parametrize("seed", range(3))
def test_the_penalised_gradient_matches_finite_differences(seed):
    rng = np.random.default_rng(seed)
    critics = [param.double() for param in networks.init_mlp(rng, [3, 5, 4, 1], stack_shape=[2])]
    direction = [torch.from_numpy(rng.normal(size=param.shape)) for param in critics]

    def compute_loss(params):
        return losses.critic_loss(params, BATCH, make_tensor(1, -1), beta=torch.tensor(3.0))[0]

    def compute_perturbed_loss(step_size):
        pairs = zip(critics, direction, strict=True)
        return compute_loss([param + step_size * delta for param, delta in pairs])

    grads = torch.func.grad(compute_loss)(critics)
    derivative = sum((grad * delta).sum() for grad, delta in zip(grads, direction, strict=True))
    loss_change = compute_perturbed_loss(1e-6) - compute_perturbed_loss(-1e-6)
    assert derivative.item() == pytest.approx(loss_change.item() / 2e-6, rel=1e-6)


def test_initial_weights_are_uniform_within_pytorchs_bounds():
    weight, bias = networks.init_mlp(np.random.default_rng(0), [400, 300])
    reference_layer = torch.nn.Linear(400, 300)
    for param in weight, bias:
        assert param.abs().max() <= 1 / 20  # 1 / √fan_in
        assert param.std() == pytest.approx(reference_layer.weight.std().item(), rel=0.1)
