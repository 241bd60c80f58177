"""ABM (Siegel et al., 2020): a KL constraint to a prior fitted only to advantageous actions.

This is the paper's stochastic value gradient variant, so it reuses the actor and critic updates of
`divergence.py`. A segment is up to `stretch` consecutive steps of one episode. `value`
computes Q(s, a), not V(s).
"""

from dataclasses import replace

import torch
from torch import Tensor

from offsweep.algorithms import divergence, episodes, gaussian
from offsweep.algorithms.learner import Batch, Hyperparameters, Learner, Metrics, State, Task
from offsweep.algorithms.networks import act, get_first_critic, value
from offsweep.algorithms.optim import polyak_average, trainable


def build_abm_learner(task: Task) -> Learner:
    """Extend the divergence learner with a trained prior, and with each row's n-step return.

    The n-step return sums the discounted rewards from the row to the end of its segment. The state
    entry `imitator` is the network that Adam trains by BC, and `prior` is its Polyak average.
    """
    data, gamma = task.data, task.settings["gamma"]
    segment_ends = episodes.get_segment_ends(task.ends, task.settings["stretch"])
    last_rows = episodes.get_last_rows(segment_ends)
    remaining_steps = last_rows + 1 - torch.arange(len(segment_ends))
    n_step_columns = {
        "n_step_return": episodes.compute_discounted_sum(data["reward"], gamma, segment_ends),
        "bootstrap_discount": gamma**remaining_steps * (1 - data["terminal"][last_rows]),
        "bootstrap_obs": data["next_obs"][last_rows],
    }
    learner = divergence.build_divergence_learner(task)
    return replace(
        learner,
        state=learner.state | trainable("imitator", learner.state["prior"]),
        data=data | n_step_columns,
        schedule=[*learner.schedule, (task.settings["target_every"], update_prior)],
    )


def update_prior(
    state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
) -> tuple[State, Metrics]:
    """Fit `imitator` to the actions whose n-step advantage under π is non-negative."""
    obs = torch.cat([batch["obs"], batch["bootstrap_obs"]])
    policy_q = value(get_first_critic(state["critic"]), obs, act(state["actor"], obs))
    current_value, bootstrap_value = policy_q.chunk(2)
    n_step_target = batch["n_step_return"] + batch["bootstrap_discount"] * bootstrap_value
    batch = batch | {"weight": (n_step_target >= current_value).float()}
    changes, metrics = gaussian.update_weighted_bc(state, batch, noise, hyper, name="imitator")
    # The actor is constrained to an average of `imitator`, because the noise of Adam's updates
    # alone can make KL(actor ‖ imitator) exceed the constraint's limit, `epsilon`.
    prior = polyak_average(state["prior"], changes["imitator"], hyper["tau"])
    return changes | {"prior": prior}, metrics
