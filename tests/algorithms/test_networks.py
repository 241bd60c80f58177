"""Each architecture computes what an independent `torch.nn.Module` computes, in every use."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from offsweep.algorithms import losses
from offsweep.algorithms.errors import DefinitionError
from offsweep.algorithms.learner import Task
from offsweep.algorithms.mlp import ACTIVATIONS
from offsweep.algorithms.networks import (
    Network,
    act,
    call_module,
    compute_state_value,
    parse_architecture,
    serialize_architecture,
    value,
)

OBS_DIM, ACTION_DIM = 5, 3
ACTIVATION_MODULES = {
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "tanh": nn.Tanh,
}


def create_task(seed=0, **settings):
    generator = torch.Generator().manual_seed(seed)
    data = {
        "obs": torch.randn(11, OBS_DIM, generator=generator),
        "action": torch.randn(11, ACTION_DIM, generator=generator).tanh(),
    }
    return Task(data, {"hidden": [8, 6], **settings}, {}, np.random.default_rng(seed))


def create_reference_critic(params, activation, layer_norm):
    """Return a `torch.nn` network with the weights `params` of one built-in critic."""
    layers = []
    for fan_in, fan_out in (OBS_DIM + ACTION_DIM, 8), (8, 6):
        layers += [nn.Linear(fan_in, fan_out), ACTIVATION_MODULES[activation]()]
        layers += [nn.LayerNorm(fan_out, eps=1e-6)] * layer_norm
    module = nn.Sequential(*layers, nn.Linear(6, 1)).double()
    for module_param, param in zip(module.parameters(), params, strict=True):
        module_param.data.copy_(param.t())
    return module


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_gradient_penalty_and_its_gradient_match_double_backpropagation(activation, layer_norm):
    task = create_task(activation=activation, layer_norm=layer_norm)
    obs, action = task.data["obs"].double(), task.data["action"].double()
    initial_critics = task.new_critics()
    torch.manual_seed(0)  # the noise moves LayerNorm's scale and shift away from 1 and 0
    params = [(x + 0.3 * torch.randn_like(x)).double().requires_grad_() for x in initial_critics]
    q, penalty = losses.compute_q_and_penalty(
        Network(params, initial_critics.architecture), obs, action
    )
    gradients = torch.autograd.grad(q.square().sum() + penalty, params)

    expected_penalty = 0
    for index in range(2):
        module = create_reference_critic([x[index] for x in params], activation, layer_norm)
        inputs = torch.cat([obs, action], -1).requires_grad_()
        expected_q = module(inputs).squeeze(-1)
        [input_gradient] = torch.autograd.grad(expected_q.sum(), inputs, create_graph=True)
        critic_penalty = (
            input_gradient[:, :OBS_DIM].norm(dim=1) / OBS_DIM
            + input_gradient[:, OBS_DIM:].norm(dim=1) / ACTION_DIM
        ).mean()
        (expected_q.square().sum() + critic_penalty).backward()
        expected_penalty += critic_penalty
        torch.testing.assert_close(q[index], expected_q)
        for gradient, module_param in zip(gradients, module.parameters(), strict=True):
            torch.testing.assert_close(gradient[index], module_param.grad.t())
    torch.testing.assert_close(penalty, expected_penalty)


@pytest.mark.parametrize(
    ("scope", "expected"),
    [(False, [0, 0, 0]), (True, [1, 1, 1]), ("actor", [1, 0, 0]), ("critic", [0, 1, 1])],
)
def test_layer_norm_applies_to_the_networks_that_it_names(scope, expected):
    task = create_task(layer_norm=scope)
    networks = task.new_actor(), task.new_critics(), task.new_value()
    assert [network.architecture.layer_norm for network in networks] == expected


class ElaborateActor(nn.Module):
    """Has buffers, a constant, tied and frozen weights, an in-place operator and attention."""

    def __init__(self, obs_dim, action_dim):
        super().__init__()
        self.register_buffer("frequencies", torch.randn(obs_dim, 4))
        self.register_buffer("order", torch.randperm(8))
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.tied = nn.Linear(8, 8)
        self.norm = nn.GroupNorm(2, 8)
        self.head = nn.Linear(8, action_dim)
        self.log_std = nn.Parameter(torch.zeros(()))

    def forward(self, obs):
        phase = obs @ self.frequencies
        x = torch.cat([phase.sin(), phase.cos()], dim=1)[:, self.order]
        x = x + self.tied(self.tied(self.frozen(x)).relu_())
        tokens = self.norm(x).view(len(obs), 2, 4)
        x = ((tokens @ tokens.mT).softmax(-1) @ tokens).flatten(1)
        mean = self.head(x * torch.tensor([0.5] * 8) + torch.arange(8) / 8)
        return mean.tanh(), self.log_std.expand_as(mean), mean.sum(1).squeeze()


class SmoothCritic(nn.Module):
    def __init__(self, obs_dim, action_dim):
        super().__init__()
        self.bilinear = nn.Linear(obs_dim, action_dim)
        self.norm = nn.LayerNorm(action_dim)

    def forward(self, obs, action):
        return (self.norm(self.bilinear(obs)).tanh() * action.sin()).sum(-1)


def record_instances(module_class, instances):
    def create_module(*dims):
        instances.append(module_class(*dims))
        return instances[-1]

    return create_module


@pytest.mark.parametrize("seed", range(3))
def test_a_serialised_module_gives_the_modules_outputs(seed):
    task, modules = create_task(seed), []
    actor = task.new_actor(record_instances(ElaborateActor, modules))
    restored = Network(actor, parse_architecture(serialize_architecture(actor.architecture)))
    obs = task.data["obs"]
    torch.testing.assert_close(call_module(restored, obs), modules[0](obs))
    torch.testing.assert_close(call_module(restored, obs[:1]), [x[:1] for x in modules[0](obs)])
    segments = obs[:10].reshape(2, 5, OBS_DIM)
    torch.testing.assert_close(act(restored, segments), act(actor, obs[:10]).reshape(2, 5, -1))


def test_buffers_and_frozen_parameters_get_no_gradient():
    task, modules = create_task(), []
    actor = task.new_actor(record_instances(ElaborateActor, modules))
    gradients = torch.func.grad(lambda params: act(params, task.data["obs"]).sum())(actor)
    names = [*dict(modules[0].named_parameters()), *dict(modules[0].named_buffers())]
    zero_names = {name for name, x in zip(names, gradients, strict=True) if not x.any()}
    assert zero_names == {"frequencies", "order", "frozen.weight", "frozen.bias", "log_std"}


def test_a_stack_of_modules_gives_each_modules_q_and_penalty():
    task, modules = create_task(), []
    critics = task.new_critics(3, record_instances(SmoothCritic, modules))
    obs, action = (task.data[name].clone().requires_grad_() for name in ("obs", "action"))
    expected_q = torch.stack([module(obs, action) for module in modules])
    expected_penalty = sum(
        gradient.norm(dim=1).mean() / gradient.shape[1]
        for q in expected_q
        for gradient in torch.autograd.grad(q.sum(), [obs, action], retain_graph=True)
    )
    assert not torch.allclose(expected_q[0], expected_q[1])
    torch.testing.assert_close(value(critics, obs, action), expected_q)
    torch.testing.assert_close(
        losses.compute_q_and_penalty(critics, obs, action), (expected_q, expected_penalty)
    )


def test_a_value_module_may_return_a_column():
    task = create_task()
    network = task.new_value(partial(nn.Linear, out_features=1))
    expected = task.data["obs"] @ network[0][:, 0] + network[1]
    torch.testing.assert_close(compute_state_value(network, task.data["obs"]), expected)


def test_initial_weights_depend_only_on_the_tasks_generator():
    torch.manual_seed(1)
    rng_state = torch.get_rng_state()
    actor = create_task().new_actor(ElaborateActor)
    assert torch.equal(torch.get_rng_state(), rng_state)
    torch.manual_seed(2)
    torch.testing.assert_close([*create_task().new_actor(ElaborateActor)], [*actor], atol=0, rtol=0)
    assert not torch.equal(create_task(seed=1).new_actor(ElaborateActor)[1], actor[1])


class Faulty(nn.Module):
    def __init__(self, obs_dim, action_dim, head, layer=nn.Identity):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(obs_dim, action_dim), layer(action_dim))
        self.head = head

    def forward(self, obs):
        return self.head(self.layers(obs))


@pytest.mark.parametrize(
    ("head", "layer", "message"),
    [
        (torch.tanh, lambda _: nn.Dropout(1e-9), "hidden randomness"),
        (lambda x: torch.distributions.Normal(x, 1).rsample().tanh(), nn.Identity, "randomness"),
        (lambda x: (x + np.random.normal()).tanh(), nn.Identity, "hidden randomness"),
        (torch.tanh, nn.BatchNorm1d, "running statistics.*layers.1.running_mean"),
        (torch.tanh, partial(nn.BatchNorm1d, track_running_stats=False), "batch statistics"),
        (lambda x: (x - x.mean(0)).tanh(), nn.Identity, "depends on the other rows"),
        (lambda x: x.repeat(1, 2).tanh(), nn.Identity, r"shape \(batch, 6\).*\(batch, 3\)"),
        (lambda x: (x.tanh(), x[0]), nn.Identity, "output 1, which has no batch axis"),
        (lambda x: (x, x), nn.Identity, r"outside \[−1, 1\]"),
        (lambda x: 2 * x.tanh(), nn.Identity, r"outside \[−1, 1\]"),
        (lambda x: torch.distributions.Normal(x, 1), nn.Identity, r"returns \(Normal\)"),
        (lambda x: x.tanh() if x.sum() > 0 else -x.tanh(), nn.Identity, "branch on a tensor"),
        (lambda x: (x + torch.no_grad()(torch.sin)(x)).tanh(), nn.Identity, "its own gradients"),
        (lambda x: x @ torch.ones(2, 2), nn.Identity, r"fails on inputs of shape \(batch, 5\)"),
    ],
)
def test_an_invalid_module_is_rejected_with_its_name_and_the_cause(head, layer, message):
    with pytest.raises(DefinitionError, match=f"the module Faulty .*{message}"):
        create_task().new_actor(partial(Faulty, head=head, layer=layer))


@pytest.mark.parametrize(
    "operator",
    ["from_file.default", "save.default", "_print.default", "add_.Tensor", "__class__.__call__"],
)
def test_a_stored_graph_cannot_call_an_operator_with_side_effects(operator):
    actor = create_task().new_actor(ElaborateActor)
    fields = json.loads(serialize_architecture(actor.architecture))
    fields["nodes"] = json.dumps([[operator, ["file"], {}]])
    with pytest.raises(DefinitionError, match="not a deterministic ATen operator"):
        act(Network(actor, parse_architecture(json.dumps(fields))), torch.zeros(1, OBS_DIM))
