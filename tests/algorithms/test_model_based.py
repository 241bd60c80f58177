"""The parts of `dynamics` and `model_based`, against values computed in other ways."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import offsweep
from offsweep.algorithms import dynamics, model_based, residual_policy
from offsweep.algorithms.dynamics_settings import DynamicsSettings, compute_trust_radii
from offsweep.algorithms.identifiability import (
    compute_jacobian_disagreement,
    compute_jacobians,
    compute_rounding_share,
)
from offsweep.algorithms.learner import Task
from offsweep.algorithms.mlp import MLP
from offsweep.algorithms.muon import orthogonalize_matrix
from offsweep.algorithms.networks import act, apply_mlp, init_mlp
from offsweep.algorithms.registry import ModelBased
from offsweep.algorithms.trainer import Trainer
from offsweep.runners.preprocessing import create_task, preprocess_dataset
from tests.support import get_means, tiny

ACTION_EFFECT = torch.tensor([[0.5, 0.0], [0.2, -0.4]])  # (action, observation)


@given(st.integers(1, 20), st.integers(1, 20))
def test_orthogonalizing_keeps_the_singular_vectors_and_equalises_the_values(rows, columns):
    matrix = torch.from_numpy(np.random.default_rng(0).standard_normal((rows, columns)))
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    matrix = left * torch.logspace(2, 0.5, len(values)) @ right
    rotated = left.T @ orthogonalize_matrix(matrix) @ right.T
    torch.testing.assert_close(rotated, rotated.diag().diag(), atol=1e-6, rtol=0)
    assert 0.65 < rotated.diag().min() <= rotated.diag().max() < 1.25


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.sampled_from(["relu", "silu"]))
def test_the_sum_of_two_networks_is_a_network(widths, activation):
    rng = np.random.default_rng(0)
    first, second = (
        init_mlp(rng, [3, *hidden, 2], architecture=MLP(activation))
        for hidden in (widths, widths[::-1])
    )
    obs, scale = torch.linspace(-2, 2, 15).view(5, 3), torch.tensor([0.0, 3.0])
    total = residual_policy.add_networks(first, residual_policy.scale_output(second, scale))
    expected = apply_mlp(first, obs) + scale * apply_mlp(second, obs)
    torch.testing.assert_close(apply_mlp(total, obs), expected)


def test_an_advantage_stops_at_a_restart():
    queue = model_based.RolloutStep(
        *[None] * 5,
        td_error=torch.tensor([[1.0, 1.0], [2.0, 2.0], [4.0, 4.0]]),
        continues=torch.tensor([[1.0, 1.0], [1.0, 0.0], [1.0, 1.0]]),
    )
    assert model_based.compute_advantage(queue, torch.tensor(0.5)).tolist() == [3, 2]


@given(st.integers(200, 100_000))
def test_about_five_percent_of_the_rows_are_held_out(row_count):
    assert dynamics.get_held_out_mask(row_count).float().mean() == pytest.approx(0.05, abs=0.006)


def test_all_trust_radii_are_zero_once_a_component_reaches_the_limit():
    assert compute_trust_radii([0, 0.25], max_radius=0.4, limit=0.35) == pytest.approx([0.4, 0.2])
    assert compute_trust_radii([0, 0.35]) == compute_trust_radii([0, np.nan]) == [0, 0]


@pytest.mark.parametrize(
    ("decimals", "noise_std", "expected"),
    [(1, 0, 1), (2, 0, 1), (1, 0.1, 0.11), (7, 0.1, 0)],  # 0.11 = 1.49 / (1.49 + 12)
)
def test_rounding_is_not_mistaken_for_action_noise(decimals, noise_std, expected):
    rng = np.random.default_rng(0)
    level, noise = rng.standard_normal((2, 20_000))
    set_point = rng.integers(20, size=20_000)  # exact, although it looks coarsely rounded
    action = set_point - 0.7 * level + noise_std * noise
    columns = {"obs": np.c_[level, set_point], "action": action[:, None]}
    data = {name: torch.tensor(column.round(decimals)) for name, column in columns.items()}
    assert compute_rounding_share(data).item() == pytest.approx(expected, abs=0.02)


def create_linear_task(settings, parents):
    """The first action is random, and the second is a linear function of the observation."""
    rng = np.random.default_rng(0)
    obs, noise = torch.from_numpy(rng.uniform(-1, 1, (2, 4000, 2)).astype(np.float32))
    action = torch.stack([noise[:, 0], obs[:, 1]], dim=1) / 2
    next_obs = 0.5 * obs + action @ ACTION_EFFECT
    data = {"obs": obs, "action": action, "next_obs": next_obs, "reward": next_obs.sum(1)}
    ends = torch.arange(4000) % 10 == 9
    return Task(data | {"terminal": torch.zeros(4000)}, settings, parents, rng, ends)


def train_learner(build_learner, task):
    trainer = Trainer(build_learner(task), task.settings)
    trainer.run_steps(task.settings["steps"] - 50, task.rng)
    return trainer.state, get_means(trainer.run_steps(50, task.rng))


def get_dynamics_settings(steps):
    settings = DynamicsSettings(dynamics_hidden=[16, 16], dynamics_batch_size=128)
    return settings.get_dynamics_stage_settings(steps)


def test_a_historys_copy_of_the_action_does_not_make_a_linear_controller_identified():
    rng = np.random.default_rng(0)
    obs = np.zeros((4001, 1))
    for row in range(4000):  # a slow process, whose action is −obs
        obs[row + 1] = 0.999 * obs[row] + 0.02 * rng.standard_normal()
    log = {"obs": obs[:-1], "next_obs": obs[1:], "action": -obs[:-1], "reward": obs[1:, 0] ** 2}
    dataset = offsweep.data.load({"data": log, "history": 2, "action_bounds": [-4, 4]})
    columns, _ = preprocess_dataset(dataset, normalise=True, std_epsilon=0)
    task = create_task(columns, get_dynamics_settings(400), {}, rng)
    model, _ = train_learner(dynamics.build_dynamics_learner, task)
    assert compute_jacobian_disagreement(model, task.data, {"observation_history": 2}) > 0.35
    # The copy hides the disagreement unless it is excluded.
    assert compute_jacobian_disagreement(model, task.data, {}) < 0.35


def test_only_the_action_with_its_own_variation_is_identified():
    task = create_linear_task(get_dynamics_settings(400), parents={})
    model, metrics = train_learner(dynamics.build_dynamics_learner, task)
    obs, action = task.data["obs"], task.data["action"]
    errors = dynamics.compute_held_out_residuals(model, task.data)[:, :-1].abs()
    assert metrics["held_out_obs_error"] == pytest.approx(errors.mean().item(), rel=0.3)
    disagreement = compute_jacobian_disagreement(model, task.data, task.settings)
    assert disagreement[0] < 0.1 and disagreement[1] > 0.5
    jacobian = compute_jacobians(model, obs, action).mean((0, 1))[:2, 0]
    effect = jacobian * (task.data["next_obs"] - obs).std(0) / action[:, 0].std()
    torch.testing.assert_close(effect, ACTION_EFFECT[0], atol=0.03, rtol=0)

    bc_actor = [
        torch.eye(2),
        torch.ones(2),
        torch.tensor([[0, 0], [0, 0.5]]),
        torch.tensor([0, -0.5]),
    ]
    settings = ModelBased(hidden=[2]).stages().settings
    task = create_linear_task(settings, {"clone": {"actor": bc_actor}, "dynamics": model})
    learner = model_based.build_model_based_learner(task)
    assert learner.state["actor"] is bc_actor and not learner.schedule

    # With a lenient limit, the policy moves as far as its trust radii allow.
    settings = ModelBased(steps=300, hidden=[2], gamma=0.5, policy_lr=0.02, max_disagreement=1e6)
    task = create_linear_task(settings.stages().settings, task.parents)
    state, _ = train_learner(model_based.build_model_based_learner, task)
    change = (act(state["actor"], obs) - act(bc_actor, obs)) / action.std(0)
    assert change.square().mean().sqrt().item() == pytest.approx(0.3, rel=0.3)
    assert change[:, 0].mean() > 0.1  # the first action raises the reward everywhere


def test_held_out_rows_and_terminal_placeholders_do_not_affect_the_ensemble():
    def train_ensemble(held_out_target, terminal_next_obs):
        task = create_linear_task(get_dynamics_settings(5), parents={})
        task.data["terminal"][task.ends] = 1
        task.data["next_obs"][task.ends] = terminal_next_obs
        learner = dynamics.build_dynamics_learner(task)
        learner.data["target"][dynamics.get_held_out_mask(4000)] = held_out_target
        trainer = Trainer(learner, task.settings)
        trainer.run_steps(5, task.rng)
        return trainer.state["dynamics"]

    assert all(map(torch.equal, train_ensemble(0, 0), train_ensemble(50, 1000)))


def test_runs_share_the_dynamics_stage_and_the_bc_policy():
    algorithms = {"bc": {}, "model_based": {"trust_radius": [0.1, 0.2], "reward_shift": [0, 1]}}
    plan = offsweep.dry_run(tiny(algorithms=algorithms), "store").plan
    names = [node.name for node in plan.nodes.values()]
    assert [names.count(name) for name in ("clone", "dynamics", "model_based")] == [1, 1, 4]


@pytest.mark.parametrize("settings", [{"layer_norm": True}, {"dynamics_members": 3}, {"gamma": 1}])
def test_an_unsupported_setting_is_named(settings):
    with pytest.raises(offsweep.InputError, match=f"model_based.{min(settings)}"):
        offsweep.dry_run(tiny(algorithms={"model_based": settings}), "store")
