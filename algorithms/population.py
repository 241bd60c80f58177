"""Vectorised training: each update runs once for a population of learners, under `vmap`.

A population is a set of independent learners, its members, that are trained as one batch. This is
not Population Based Training: members never exchange weights or settings.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from offsweep.algorithms.cuda_graphs import GraphCache
from offsweep.algorithms.learner import Batch, Hyperparameters, Metrics, State, Update
from offsweep.algorithms.networks import get_architecture, replace_params
from offsweep.algorithms.sampling import BlockSampler
from offsweep.algorithms.trainer import (
    MetricSum,
    MetricSums,
    Trainer,
    UpdateCompiler,
    apply_update,
    are_members_finite,
    set_matmul_precision,
    skip_compilation,
)

DueUpdates = tuple[tuple[int, int], ...]
"""For each update to apply, in order: (its step's offset in the block, its schedule index)."""


class MemberResult(NamedTuple):
    metrics: MetricSums
    is_finite: bool
    """Whether every tensor of the member's state is finite."""
    state: State
    """On the CPU. Empty unless it was requested."""


def get_population_signature(trainer: Trainer) -> Hashable:
    """Return a key that is equal for trainers that differ only in tensor values and row count.

    Trainers with equal keys can form one `Population`.
    """
    learner = trainer.learner
    schedule = tuple((interval, _get_update_key(update)) for interval, update in learner.schedule)
    state_shapes = tuple(
        (name, get_architecture(params), tuple(param.shape for param in params))
        for name, params in trainer.state.items()
    )
    data_schema = tuple(
        (name, column.shape[1:], column.dtype) for name, column in learner.data.items()
    )
    static_settings = {
        name: None if torch.is_tensor(setting) else setting
        for name, setting in trainer.hyper.items()
    }
    return schedule, state_shapes, data_schema, repr(static_settings), learner.noise


def _get_update_key(update: Update) -> Hashable:
    """Compare a `partial` with only primitive arguments by value, and other updates by identity."""
    if isinstance(update, partial):
        arguments = [*update.args, *update.keywords.values()]
        if all(isinstance(argument, int | float | str | None) for argument in arguments):
            return update.func, update.args, tuple(update.keywords.items())
    return id(update)


class PendingResult:
    """The result of `Population.start_steps`, which a GPU may still be computing.

    It holds copies, so it stays valid while the population takes further steps.
    """

    def __init__(
        self, totals: Metrics, step_counts: Mapping[str, int], state: State, copies_state: bool
    ) -> None:
        first_tensor = next(tensor for params in state.values() for tensor in params)
        self._step_counts = step_counts
        self._totals = {name: _start_copy_to_host(totals[name]) for name in step_counts}
        self._finite_flags = _start_copy_to_host(are_members_finite(state, len(first_tensor)))
        self._state = {
            name: replace_params(params, map(_start_copy_to_host, params))
            for name, params in (state.items() if copies_state else ())
        }
        self._event = torch.cuda.current_stream().record_event() if first_tensor.is_cuda else None

    def wait_for_members(self) -> list[MemberResult]:
        """Wait until the steps and the copies have finished, and return each member's result."""
        if self._event:
            self._event.synchronize()
        totals = {name: total.tolist() for name, total in self._totals.items()}
        return [
            MemberResult(
                {
                    name: MetricSum(totals[name][member_index], step_count)
                    for name, step_count in self._step_counts.items()
                },
                is_finite,
                _select_member(self._state, member_index),
            )
            for member_index, is_finite in enumerate(self._finite_flags.tolist())
        ]


class Population:
    """Trainers that are stacked along a leading axis, on the device of `sampler`.

    They must have the same `get_population_signature` and the same `step`. Each trainer's state
    becomes a view of its slice of the stack. No update mixes slices, so a member that diverges
    does not affect the others. On a GPU, each of the sampler's blocks is one CUDA graph.
    """

    def __init__(
        self,
        trainers: Sequence[Trainer],
        sampler: BlockSampler,
        compiler: UpdateCompiler = skip_compilation,
    ) -> None:
        self._trainers, self._sampler = trainers, sampler
        first_trainer, device = trainers[0], sampler.device
        self.state = {
            name: replace_params(
                params,
                (
                    torch.stack([trainer.state[name][index].to(device) for trainer in trainers])
                    for index in range(len(params))
                ),
            )
            for name, params in first_trainer.state.items()
        }
        for member_index, trainer in enumerate(trainers):
            trainer.state = _select_member(self.state, member_index)
        self._hyper = {
            name: torch.stack([trainer.hyper[name] for trainer in trainers]).to(device)
            if torch.is_tensor(setting)
            else setting
            for name, setting in first_trainer.hyper.items()
        }
        self._columns = {
            name: _concatenate_columns([trainer.learner.data[name] for trainer in trainers], device)
            for name in first_trainer.learner.data
        }
        self._block_start = torch.zeros(len(trainers), dtype=torch.int64, device=device)
        self._metric_totals: Metrics = {}
        self._intervals = [interval for interval, _ in first_trainer.schedule]
        self._updates = [
            compiler(partial(apply_update, partial(_vmap_update, update)))
            for _, update in first_trainer.schedule
        ]
        self._graphs = GraphCache(self._apply_updates) if device == "cuda" else None

    def start_steps(self, step_count: int, copies_state: bool = False) -> PendingResult:
        """Take `step_count` steps. On a GPU, enqueue them, and return without waiting.

        With `copies_state`, the result includes the members' states after the last step.
        """
        block_steps = self._sampler.block_steps
        completed_steps = self._trainers[0].step
        final_step = completed_steps + step_count
        step_counts: Counter[str] = Counter()
        with set_matmul_precision(self._hyper):
            while completed_steps < final_step:
                block_index, first_offset = divmod(completed_steps, block_steps)
                end_offset = min(block_steps, final_step - block_index * block_steps)
                step_counts.update(self._run_block(block_index, range(first_offset, end_offset)))
                completed_steps += end_offset - first_offset
        for trainer in self._trainers:
            trainer.step = final_step
        result = PendingResult(self._metric_totals, step_counts, self.state, copies_state)
        for total in self._metric_totals.values():
            total.zero_()
        return result

    def _run_block(self, block_index: int, offsets: range) -> dict[str, int]:
        """Take the block's steps at `offsets`. Return metric name → its number of steps."""
        self._sampler.sample_block(block_index, offsets)
        block_start = block_index * self._sampler.block_steps + 1
        self._block_start.fill_(block_start)
        due_updates = tuple(
            (offset, update_index)
            for offset in offsets
            for update_index, interval in enumerate(self._intervals)
            if (block_start + offset) % interval == 0
        )
        # A partial block, next to a snapshot or the last step, is too rare to repay a capture.
        if self._graphs and len(offsets) == self._sampler.block_steps:
            return self._graphs(due_updates)
        return self._apply_updates(due_updates)

    def _apply_updates(self, due_updates: DueUpdates) -> dict[str, int]:
        if not due_updates:
            return {}
        first_offset, end_offset = due_updates[0][0], due_updates[-1][0] + 1
        # One gather per column. The leading axes of everything below are (step, member).
        indices = self._sampler.indices[:, first_offset:end_offset].transpose(0, 1).contiguous()
        noise = self._sampler.noise[:, first_offset:end_offset].transpose(0, 1).contiguous()
        columns = {name: rows[indices + starts] for name, (rows, starts) in self._columns.items()}
        offsets = torch.arange(first_offset, end_offset, device=self._sampler.device)
        steps = offsets.unsqueeze(1) + self._block_start

        history = defaultdict(list)
        for offset, update_index in due_updates:
            index = offset - first_offset
            batch = {name: column[index] for name, column in columns.items()}
            hyper = self._hyper | {"step": steps[index]}
            metrics = self._updates[update_index](self.state, batch, noise[index], hyper)
            for name, metric in metrics.items():
                history[name].append(metric)
        for name, values in history.items():
            total = torch.stack(values).double().sum(0)
            if name not in self._metric_totals:
                self._metric_totals[name] = torch.zeros_like(total)
            self._metric_totals[name] += total
        return {name: len(values) for name, values in history.items()}


def _select_member(state: State, member_index: int) -> State:
    return {
        name: replace_params(params, (param[member_index] for param in params))
        for name, params in state.items()
    }


def _start_copy_to_host(tensor: Tensor) -> Tensor:
    """Return a copy on the CPU. A copy from a GPU is valid once the stream has reached it."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def _vmap_update(
    update: Update, state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    """Map `update` over the leading axis of every tensor. Non-tensor settings are shared."""

    def update_member(
        member_state: State,
        member_batch: Batch,
        member_noise: Tensor,
        member_settings: Hyperparameters,
    ) -> tuple[State, Metrics]:
        return update(member_state, member_batch, member_noise, {**hyper, **member_settings})

    tensor_settings = {name: setting for name, setting in hyper.items() if torch.is_tensor(setting)}
    result: tuple[State, Metrics] = torch.vmap(update_member)(state, batch, noise, tensor_settings)
    return result


def _concatenate_columns(columns: Sequence[Tensor], device: str) -> tuple[Tensor, Tensor]:
    """Concatenate the members' `columns`, storing a tensor that several members share only once.

    Returns:
        The concatenated rows, and the index of each member's first row, (members, 1).
    """
    keys = [(column.data_ptr(), column.shape, column.stride()) for column in columns]
    distinct_columns = dict(zip(keys, columns, strict=True))
    cumulative_lengths = accumulate(map(len, distinct_columns.values()), initial=0)
    offsets = dict(zip(distinct_columns, cumulative_lengths, strict=False))
    rows = torch.cat([column.to(device) for column in distinct_columns.values()])
    return rows, torch.tensor([[offsets[key]] for key in keys], device=device)
