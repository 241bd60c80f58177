"""ReBRAC (Tarasov, Kurenkov, Nikulin and Kolesnikov, 2023): TD3 with two BC penalties.

One is in the actor's loss, and the other is in the critic's target. `value` computes Q(s, a).
"""

from functools import partial

from torch import Tensor

from offsweep.algorithms import losses, td3
from offsweep.algorithms.learner import Batch, Hyperparameters, Learner, Metrics, State, Task
from offsweep.algorithms.mlp import ACTOR_OUTPUT_BOUND, CRITIC_OUTPUT_BOUND
from offsweep.algorithms.networks import Params, act, value
from offsweep.algorithms.optim import descend, follow, with_target


def build_rebrac_learner(task: Task) -> Learner:
    state = with_target("actor", task.new_actor(output_bound=ACTOR_OUTPUT_BOUND))
    state |= with_target("critic", task.new_critics(output_bound=CRITIC_OUTPUT_BOUND))
    # The dataset has no next action for an episode's last row.
    columns = {"next_action": task.data["action"].roll(-1, 0), "has_next": (~task.ends).float()}
    schedule = [(1, update_critic), (task.settings["target_every"], update_actor)]
    return Learner(state, task.data | columns, schedule, noise=task.action_dim)


def update_critic(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    """Fit Q to r + γ (minᵢ Qᵢ(s′, a′) − β₂ ‖a′ − the dataset's next action‖²)."""
    next_action = td3.compute_smoothed_target_action(state, batch, noise, hyper)
    next_q = value(state["critic_target"], batch["next_obs"], next_action).amin(0)
    penalty = batch["has_next"] * (next_action - batch["next_action"]).square().sum(-1)
    next_value = next_q - hyper["critic_beta"] * penalty
    target = losses.compute_bellman_target(batch, next_value, hyper["gamma"])
    loss = partial(losses.critic_loss, batch=batch, target=target)
    return descend(state, "critic", loss, hyper["critic_lr"])


def update_actor(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    """Minimise β₁ ‖π(s) − a‖² − Q / mean |Q|, with Q = minᵢ Qᵢ(s, π(s))."""

    def compute_loss(actor: Params) -> tuple[Tensor, Metrics]:
        action = act(actor, batch["obs"])
        q = value(state["critic"], batch["obs"], action).amin(0)
        bc_loss = (action - batch["action"]).square().sum(-1).mean()
        loss = hyper["actor_beta"] * bc_loss - q.mean() / q.abs().mean().detach()
        return loss, {"actor_loss": loss, "bc_loss": bc_loss}

    changes, metrics = descend(state, "actor", compute_loss, hyper["actor_lr"])
    # As in the authors' code, the target follows the actor from before this step.
    changes |= follow(state, "actor", hyper["tau"]) | follow(state, "critic", hyper["tau"])
    return changes, metrics
