"""Generating a simulator's episodes in several processes, in the order of a single process."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Generator
from concurrent.futures import ProcessPoolExecutor
from itertools import count, islice

from offsweep.policy import Policy
from offsweep.simulation.environment import Environment
from offsweep.simulation.simulator import EPISODES_PER_BATCH, Episode, Simulator

BATCHES_PER_PROCESS = 2  # submitted ahead, so that no process waits for a longer batch before it

_worker_arguments: tuple[Environment, float, Policy, int]
_worker_simulator: Simulator | None = None


def generate_episodes(
    environment: Environment,
    noise_std: float,
    policy: Policy,
    seed: int,
    start_index: int,
    process_count: int,
) -> Generator[Episode, None, None]:
    """Yield the episodes of `Simulator.generate_episodes` from `start_index` on, without end."""
    # Forking is unsafe on macOS, and a daemonic process may have no children.
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if process_count == 1 or not can_fork:
        with Simulator(environment, noise_std) as simulator:
            yield from simulator.generate_episodes(policy, seed, start_index=start_index)
        return
    first_batch, skip_count = divmod(start_index, EPISODES_PER_BATCH)
    batch_indices = count(first_batch)
    # A forked process inherits the environments that the caller has registered, and unlike a
    # spawned one, does not run the caller's script again.
    pool = ProcessPoolExecutor(
        process_count,
        multiprocessing.get_context("fork"),
        _initialise_worker,
        (environment, noise_std, policy, seed),
    )
    try:
        initial_indices = islice(batch_indices, BATCHES_PER_PROCESS * process_count)
        futures = deque(pool.submit(_run_batch, index) for index in initial_indices)
        for index in batch_indices:
            yield from futures.popleft().result()[skip_count:]
            skip_count = 0
            futures.append(pool.submit(_run_batch, index))
    finally:
        pool.shutdown(cancel_futures=True)


def _initialise_worker(
    environment: Environment, noise_std: float, policy: Policy, seed: int
) -> None:
    global _worker_arguments
    _worker_arguments = environment, noise_std, policy, seed
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit once the parent has died: a pool's process would wait for its next task forever."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _run_batch(batch_index: int) -> list[Episode]:
    global _worker_simulator
    environment, noise_std, policy, seed = _worker_arguments
    _worker_simulator = _worker_simulator or Simulator(environment, noise_std)
    start_index = batch_index * EPISODES_PER_BATCH
    stop_index = start_index + EPISODES_PER_BATCH
    return list(_worker_simulator.generate_episodes(policy, seed, stop_index, start_index))
