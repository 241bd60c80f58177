"""Critic-regularised regression (Wang et al., 2020): BC on actions with positive advantage."""

from offsweep.algorithms import losses
from offsweep.algorithms.bootstrapping import Bootstrapping
from offsweep.algorithms.learner import Learner
from offsweep.algorithms.networks import act, value
from offsweep.algorithms.optim import descend, follow, trainable, with_target


class CRR(Bootstrapping):
    margin: float = 0.0

    def stages(self):
        uses = ["actor_lr", "critic_lr", "gamma", "tau", "margin"]
        return self.stage("crr", "crr:start", uses=uses, metrics=["td_loss", "q", "kept"])


def start(task):
    state = trainable("actor", task.new_actor()) | with_target("critic", task.new_critics())
    return Learner(state, task.data, [(1, fit_critic), (1, fit_actor)])


def fit_critic(state, batch, noise, hyper):
    next_action = act(state["actor"], batch["next_obs"])
    target = losses.td_target(state["critic_target"], batch, next_action, hyper["gamma"])

    def compute_loss(critics):
        return losses.critic_loss(critics, batch, target)

    return descend(state, "critic", compute_loss, hyper["critic_lr"])


def fit_actor(state, batch, noise, hyper):
    obs, dataset_action = batch["obs"], batch["action"]

    def compute_loss(actor):
        policy_action = act(actor, obs)
        dataset_q = value(state["critic"], obs, dataset_action)
        policy_q = value(state["critic"], obs, policy_action.detach())
        mask = ((dataset_q - policy_q).mean(0) > hyper["margin"]).float()
        squared_error = (policy_action - dataset_action).square().sum(-1)
        return (mask * squared_error).mean(), {"kept": mask.mean()}

    changes, metrics = descend(state, "actor", compute_loss, hyper["actor_lr"])
    return changes | follow(state, "critic", hyper["tau"]), metrics
