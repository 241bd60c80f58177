"""TD3+BC (Fujimoto and Gu, 2021): TD3 with a behaviour-cloning term in the actor's loss."""

from functools import partial

from torch import Tensor

from offsweep.algorithms import losses, td3
from offsweep.algorithms.learner import Batch, Hyperparameters, Learner, Metrics, State, Task


def update_actor(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    critics = state["critic"]
    loss = partial(losses.compute_td3_bc_actor_loss, critics=critics, batch=batch, hyper=hyper)
    return td3.update_actor_and_targets(state, loss, hyper)


def build_td3_bc_learner(task: Task) -> Learner:
    return td3.build_td3_learner(task, update_actor)
