"""AWR (Peng, Kumar, Zhang and Levine, 2019): advantage-weighted behaviour cloning.

The weights exp(A / temperature) solve a KL constraint to the behaviour policy in closed form.
"""

from functools import partial

from offsweep.algorithms import episodes, gaussian, losses
from offsweep.algorithms.learner import Learner, Task
from offsweep.algorithms.networks import compute_state_value


def build_actor_learner(task: Task) -> Learner:
    """Weight BC by exp(A / temperature), with the advantage A = λ-return − V.

    As in the authors' code, A is standardised over the dataset.
    """
    data, settings = task.data, task.settings
    # The parent stage and its V network are both named `value`.
    compute_values = partial(
        task.compute_column, compute_state_value, task.parents["value"]["value"]
    )
    next_value = compute_values("next_obs")
    target = losses.compute_bellman_target(data, next_value, settings["gamma"])
    td_errors = target - compute_values("obs")
    # λ-return − V is the (γλ)-discounted sum of the TD errors up to the end of the episode.
    advantage = episodes.compute_discounted_sum(
        td_errors, settings["gamma"] * settings["td_lambda"], task.ends
    )
    advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-5)
    weights = (advantage / settings["temperature"]).exp().clamp_max(settings["max_weight"])
    return gaussian.build_weighted_bc_learner(task, weights)
