"""Compares the TD3 family with a torch.nn implementation, and compiled updates with eager ones."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from offsweep.algorithms import optim, phased, td3, td3_bc
from offsweep.algorithms.learner import Learner, Task
from offsweep.algorithms.registry import BUILT_IN_ALGORITHMS, TD3BC, PhasedGP
from offsweep.algorithms.trainer import Trainer, flatten_state, skip_compilation
from offsweep.compilation import inductor
from offsweep.core import hardware
from tests.support import SMALL_TRAINING_SETTINGS, get_means

ROW_COUNT, OBS_DIM, ACTION_DIM, STEP_COUNT = 200, 11, 3, 10

# `clone` is the BC policy, and `printed` is the actor loss as in the paper's equations.
LEARNER_CASES = {
    "td3": (td3.build_td3_learner, {}),
    "td3_bc": (td3_bc.build_td3_bc_learner, {}),
    "td3_bc printed": (td3_bc.build_td3_bc_learner, {"actor_loss": "printed", "target_every": 3}),
    "clone": (phased.build_bc_learner, {}),
    "clone norm": (phased.build_bc_learner, {"clone_loss": "norm"}),
    "critic": (phased.build_critic_learner, {"beta": 0.0}),
    "penalised critic": (phased.build_critic_learner, {"beta": 2.0}),
    "actor": (phased.build_actor_learner, {}),
    "random actor printed": (
        phased.build_actor_learner,
        {"actor_init": "random", "actor_loss": "printed"},
    ),
}


def make_task(**overrides):
    generator = torch.Generator().manual_seed(0)
    data = {
        "obs": torch.randn(ROW_COUNT, OBS_DIM, generator=generator),
        "action": torch.randn(ROW_COUNT, ACTION_DIM, generator=generator).tanh(),
        "reward": torch.randn(ROW_COUNT, generator=generator),
        "next_obs": torch.randn(ROW_COUNT, OBS_DIM, generator=generator),
        "terminal": (torch.rand(ROW_COUNT, generator=generator) < 0.2).float(),
    }
    # Large τ and noise, so that errors in the target updates and the clipping are detectable.
    settings = TD3BC().model_dump() | PhasedGP().model_dump() | SMALL_TRAINING_SETTINGS
    settings |= {"tau": 0.3, "policy_noise": 0.8, "noise_clip": 1.1, "critic_lr": 1e-3}
    settings |= overrides
    parent_task = Task(data, settings, {}, np.random.default_rng(1))
    parents = {
        "clone": {"actor": parent_task.new_actor()},
        "critic": {"critic": parent_task.new_critics()},
    }
    return Task(data, settings, parents, np.random.default_rng(2))


def convert_to_module(params):
    """Return the `nn.Sequential` that has the weights and biases `params`."""
    layers = []
    for weight, bias in zip(params[::2], params[1::2], strict=True):
        layers += [nn.Linear(*weight.shape), nn.ReLU()]
        layers[-2].load_state_dict({"weight": weight.T, "bias": bias})
    return nn.Sequential(*layers[:-1])


def convert_to_params(module):
    return [param.T if param.ndim == 2 else param for param in module.parameters()]


class ReferenceLearner:
    """The papers' update equations, implemented with torch.nn, autograd and torch.optim.Adam."""

    def __init__(self, task, state):
        self.task, self.settings = task, task.settings
        self.bc_policy = convert_to_module(task.parents["clone"]["actor"])
        self.actor = convert_to_module(state.get("actor", task.parents["clone"]["actor"]))
        critic_params = state.get("critic", task.parents["critic"]["critic"])
        self.critics = nn.ModuleList(
            convert_to_module([param[index] for param in critic_params]) for index in range(2)
        )
        self.actor_target = copy.deepcopy(self.actor)
        self.critic_targets = copy.deepcopy(self.critics)
        self.actor_adam = torch.optim.Adam(self.actor.parameters(), self.settings["actor_lr"])
        self.critic_adam = torch.optim.Adam(self.critics.parameters(), self.settings["critic_lr"])

    def apply_updates(self, build_learner, step, batch, noise):
        is_delayed_step = step % self.settings["target_every"] == 0
        if build_learner is phased.build_bc_learner:
            error = batch["action"] - self.actor(batch["obs"]).tanh()
            if self.settings["clone_loss"] == "squared":
                loss = error.square().mean()
            else:
                loss = torch.linalg.vector_norm(error, dim=1).mean()
            self.take_adam_step(self.actor_adam, loss)
        elif build_learner is phased.build_actor_learner:
            self.update_actor(batch)
        elif build_learner is phased.build_critic_learner:
            self.update_critics(
                batch, self.bc_policy(batch["next_obs"]).tanh(), self.settings["beta"]
            )
        else:
            noise_clip = self.settings["noise_clip"]
            noise = (self.settings["policy_noise"] * noise).clip(-noise_clip, noise_clip)
            next_action = (self.actor_target(batch["next_obs"]).tanh() + noise).clip(-1, 1)
            self.update_critics(batch, next_action, beta=0)
            if is_delayed_step:
                self.update_actor(batch, omit_bc=build_learner is td3.build_td3_learner)
        if is_delayed_step:
            tau = self.settings["tau"]
            for target_network, online_network in (
                (self.critic_targets, self.critics),
                (self.actor_target, self.actor),
            ):
                for target, param in zip(
                    target_network.parameters(), online_network.parameters(), strict=True
                ):
                    target.data = tau * param.data + (1 - tau) * target.data

    def update_critics(self, batch, next_action, beta):
        next_inputs = torch.hstack([batch["next_obs"], next_action])
        next_value = torch.minimum(*(critic(next_inputs)[:, 0] for critic in self.critic_targets))
        target = batch["reward"] + self.settings["gamma"] * (1 - batch["terminal"]) * next_value
        loss = 0
        for critic in self.critics:
            obs = batch["obs"].clone().requires_grad_()
            action = batch["action"].clone().requires_grad_()
            q = critic(torch.hstack([obs, action]))[:, 0]
            obs_grad, action_grad = torch.autograd.grad(q.sum(), [obs, action], create_graph=True)
            penalty = (obs_grad.norm(dim=1) / OBS_DIM + action_grad.norm(dim=1) / ACTION_DIM).mean()
            loss = loss + nn.functional.mse_loss(q, target.detach()) + beta * penalty
        self.take_adam_step(self.critic_adam, loss)

    def update_actor(self, batch, omit_bc=False):
        action = self.actor(batch["obs"]).tanh()
        q = self.critics[0](torch.hstack([batch["obs"], action]))
        normalising_q = q
        bc_loss = nn.functional.mse_loss(action, batch["action"])
        if self.settings["actor_loss"] == "printed":
            normalising_q = self.critics[0](torch.hstack([batch["obs"], batch["action"]]))
            bc_loss = bc_loss * ACTION_DIM
        weight = self.settings["alpha"] / normalising_q.abs().mean().item()
        self.take_adam_step(self.actor_adam, -q.mean() if omit_bc else -weight * q.mean() + bc_loss)

    @staticmethod
    def take_adam_step(adam, loss):
        adam.zero_grad()
        loss.backward()
        adam.step()

    def get_state(self):
        def stack_params(modules):
            return [
                torch.stack(pair) for pair in zip(*map(convert_to_params, modules), strict=True)
            ]

        def get_first_moments(adam, module):
            moments = [adam.state[param].get("exp_avg", param) for param in module.parameters()]
            return [moment.T if moment.ndim == 2 else moment for moment in moments]

        critic_moment_pairs = zip(
            *(get_first_moments(self.critic_adam, critic) for critic in self.critics), strict=True
        )
        return {
            "actor": convert_to_params(self.actor),
            "actor_target": convert_to_params(self.actor_target),
            "critic": stack_params(self.critics),
            "critic_target": stack_params(self.critic_targets),
            # Adam's first moments reveal a wrongly scaled gradient, which its steps would not.
            "actor/mean": get_first_moments(self.actor_adam, self.actor),
            "critic/mean": [torch.stack(pair) for pair in critic_moment_pairs],
        }


@pytest.mark.parametrize(("build_learner", "overrides"), LEARNER_CASES.values(), ids=LEARNER_CASES)
def test_ten_updates_match_the_reference(build_learner, overrides):
    task = make_task(**overrides)
    learner = build_learner(task)
    reference, rng = ReferenceLearner(task, learner.state), np.random.default_rng(3)
    batch_size = task.settings["batch_size"]
    for step in range(1, STEP_COUNT + 1):
        rows = rng.integers(ROW_COUNT, size=batch_size)
        noise = torch.from_numpy(rng.standard_normal((batch_size, learner.noise), np.float32))
        batch = {name: column[rows] for name, column in task.data.items()}
        reference.apply_updates(build_learner, step, batch, noise)

    trainer = Trainer(learner, task.settings)
    trainer.run_steps(STEP_COUNT, np.random.default_rng(3))
    expected = {
        name: params for name, params in reference.get_state().items() if name in trainer.state
    }
    assert len(expected) >= 2  # at least one network and its first moments
    torch.testing.assert_close(
        {name: trainer.state[name] for name in expected}, expected, atol=3e-6, rtol=1e-4
    )


def test_the_actor_is_initialised_from_the_bc_policy_unless_actor_init_is_random():
    bc_weight = make_task().parents["clone"]["actor"][0]
    assert torch.equal(phased.build_actor_learner(make_task()).state["actor"][0], bc_weight)
    random_weight = phased.build_actor_learner(make_task(actor_init="random")).state["actor"][0]
    assert not torch.equal(random_weight, bc_weight)


@pytest.mark.parametrize(("build_learner", "overrides"), LEARNER_CASES.values(), ids=LEARNER_CASES)
def test_compiled_and_eager_agree_over_ten_updates(build_learner, overrides):
    task = make_task(**overrides)
    learner = build_learner(task)
    eager_trainer = Trainer(learner, task.settings)
    compiled_trainer = Trainer(learner, task.settings, inductor.compile_step)
    eager_metrics = eager_trainer.run_steps(STEP_COUNT, np.random.default_rng(3))
    compiled_metrics = compiled_trainer.run_steps(STEP_COUNT, np.random.default_rng(3))
    assert get_means(compiled_metrics) == pytest.approx(get_means(eager_metrics), rel=1e-4)
    torch.testing.assert_close(
        flatten_state(compiled_trainer.state),
        flatten_state(eager_trainer.state),
        atol=3e-6,
        rtol=1e-4,
    )


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_compiled_and_eager_agree_with_onednn_matmuls(monkeypatch):
    monkeypatch.setattr(hardware, "is_zen5_or_later", lambda: True)
    sizes = {"hidden": [128, 160], "batch_size": 144}
    test_compiled_and_eager_agree_over_ten_updates(
        phased.build_critic_learner, {"beta": 2.0} | sizes
    )


def test_changing_alpha_beta_or_the_dataset_size_causes_no_recompilation():
    def count_cache_misses(row_count, **overrides):
        task = make_task(**overrides)
        initial_misses = counters["inductor"]["fxgraph_cache_miss"]
        task = replace(task, data={name: column[:row_count] for name, column in task.data.items()})
        for build_learner in phased.build_critic_learner, phased.build_actor_learner:
            Trainer(build_learner(task), task.settings, inductor.compile_step).run_steps(
                4, task.rng
            )
        return counters["inductor"]["fxgraph_cache_miss"] - initial_misses

    count_cache_misses(ROW_COUNT, alpha=1.0, beta=1.0)  # fills the compiler's cache
    initial_hits = counters["inductor"]["fxgraph_cache_hit"]
    assert count_cache_misses(ROW_COUNT // 2, alpha=0.3, beta=7.0, gamma=0.5, actor_lr=0.1) == 0
    # One hit each for `update_critic`, `update_target` and `update_actor`.
    assert counters["inductor"]["fxgraph_cache_hit"] == initial_hits + 3


@pytest.mark.parametrize("hidden", [[8], [8, 16, 4]])
def test_the_penalised_critic_matches_the_reference_with_one_or_three_hidden_layers(hidden):
    test_ten_updates_match_the_reference(
        phased.build_critic_learner, {"beta": 2.0, "hidden": hidden}
    )


@pytest.mark.parametrize("compiler", [skip_compilation, inductor.compile_step])
def test_an_update_may_swap_networks_and_read_a_closed_over_tensor(compiler):
    offset = torch.tensor([10.0, 20.0])

    def swap_networks(state, batch, noise, hyper):
        return {"a": [state["b"][0] + offset], "b": state["a"]}, {"sum": state["a"][0].sum()}

    state = {"a": [torch.tensor([1.0, 2.0])], "b": [torch.tensor([3.0, 4.0])]}
    trainer = Trainer(
        Learner(state, make_task().data, [(1, swap_networks)]), SMALL_TRAINING_SETTINGS, compiler
    )
    assert get_means(trainer.run_steps(1, np.random.default_rng(0))) == {"sum": 3}
    assert [trainer.state[name][0].tolist() for name in "ab"] == [[13, 24], [1, 2]]
    assert state["a"][0].tolist() == [1, 2]  # the trainer updates a copy of the initial state


@pytest.mark.skipif(not hardware.has_bf16(), reason="this CPU has no bf16")
@pytest.mark.parametrize("compiler", [skip_compilation, inductor.compile_step])
def test_bf16_rounds_the_matmuls_and_keeps_the_state_in_fp32(compiler):
    def train_critic(**overrides):
        task = make_task(beta=2.0, **overrides)
        trainer = Trainer(phased.build_critic_learner(task), task.settings, compiler)
        metrics = trainer.run_steps(STEP_COUNT, np.random.default_rng(3))
        return get_means(metrics), flatten_state(trainer.state)

    (fp32_metrics, _), (bf16_metrics, state) = train_critic(), train_critic(precision="bf16")
    assert bf16_metrics == pytest.approx(fp32_metrics, rel=0.03)
    assert bf16_metrics != pytest.approx(fp32_metrics, rel=1e-5)
    assert {tensor.dtype for tensor in state.values()} == {torch.float32}


def test_the_weight_average_equals_the_iterate_for_50_steps_and_then_lags_it():
    # Under a constant gradient Adam moves by `lr` per step, so the iterate at step t is −t.
    state = optim.init_averaged_network("actor", [torch.zeros((), dtype=torch.float64)])
    lags = {}
    for step in range(1, 501):
        changes, _ = optim.descend_and_average(state, "actor", lambda params: (params[0], {}), 1.0)
        state |= changes
        lags[step] = state["actor"][0].item() + step
    assert lags[50] == pytest.approx(0, abs=0.01)
    # After step 50, the averaging rate is 1 / (AVERAGING_FRACTION · t) = 50 / t. The lag
    # L(t) = (1 − 50 / t)(L(t − 1) + 1) then has the solution (t − 50) / 51.
    assert lags[500] == pytest.approx(450 / 51, abs=0.05)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"clone_loss": "squared", "clone_averaging": True}),
        ({"clone_averaging": False}, {"clone_loss": "squared"}),
        ({"clone_loss": "norm"}, {}),
        ({"clone_loss": "norm", "clone_averaging": True}, {"clone_averaging": True}),
    ],
)
def test_clone_averaging_defaults_to_true_unless_clone_loss_is_norm(settings, expected):
    """The stage's settings omit the paper's values: `clone_loss` norm, `clone_averaging` false."""
    bc_stage = BUILT_IN_ALGORITHMS["phased"](**settings).stages().get_lineage()[0]
    actual = {name: value for name, value in bc_stage.settings.items() if name.startswith("clone_")}
    assert actual == expected
