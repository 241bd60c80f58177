"""Advancing training stages from one log row to the next, alone or as a population."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby

from offsweep.algorithms.population import MemberResult, PendingResult, Population
from offsweep.algorithms.sampling import DeviceSampler, HostSampler
from offsweep.algorithms.trainer import UpdateCompiler, are_members_finite
from offsweep.runners.training_state import TrainingState

GPU_LOOKAHEAD = 2
"""The log intervals that are enqueued on a GPU while the host records an earlier one."""


def train_members(
    members: Sequence[TrainingState], device: str, compiler: UpdateCompiler
) -> Generator[float, None, None]:
    """Train `members` to the last step, and yield the completed fraction at each log step.

    Members may start at different steps. A member that is ahead waits until the others reach its
    step, and is then vectorised with them.
    """
    start_steps = {member: member.trainer.step for member in members}
    first_step, final_step = min(start_steps.values()), members[0].log_steps[-1]
    all_steps = {*members[0].log_steps, *start_steps.values()}
    target_steps = sorted(step for step in all_steps if step > first_step)

    def list_active_members(target_step: int) -> list[TrainingState]:
        return [member for member in members if start_steps[member] < target_step]

    for active_members, steps in groupby(target_steps, list_active_members):
        if len(active_members) == 1 and device == "cpu":
            recorded_steps = _train_alone(active_members[0], list(steps))
        else:
            recorded_steps = _train_population(active_members, list(steps), device, compiler)
        for step in recorded_steps:
            yield step / final_step
            if all(member.divergence_reason for member in members):
                recorded_steps.close()
                return


def _train_alone(member: TrainingState, target_steps: Sequence[int]) -> Generator[int, None, None]:
    trainer = member.trainer
    for step in target_steps:
        metrics = trainer.run_steps(step - trainer.step, member.batch_rng)
        is_finite = bool(are_members_finite(trainer.state))
        member.record_steps(step, MemberResult(metrics, is_finite, trainer.state))
        if member.checkpoints.is_due and not member.divergence_reason:
            member.prepare_checkpoint(step, trainer.state)()
        yield step


def _train_population(
    members: Sequence[TrainingState],
    target_steps: Sequence[int],
    device: str,
    compiler: UpdateCompiler,
) -> Generator[int, None, None]:
    """Yield each step once it is recorded. A GPU waits neither for logs nor for checkpoints."""
    trainers = [member.trainer for member in members]
    sampler_class = DeviceSampler if device == "cuda" else HostSampler
    sampler = sampler_class(trainers, [member.batch_rng for member in members], device)
    population = Population(trainers, sampler, compiler)
    # A checkpoint has the state of `batch_rng`, so a sampler that uses it must not run ahead.
    lookahead = GPU_LOOKAHEAD if sampler_class is DeviceSampler else 0
    pending: deque[tuple[int, PendingResult, bool]] = deque()
    checkpoint_timer = members[0].checkpoints
    writes: list[Future[None]] = []

    def wait_for_writes() -> None:
        while writes:
            writes.pop().result()

    def record_oldest_result() -> int:
        step, result, needs_checkpoint = pending.popleft()
        if needs_checkpoint:
            wait_for_writes()
        for member, member_result in zip(members, result.wait_for_members(), strict=True):
            member.record_steps(step, member_result)
            if needs_checkpoint and not member.divergence_reason:
                writes.append(writer.submit(member.prepare_checkpoint(step, member_result.state)))
        if not lookahead:
            wait_for_writes()
        return step

    with ThreadPoolExecutor(max_workers=1) as writer:
        for step in target_steps:
            needs_checkpoint = checkpoint_timer.is_due
            if needs_checkpoint:
                checkpoint_timer.restart_interval()
            copies_state = needs_checkpoint or step in members[0].snapshot_steps
            result = population.start_steps(step - trainers[0].step, copies_state)
            pending.append((step, result, needs_checkpoint))
            if len(pending) > lookahead:
                yield record_oldest_result()
        while pending:
            yield record_oldest_result()
        wait_for_writes()
