"""Replaying a recording in a peer's torch code: the same initial weights, batches and noise."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from benchmarks.parity.recording import Recording, Result, Step
from offsweep.algorithms.learner import State

WeightViews = Mapping[str, Sequence[Sequence[Tensor]]]
"""State entry → for each network in its stack, the peer's parameters in offsweep's layout."""


def get_views(*modules: nn.Module) -> list[list[Tensor]]:
    """Return views of each module's `nn.Linear` weights, as (in, out), and biases."""
    return [get_layer_views(module.modules()) for module in modules]


def get_layer_views(layers: Iterable[nn.Module]) -> list[Tensor]:
    linear_layers = [layer for layer in layers if isinstance(layer, nn.Linear)]
    return [view for layer in linear_layers for view in (layer.weight.data.T, layer.bias.data)]


def get_rlkit_policy_views(policy: nn.Module) -> WeightViews:
    return {
        "actor": [get_layer_views([*policy.fcs, policy.last_fc])],
        "log_std_head": get_views(policy.last_fc_log_std),
    }


def load_weights(views: WeightViews, weights: State) -> None:
    for name, networks in views.items():
        for index, network in enumerate(networks):
            for view, param in zip(network, weights[name], strict=True):
                view.copy_(param.reshape(len(networks), *view.shape)[index])


def replay_steps(
    recording: Recording, views: WeightViews, run_step: Callable[[Step], Mapping[str, float]]
) -> Result:
    """Load the initial weights into `views`, and call `run_step`, which returns the losses."""
    load_weights(views, recording.initial_weights)
    losses = defaultdict(list)
    with mock.patch.object(Tensor, "float", Tensor.double):  # peers cast their masks to float32
        for step in recording.steps:
            for name, loss in run_step(step).items():
                losses[name].append(float(loss))
    weights = {
        name: [torch.stack(params) for params in zip(*networks, strict=True)]
        for name, networks in views.items()
    }
    return Result(losses, weights)


@contextmanager
def inject_noise(*noises: Tensor) -> Iterator[None]:
    """Make torch's samplers transform the standard normal `noises`, one per call, in order."""
    remaining = list(noises)

    def pop_noise(like: Tensor) -> Tensor:
        return remaining.pop(0).reshape(like.shape)

    def sample_normal(normal: Normal) -> Tensor:
        return normal.loc + normal.scale * pop_noise(normal.loc)

    def fill_uniform(tensor: Tensor, low: float, high: float) -> Tensor:
        return tensor.copy_(low + (high - low) * torch.special.ndtr(pop_noise(tensor)))

    with (
        mock.patch.object(torch, "randn_like", pop_noise),
        mock.patch.object(Normal, "rsample", sample_normal),
        mock.patch.object(Normal, "sample", torch.no_grad()(sample_normal)),
        mock.patch.object(Tensor, "uniform_", fill_uniform),
    ):
        yield
    assert not remaining, f"the peer left {len(remaining)} noise tensors unused"


def get_transitions(step: Step) -> list[Tensor]:
    """Return obs, action, reward, next_obs and terminal, each of shape (batch, features)."""
    names = "obs", "action", "reward", "next_obs", "terminal"
    return [step.batch[name].reshape(len(step.noise), -1).clone() for name in names]
