"""The learner interface: a stage's inputs (`Task`), and what is trained on them (`Learner`)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from torch import Tensor

from offsweep.algorithms.mlp import MLP
from offsweep.algorithms.module_checks import ModuleFactory, create_module_network, stack_networks
from offsweep.algorithms.networks import Params, apply_in_chunks, init_mlp, replace_params
from offsweep.algorithms.stages import OPTIONAL_SETTING_DEFAULTS

State = dict[str, Params]
"""Network parameters and optimiser moments by name. The entry `actor` is the policy."""

Batch = dict[str, Tensor]
"""Columns of equal length: `obs` and `next_obs` (normalised), `action` (in [−1, 1]), `reward`
and `terminal` (0 or 1)."""

CLIPPED_ACTION_THRESHOLD = 1 - 1e-6
"""An action of at least this magnitude counts as clipped. The margin allows for rounding."""

Hyperparameters = Mapping[str, Any]
"""A stage's settings. Updates receive floats as tensors, so a new value needs no recompilation.
They also receive `step`, an integer tensor that counts from 1 to the setting `steps`."""

Metrics = dict[str, Tensor]

Update = Callable[[State, Batch, Tensor, Hyperparameters], tuple[State, Metrics]]
"""A pure function of (state, batch, noise, hyper) that returns the changed state entries and the
scalars to log. `noise` is standard normal, with shape (batch_size, `Learner.noise`)."""


@dataclass(frozen=True)
class Task:
    """The inputs of a training stage."""

    data: Batch
    """The whole dataset, one row per transition."""
    settings: Hyperparameters
    parents: Mapping[str, State]
    """The final state of each parent stage, by stage name."""
    rng: np.random.Generator
    """The only permitted source of randomness for initial weights."""
    ends: Tensor = field(default_factory=Tensor)
    """Shape (rows,): true on each episode's last row. An episode's rows are consecutive."""
    log_probs: Tensor | None = None
    """Shape (rows,): the behaviour policy's log-probability of each action rescaled to [−1, 1].
    None if the dataset has none."""
    device: str = "cpu"
    """The device that will train the learner. The task's own tensors are on the CPU."""

    @property
    def obs_dim(self) -> int:
        return self.data["obs"].shape[1]

    @property
    def action_dim(self) -> int:
        return self.data["action"].shape[1]

    def new_actor(
        self, module: ModuleFactory | None = None, *, output_bound: float | None = None
    ) -> Params:
        """Return a randomly initialised policy network.

        Args:
            module: Called as `module(obs_dim, action_dim)`, to create a `torch.nn.Module` whose
                first output for `obs` is the deterministic action. By default, the built-in MLP.
            output_bound: For the built-in MLP; see `MLP.init_params`.

        Raises:
            DefinitionError: The module is not a pure function with such an output.
        """
        if module:
            create_module = partial(module, self.obs_dim, self.action_dim)
            return create_module_network(create_module, self.rng, [self.obs_dim], self.action_dim)
        return self.create_mlp("actor", self.obs_dim, self.action_dim, output_bound=output_bound)

    def new_critics(
        self,
        count: int = 2,
        module: ModuleFactory | None = None,
        *,
        output_bound: float | None = None,
    ) -> Params:
        """Return `count` randomly initialised Q-networks, stacked along a leading axis.

        The other arguments are as in `new_actor`. A module maps (obs, action) to Q.
        """
        input_dims = self.obs_dim, self.action_dim
        if module:
            create_module = partial(module, *input_dims)
            return stack_networks(
                [create_module_network(create_module, self.rng, input_dims) for _ in range(count)]
            )
        return self.create_mlp("critic", sum(input_dims), 1, [count], output_bound)

    def new_value(self, module: ModuleFactory | None = None) -> Params:
        """Return a randomly initialised state-value network, from `module(obs_dim)` if given."""
        if module:
            return create_module_network(partial(module, self.obs_dim), self.rng, [self.obs_dim])
        return self.create_mlp("critic", self.obs_dim, 1)

    def create_mlp(
        self,
        role: Literal["actor", "critic"],
        input_dim: int,
        output_dim: int,
        stack_shape: Sequence[int] = (),
        output_bound: float | None = None,
    ) -> Params:
        """Return an MLP with the settings `hidden`, `activation` and `layer_norm` for `role`."""
        activation, layer_norm = (
            self.settings.get(name, OPTIONAL_SETTING_DEFAULTS[name])
            for name in ("activation", "layer_norm")
        )
        architecture = MLP(activation, layer_norm in (True, role))
        layer_sizes = [input_dim, *self.settings["hidden"], output_dim]
        return init_mlp(self.rng, layer_sizes, stack_shape, architecture, output_bound)

    def compute_column(
        self, function: Callable[..., Tensor], network: Params, *column_names: str
    ) -> Tensor:
        """Apply a frozen network to the whole dataset, on `device`.

        Args:
            function: Called as `function(network, *columns)` on some rows at a time, such as `act`.
            network: Its first argument.
            *column_names: The columns of `data` that are its other arguments.

        Returns:
            One row per transition, on the CPU.
        """
        network = replace_params(network, (param.to(self.device) for param in network))
        columns = (self.data[name].to(self.device) for name in column_names)
        return apply_in_chunks(partial(function, network), *columns).cpu()

    def select_columns(self, *names: str) -> Batch:
        return {name: self.data[name] for name in names}

    def select_rows(self, mask: Tensor) -> "Task":
        """Return the task on the rows where `mask` is true.

        A kept row that precedes a dropped row becomes the end of an episode.
        """
        return replace(
            self,
            data={name: column[mask] for name, column in self.data.items()},
            ends=(self.ends | ~mask.roll(-1))[mask],
            log_probs=None if self.log_probs is None else self.log_probs[mask],
        )


@dataclass(frozen=True)
class Learner:
    """What to train: an initial state, the data, and the updates to apply."""

    state: State
    data: Batch
    """The columns from whose rows batches are sampled uniformly."""
    schedule: Sequence[tuple[int, Update]]
    """Pairs (n, update): `update` runs on every n-th step.
    A step's updates run in order, on the same batch and noise."""
    noise: int = 0
    """The number of standard normal values that an update receives per batch row."""
