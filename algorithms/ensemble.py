"""TD3 with a critic ensemble, whose disagreement penalises out-of-distribution actions.

With the setting `alpha`, the actor's loss also has TD3+BC's BC term, since the critics share their
targets and so share most of their extrapolation error. `value` computes Q(s, a), not V(s).
"""

from functools import partial

from torch import Tensor

from offsweep.algorithms import losses, td3
from offsweep.algorithms.learner import Batch, Hyperparameters, Learner, Metrics, State, Task
from offsweep.algorithms.networks import Params, act, value
from offsweep.algorithms.optim import descend


def build_ensemble_learner(task: Task) -> Learner:
    return td3.build_td3_learner(task, update_actor, update_critic, task.settings["members"])


def compute_pessimistic_q(q: Tensor, hyper: Hyperparameters) -> Tensor:
    """Reduce `q` from (members, batch) to (batch,), by the minimum or by mean − k · std."""
    if hyper["caution"] == "worst":
        return q.amin(0)
    mean = q.mean(0)
    # k · the sample std, from a norm whose gradient is finite even where all critics agree.
    margin: Tensor = hyper["k"] * losses.compute_safe_norm((q - mean).mT) / (len(q) - 1) ** 0.5
    return mean - margin


def update_critic(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    next_action = td3.compute_smoothed_target_action(state, batch, noise, hyper)
    next_q = value(state["critic_target"], batch["next_obs"], next_action)
    next_value = compute_pessimistic_q(next_q, hyper)
    target = losses.compute_bellman_target(batch, next_value, hyper["gamma"])
    loss = partial(losses.critic_loss, batch=batch, target=target)
    return descend(state, "critic", loss, hyper["critic_lr"])


def update_actor(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    def compute_loss(actor: Params) -> tuple[Tensor, Metrics]:
        action = act(actor, batch["obs"])
        q = compute_pessimistic_q(value(state["critic"], batch["obs"], action), hyper)
        loss = -q.mean()
        if "alpha" in hyper:
            bc_loss = (action - batch["action"]).square().mean()
            loss = bc_loss + hyper["alpha"] / q.abs().mean().detach() * loss
        return loss, {"actor_loss": loss}

    return td3.update_actor_and_targets(state, compute_loss, hyper)
