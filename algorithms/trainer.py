"""The training loop: samples batches and noise, and applies a learner's schedule of updates."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offsweep.algorithms.learner import Batch, Hyperparameters, Learner, Metrics, State, Update
from offsweep.algorithms.networks import replace_params
from offsweep.algorithms.stages import OPTIONAL_SETTING_DEFAULTS
from offsweep.algorithms.tracked_settings import TrackedSettings, TrackedValue

PREFETCH_ROWS = 5120

InPlaceUpdate = Callable[[State, Batch, Tensor, Hyperparameters], Metrics]
"""An update that writes its changes into the state in place."""

UpdateCompiler = Callable[[InPlaceUpdate], InPlaceUpdate]
"""Converts an in-place update to the function that is executed, for example by compiling it."""


class MetricSum(NamedTuple):
    """A metric over some steps. The sum is in float64, so adding two of them rounds no further."""

    total: float
    step_count: int

    @property
    def mean(self) -> float:
        return self.total / self.step_count


MetricSums = dict[str, MetricSum]


def skip_compilation(update: InPlaceUpdate) -> InPlaceUpdate:
    """Return `update` unchanged, so that it runs without compilation."""
    return update


def apply_update(
    update: Update, state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> Metrics:
    """Run `update`, and write its changes into `state` in place."""
    is_bf16 = hyper.get("precision") == "bf16"  # for matmuls; weights and moments stay in fp32
    with torch.autocast(noise.device.type, torch.bfloat16, is_bf16, cache_enabled=False):
        changes, metrics = update(state, batch, noise, _apply_lr_schedule(hyper))
    # Copy all new values before writing any, since one may alias another entry's old tensor.
    # `maximum(new, new)` makes the copy, because Inductor would optimise a plain `clone` away.
    new_tensors = [torch.maximum(new, new) for params in changes.values() for new in params]
    old_tensors = [old for name in changes for old in state[name]]
    for old, new in zip(old_tensors, new_tensors, strict=True):
        old.copy_(new)
    return metrics


def _apply_lr_schedule(hyper: Hyperparameters) -> Hyperparameters:
    """Return `hyper` with each learning rate, a tensor named `*_lr`, at its value for the step."""
    if hyper.get("lr_schedule") != "cosine":
        return hyper
    factor = (1 + torch.cos(math.pi * (hyper["step"] - 1) / hyper["steps"])) / 2
    return {
        name: factor * setting if name.endswith("_lr") and torch.is_tensor(setting) else setting
        for name, setting in hyper.items()
    }


def _track_steps(
    update: Update,
    tracked_steps: TrackedValue,
    state: State,
    batch: Batch,
    noise: Tensor,
    hyper: Hyperparameters,
) -> tuple[State, Metrics]:
    return update(state, batch, noise, TrackedSettings({**hyper, "steps": tracked_steps}))


@contextmanager
def set_matmul_precision(hyper: Hyperparameters) -> Iterator[None]:
    """Set torch's global matmul precision, and flush denormals, within the context."""
    previous_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if hyper.get("precision") == "tf32" else "highest")
    # Adam's moments for an inactive unit decay into denormal numbers, which are slow on a CPU.
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)  # a simulator may share this thread
        torch.set_float32_matmul_precision(previous_precision)


class Trainer:
    """Trains one learner on the CPU. `state` is updated in place, and `step` counts the steps."""

    def __init__(
        self,
        learner: Learner,
        settings: Hyperparameters,
        compiler: UpdateCompiler = skip_compilation,
        tracked_steps: TrackedValue | None = None,
    ) -> None:
        """If `tracked_steps` is given, it records whether an update reads the setting `steps`."""
        self.learner = learner
        self.step = 0
        self.state = restore_architectures(
            unflatten_state(flatten_state(learner.state)), learner.state
        )
        self.hyper: Hyperparameters = {
            name: torch.tensor(setting) if isinstance(setting, float) else setting
            for name, setting in {**OPTIONAL_SETTING_DEFAULTS, **settings}.items()
        } | {"step": torch.tensor(1)}
        self.row_count = min(map(len, learner.data.values()))
        self.schedule = [
            (interval, partial(_track_steps, update, tracked_steps) if tracked_steps else update)
            for interval, update in learner.schedule
        ]
        self.in_place_schedule: Sequence[tuple[int, InPlaceUpdate]] = [
            (interval, compiler(partial(apply_update, update)))
            for interval, update in self.schedule
        ]

    def sample_indices_and_noise(
        self, rng: np.random.Generator, step_count: int, row_count: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Sample row indices, (step_count, batch_size), and noise, with a last axis of noise_dim.

        Indices are in [0, row_count), or cover all rows if `row_count` is 0. The draws alternate by
        step, so they do not depend on how the steps are divided between calls.
        """
        batch_size: int = self.hyper["batch_size"]
        indices = np.empty((step_count, batch_size), np.int64)
        noise = np.empty((step_count, batch_size, self.learner.noise), np.float32)
        for index in range(step_count):
            indices[index] = rng.integers(row_count or self.row_count, size=batch_size)
            rng.standard_normal(dtype=np.float32, out=noise[index])
        return torch.from_numpy(indices), torch.from_numpy(noise)

    def run_steps(
        self, step_count: int, rng: np.random.Generator, row_count: int = 0
    ) -> MetricSums:
        """Take `step_count` steps, and return each metric's sum over them.

        Batches are sampled from the first `row_count` rows, or from all rows if it is 0.
        """
        history = defaultdict(list)
        step_array = self.hyper["step"].numpy()  # a view, which is faster to write than the tensor
        with set_matmul_precision(self.hyper):
            for batch, noise in self._generate_batches(step_count, rng, row_count):
                self.step += 1
                step_array[()] = self.step
                for interval, update in self.in_place_schedule:
                    if self.step % interval == 0:
                        for name, metric in update(self.state, batch, noise, self.hyper).items():
                            history[name].append(metric)
        return {
            name: MetricSum(torch.stack(values).double().sum().item(), len(values))
            for name, values in history.items()
        }

    def _generate_batches(
        self, step_count: int, rng: np.random.Generator, row_count: int
    ) -> Iterator[tuple[Batch, Tensor]]:
        """Yield (batch, noise) for each step.

        Several batches are gathered at once, since each update evicts the data from the CPU cache.
        """
        data, batch_size = self.learner.data, self.hyper["batch_size"]
        prefetch_steps = max(1, PREFETCH_ROWS // batch_size)
        for first_step in range(0, step_count, prefetch_steps):
            batch_count = min(prefetch_steps, step_count - first_step)
            indices, noises = self.sample_indices_and_noise(rng, batch_count, row_count)
            columns = [
                column.index_select(0, indices.view(-1)).split(batch_size)
                for column in data.values()
            ]
            for noise, *batch_columns in zip(noises, *columns, strict=True):
                yield dict(zip(data, batch_columns, strict=True)), noise


def are_members_finite(state: State, member_count: int = 1) -> Tensor:
    """Return, for each of the learners stacked on the first axis, whether its state is finite."""
    matrices = [tensor.reshape(member_count, -1) for params in state.values() for tensor in params]
    # x · 0 is NaN exactly where x is not finite, and a sum of zeros cannot overflow.
    return torch.stack([(matrix * 0).sum(1) for matrix in matrices]).isfinite().all(0)


def flatten_state(state: State) -> dict[str, Tensor]:
    """Return the tensors under keys such as `actor.0`.

    They are copied to the CPU, since safetensors rejects tensors that share memory.
    """
    return {
        f"{name}.{index}": tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, params in state.items()
        for index, tensor in enumerate(params)
    }


def unflatten_state(tensors: dict[str, Tensor]) -> State:
    """Invert `flatten_state`. Tensors are copied, since memory alignment can change rounding."""
    state: State = defaultdict(list)
    for key in sorted(tensors, key=lambda key: int(key.rpartition(".")[2])):
        state[key.rpartition(".")[0]].append(tensors[key].clone())
    return dict(state)


def restore_architectures(state: State, template: State) -> State:
    """Return `template`'s entries, with their architectures and the tensors of `state`."""
    return {name: replace_params(network, state[name]) for name, network in template.items()}
