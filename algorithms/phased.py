"""TD3+BC-Phased: behaviour cloning, TD learning of the BC policy's Q, then policy improvement.

In stage and setting names, `clone` is the BC policy. A `Learner`'s schedule is a list of
(period in steps, update), and `follow` is the Polyak update of a target network.
"""

from functools import partial

from torch import Tensor

from offsweep.algorithms import losses
from offsweep.algorithms.learner import Batch, Hyperparameters, Learner, Metrics, State, Task
from offsweep.algorithms.networks import act
from offsweep.algorithms.optim import (
    descend,
    descend_and_average,
    follow,
    init_averaged_network,
    trainable,
    with_target,
)


def build_bc_learner(task: Task) -> Learner:
    """Step 1: learn π̂, the BC estimate of the behaviour policy. `bc` has only this step."""
    init_network = init_averaged_network if task.settings.get("clone_averaging") else trainable
    state = init_network("actor", task.new_actor())
    return Learner(state, task.select_columns("obs", "action"), [(1, update_bc_policy)])


def build_critic_learner(task: Task) -> Learner:
    """Step 2: learn Q̂, the action value of π̂. With β > 0, Q̂'s input gradients are penalised."""
    next_action = task.compute_column(act, task.parents["clone"]["actor"], "next_obs")
    critic_update = partial(update_critic, penalised=task.settings["beta"] > 0)
    return Learner(
        with_target("critic", task.new_critics()),
        task.data | {"next_action": next_action},
        [(1, critic_update), (task.settings["target_every"], update_target)],
    )


def build_actor_learner(task: Task) -> Learner:
    """Step 3: learn π by the TD3+BC actor loss, against the frozen Q̂."""
    starts_from_bc = task.settings["actor_init"] == "clone"
    initial_actor = task.parents["clone"]["actor"] if starts_from_bc else task.new_actor()
    state = trainable("actor", initial_actor) | {"critic": task.parents["critic"]["critic"]}
    return Learner(state, task.select_columns("obs", "action"), [(1, update_actor)])


def update_bc_policy(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    is_squared = hyper.get("clone_loss") == "squared"
    loss = partial(losses.compute_bc_loss, batch=batch, is_squared=is_squared)
    optimiser_step = descend_and_average if hyper.get("clone_averaging") else descend
    return optimiser_step(state, "actor", loss, hyper["actor_lr"])


def update_critic(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters, *, penalised: bool
) -> tuple[State, Metrics]:
    target = losses.td_target(state["critic_target"], batch, batch["next_action"], hyper["gamma"])
    beta = hyper["beta"] if penalised else None
    loss = partial(losses.critic_loss, batch=batch, target=target, beta=beta)
    return descend(state, "critic", loss, hyper["critic_lr"])


def update_target(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    return follow(state, "critic", hyper["tau"]), {}


def update_actor(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    critics = state["critic"]
    loss = partial(losses.compute_td3_bc_actor_loss, critics=critics, batch=batch, hyper=hyper)
    return descend(state, "actor", loss, hyper["actor_lr"])
