"""Networks as lists of tensors, so that an update can be a pure function of its weights.

A `Network` carries its architecture. Training, evaluation, export, `diagnose` and `ope` all run
it through the functions of this module, so none of them can evaluate it as another network.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree

from offsweep.algorithms.errors import DefinitionError
from offsweep.algorithms.mlp import MLP, compute_relu_value_and_gradient
from offsweep.algorithms.module_graph import ModuleGraph

CHUNK_ROWS = 4096
RELU_MLP = MLP()

Architecture = MLP | ModuleGraph

Params = list[Tensor]
"""A state entry. As a network, a plain list is a ReLU MLP, and a `Network` has any architecture."""


class Network(list[Tensor]):
    """A network's parameters, and the architecture that gives them their meaning."""

    def __init__(self, params: Iterable[Tensor], architecture: Architecture) -> None:
        super().__init__(params)
        self.architecture = architecture


# `torch.func.grad` and `torch.vmap` then pass a `Network` to a function with its architecture.
_pytree.register_pytree_node(Network, lambda network: ([*network], network.architecture), Network)

_PARAMS_HOOK: ContextVar[Callable[[Params], Params] | None] = ContextVar("hook", default=None)


def get_architecture(params: Params) -> Architecture:
    return params.architecture if isinstance(params, Network) else RELU_MLP


def replace_params(network: Params, params: Iterable[Tensor]) -> Params:
    """Return the tensors `params` as a network with the architecture of `network`."""
    return Network(params, network.architecture) if isinstance(network, Network) else list(params)


def serialize_architecture(architecture: Architecture) -> str:
    """Return `architecture` as JSON. This is part of the formats of stores and policies."""
    kind = "mlp" if isinstance(architecture, MLP) else "module"
    return json.dumps({"kind": kind, **asdict(architecture)})


def parse_architecture(text: str) -> Architecture:
    """Invert `serialize_architecture`."""
    fields = json.loads(text)
    return MLP(**fields) if fields.pop("kind") == "mlp" else ModuleGraph(**fields)


def init_mlp(
    rng: np.random.Generator,
    layer_sizes: Sequence[int],
    stack_shape: Sequence[int] = (),
    architecture: MLP = RELU_MLP,
    output_bound: float | None = None,
) -> Network:
    """Return a randomly initialised MLP. See `MLP.init_params`."""
    params = architecture.init_params(rng, layer_sizes, stack_shape, output_bound)
    return Network(params, architecture)


@contextmanager
def intercept_forward_passes(hook: Callable[[Params], Params]) -> Iterator[None]:
    """Within the context, every forward pass of this module uses the weights `hook(network)`."""
    token = _PARAMS_HOOK.set(hook)
    try:
        yield
    finally:
        _PARAMS_HOOK.reset(token)


def _get_forward_params(network: Params) -> Params:
    hook = _PARAMS_HOOK.get()
    return hook(network) if hook else network


def act(actor: Params, obs: Tensor) -> Tensor:
    """Compute the deterministic action π(s).

    Args:
        actor: The policy network, as from `Task.new_actor`.
        obs: Normalised observations, (batch, obs_dim).

    Returns:
        Actions in [−1, 1], (batch, action_dim).
    """
    return get_architecture(actor).compute_action(_get_forward_params(actor), obs)


def value(critics: Params, obs: Tensor, action: Tensor) -> Tensor:
    """Compute Q(s, a) for each critic.

    Args:
        critics: One Q-network, or a stack of them as from `Task.new_critics`.
        obs: Normalised observations, (batch, obs_dim).
        action: Actions in [−1, 1], (batch, action_dim).

    Returns:
        Q-values, (critic_count, batch) for a stack and (batch,) for one network.
    """
    return get_architecture(critics).compute_value(_get_forward_params(critics), obs, action)


def compute_state_value(network: Params, obs: Tensor) -> Tensor:
    """Return V(s), with shape (..., batch)."""
    return get_architecture(network).compute_value(_get_forward_params(network), obs)


def call_module(network: Params, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Run the forward pass of a `torch.nn.Module`.

    Args:
        network: A network that `Task.new_actor`, `new_critics` or `new_value` made from a module.
        *inputs: The arguments of the module's `forward`, each of shape (batch, features).

    Returns:
        The module's outputs, always as a tuple. A stack of critics adds a leading axis to each.

    Raises:
        DefinitionError: `network` is a built-in MLP.
    """
    architecture = get_architecture(network)
    if not isinstance(architecture, ModuleGraph):
        raise DefinitionError("`call_module` got a built-in MLP; run it with `act` or `value`")
    return architecture.compute_outputs(_get_forward_params(network), *inputs)


def compute_pre_tanh_action(actor: Params, obs: Tensor) -> Tensor:
    """Return the output of a built-in actor's last layer, whose tanh is `act(actor, obs)`."""
    return apply_mlp(_get_forward_params(actor), obs)


def apply_mlp(params: Params, x: Tensor) -> Tensor:
    """Map `x`, (batch, in), to (..., batch, out), for an MLP that is neither actor nor critic."""
    architecture = get_architecture(params)
    if not isinstance(architecture, MLP):
        raise DefinitionError(
            f"an update that needs a built-in MLP got the module {architecture.name}; write the "
            "update with `call_module`"
        )
    return architecture.compute_output(params, x)


def compute_q_and_gradient(critics: Params, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """Return Q (..., batch) and its input gradient (..., batch, obs_dim + action_dim).

    Both are differentiable in the weights.
    """
    architecture, params = get_architecture(critics), _get_forward_params(critics)
    if architecture == RELU_MLP:
        return compute_relu_value_and_gradient(params, torch.cat([obs, action], dim=-1))

    def compute_for_one_critic(critic: Params) -> tuple[Tensor, Tensor]:
        q, backpropagate, *_ = torch.func.vjp(
            partial(architecture.compute_value, critic), obs, action
        )
        return q, torch.cat(backpropagate(torch.ones_like(q)), dim=-1)

    function = compute_for_one_critic
    for _ in range(architecture.count_stack_axes(params)):
        function = torch.vmap(function)
    return function(params)


def get_first_critic(critics: Params) -> Params:
    """Return Q₁, the first network in the stack."""
    return replace_params(critics, (param[0] for param in critics))


def apply_in_chunks(function: Callable[..., Tensor], *columns: Tensor) -> Tensor:
    """Apply `function` to `CHUNK_ROWS` rows of `columns` at a time, to bound activation memory."""
    chunks = zip(*(column.split(CHUNK_ROWS) for column in columns), strict=True)
    return torch.cat([function(*chunk) for chunk in chunks])
