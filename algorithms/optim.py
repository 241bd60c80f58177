"""Adam, target networks and Lagrange multipliers, as pure functions of a learner's state."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from offsweep.algorithms.learner import Metrics, State
from offsweep.algorithms.networks import Params, replace_params

# The defaults of torch.optim.Adam.
ADAM_BETA1, ADAM_BETA2, ADAM_EPSILON = 0.9, 0.999, 1e-8
MAX_LOG_MULTIPLIER = 10
# `descend_and_average` averages over about the most recent AVERAGING_FRACTION of the steps so far,
# and over at most MAX_AVERAGING_STEPS steps.
AVERAGING_FRACTION, MAX_AVERAGING_STEPS = 0.02, 1000


def trainable(name: str, params: Params) -> State:
    """Create the state entries that `descend` needs to train a network.

    Args:
        name: The network's key in the state.
        params: Its initial parameters.

    Returns:
        `params` under `name`, Adam's first and second moments under `{name}/mean` and
        `{name}/square`, and their two bias corrections, 1 − βᵗ, under `{name}/mass`.
    """
    return {
        name: params,
        f"{name}/mean": [torch.zeros_like(param) for param in params],
        f"{name}/square": [torch.zeros_like(param) for param in params],
        f"{name}/mass": [torch.zeros(()), torch.zeros(())],
    }


def with_target(name: str, params: Params) -> State:
    """Create the state entries of a trainable network that has a target network.

    Args:
        name: The network's key in the state.
        params: Its initial parameters.

    Returns:
        The entries of `trainable`, and a copy of `params` under `{name}_target` for `follow`.
    """
    return trainable(name, params) | {f"{name}_target": _copy_network(params)}


def init_averaged_network(name: str, params: Params) -> State:
    """Return the state that `descend_and_average` needs for the network `name`."""
    iterate = trainable(f"{name}/iterate", _copy_network(params))
    return {name: params, f"{name}/step": [torch.zeros(())], **iterate}


def descend(
    state: State, name: str | Sequence[str], loss: Callable[..., tuple[Tensor, Metrics]], lr: Tensor
) -> tuple[State, Metrics]:
    """Take one Adam step on `loss`, without modifying `state`.

    Args:
        state: The learner's state, with the entries that `trainable` creates for `name`.
        name: The network to update, or a sequence of networks to update jointly.
        loss: Takes each named network's parameters, in order, and returns (scalar loss, metrics).
        lr: The learning rate, a scalar.

    Returns:
        The changed state entries, and the metrics that `loss` returned.

    Raises:
        KeyError: If `state` lacks a named network or its Adam moments.
    """
    names = [name] if isinstance(name, str) else name
    compute_gradients = torch.func.grad(loss, tuple(range(len(names))), has_aux=True)
    gradients, metrics = compute_gradients(*(state[network_name] for network_name in names))
    changes: State = {}
    for network_name, network_gradients in zip(names, gradients, strict=True):
        changes |= _apply_adam(state, network_name, network_gradients, lr)
    return changes, metrics


def descend_and_average(
    state: State, name: str, loss: Callable[..., tuple[Tensor, Metrics]], lr: Tensor
) -> tuple[State, Metrics]:
    """Take one Adam step, and update a moving average of the resulting parameters.

    Adam trains the state entry `{name}/iterate`, and the entry `name` is the average. Averaging
    removes the noise that a constant `lr` leaves in the last iterate.
    """
    changes, metrics = descend(state, f"{name}/iterate", loss, lr)
    step = state[f"{name}/step"][0] + 1
    rate = 1 / (step * AVERAGING_FRACTION).clamp(1, MAX_AVERAGING_STEPS)
    averaged = polyak_average(state[name], changes[f"{name}/iterate"], rate)
    return changes | {name: averaged, f"{name}/step": [step]}, metrics


def follow(state: State, name: str, tau: Tensor) -> State:
    """Apply a Polyak update to a target network: target ← (1 − τ) · target + τ · network.

    Args:
        state: The learner's state, with the entries that `with_target` creates for `name`.
        name: The online network's key.
        tau: The Polyak rate τ, a scalar.

    Returns:
        The changed state entry, `{name}_target`.

    Raises:
        KeyError: If `state` lacks the network or its target.
    """
    return {f"{name}_target": polyak_average(state[f"{name}_target"], state[name], tau)}


def init_multiplier() -> State:
    """Return the state that `update_multiplier` needs, with a Lagrange multiplier of 1."""
    return trainable("log_multiplier", [torch.zeros(())])


def get_multiplier(state: State) -> Tensor:
    return state["log_multiplier"][0].exp()


def update_multiplier(state: State, violation: Tensor, lr: Tensor) -> tuple[State, Metrics]:
    """Take one dual ascent step: the multiplier grows while `violation` is positive."""
    changes = _apply_adam(state, "log_multiplier", [-violation], lr)
    log_multiplier = changes["log_multiplier"][0].clamp(-MAX_LOG_MULTIPLIER, MAX_LOG_MULTIPLIER)
    return changes | {"log_multiplier": [log_multiplier]}, {"multiplier": log_multiplier.exp()}


def _apply_adam(state: State, name: str, gradients: Params, lr: Tensor) -> State:
    first_moments = polyak_average(state[f"{name}/mean"], gradients, 1 - ADAM_BETA1)
    squared_gradients = [gradient * gradient for gradient in gradients]
    second_moments = polyak_average(state[f"{name}/square"], squared_gradients, 1 - ADAM_BETA2)

    # Adam's bias correction, 1 − βᵗ, is the same moving average applied to the constant 1.
    first_correction, second_correction = state[f"{name}/mass"]
    first_correction = ADAM_BETA1 * first_correction + (1 - ADAM_BETA1)
    second_correction = ADAM_BETA2 * second_correction + (1 - ADAM_BETA2)
    step_size = lr * second_correction.sqrt() / first_correction
    epsilon = ADAM_EPSILON * second_correction.sqrt()
    params = [
        param - step_size * first_moment / (second_moment.sqrt() + epsilon)
        for param, first_moment, second_moment in zip(
            state[name], first_moments, second_moments, strict=True
        )
    ]
    return {
        name: replace_params(state[name], params),
        f"{name}/mean": first_moments,
        f"{name}/square": second_moments,
        f"{name}/mass": [first_correction, second_correction],
    }


def polyak_average(old_params: Params, new_params: Params, rate: Tensor | float) -> Params:
    """Return (1 − rate) · old + rate · new for each pair of tensors."""
    pairs = zip(old_params, new_params, strict=True)
    return replace_params(old_params, (old + rate * (new - old) for old, new in pairs))


def _copy_network(params: Params) -> Params:
    return replace_params(params, (param.clone() for param in params))
