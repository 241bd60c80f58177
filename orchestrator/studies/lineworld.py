"""A distribution (KL) constraint can fail where a support constraint succeeds.

An agent gets reward 1 for reaching the goal at the right end of a line. The behaviour policy
mostly steps left, and never takes a third, out-of-distribution (OOD) action, which terminates the
episode with no reward. The MDP is tabular, and is solved by value iteration.
"""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.special import logsumexp, softmax

from offsweep.reporting.figures.style import Palette, create_panels, plot_band
from offsweep.studies.result import Study, format_mean_and_sem

StateActionTable = NDArray[np.float64]
"""Shape (STATE_COUNT, 3). The actions are left, right and the OOD action."""

STATE_COUNT, START_STATE, MAX_EPISODE_STEPS, GAMMA = 12, 4, 30, 0.95
BEHAVIOUR_PROBABILITIES, VISITS_PER_STATE = np.array([0.9, 0.1, 0.0]), 200
VALUE_ITERATION_COUNT = 300
SUPPORT_THRESHOLD = 0.02  # the minimum BC probability of an action in the support
KL_WEIGHTS = np.logspace(-3, 0, 13)
EXAMPLE_WEIGHT_INDEX = 8
# The maximum of the critic's Q for the OOD action, whose true Q is 0, by the label in the `critic`
# column. `unlogged` means absent from the dataset.
MAX_OOD_ERRORS = {"unlogged value known": 0.0, "unlogged value guessed": 1.5}
CRITIC_HEADINGS = dict(zip(MAX_OOD_ERRORS, ["Exact OOD value", "Random OOD value"], strict=True))
BEHAVIOUR = "behaviour policy"


def compute_q(
    values: NDArray[np.float64], ood_q: NDArray[np.float64], gamma: float
) -> StateActionTable:
    """Apply one Bellman backup to the state `values`. The OOD action's Q is fixed at `ood_q`."""
    left_q = gamma * np.r_[values[0], values[:-1]]
    right_q = np.r_[gamma * values[1:], 1]  # stepping right from the last state reaches the goal
    return np.column_stack([left_q, right_q, ood_q])


def solve_with_kl_penalty(
    bc_policy: StateActionTable, ood_q: NDArray[np.float64], weight: float
) -> StateActionTable:
    """Return the optimal policy for a per-step penalty of `weight` · KL(π ‖ `bc_policy`)."""
    values = np.zeros(STATE_COUNT)
    for _ in range(VALUE_ITERATION_COUNT):
        logits = np.log(bc_policy) + compute_q(values, ood_q, GAMMA) / weight
        values = weight * logsumexp(logits, axis=1)
    return np.asarray(softmax(logits, axis=1))


def solve_with_support_constraint(
    bc_policy: StateActionTable, ood_q: NDArray[np.float64]
) -> StateActionTable:
    """Return the optimal deterministic policy within the support of `bc_policy`."""
    values = np.zeros(STATE_COUNT)
    for _ in range(VALUE_ITERATION_COUNT):
        q = np.where(bc_policy >= SUPPORT_THRESHOLD, compute_q(values, ood_q, GAMMA), -np.inf)
        values = q.max(1)
    return np.eye(3)[q.argmax(1)]  # type: ignore[no-any-return]


def compute_success_probability(policy: StateActionTable) -> float:
    """Return the true probability of reaching the goal within `MAX_EPISODE_STEPS`."""
    probabilities = np.zeros(STATE_COUNT)
    ood_q = np.zeros(STATE_COUNT)
    for _ in range(MAX_EPISODE_STEPS):
        probabilities = (policy * compute_q(probabilities, ood_q, gamma=1)).sum(1)
    return float(probabilities[START_STATE])


def run_study(seed_count: int) -> Study:
    plotted_policies = {BEHAVIOUR: np.tile(BEHAVIOUR_PROBABILITIES, (STATE_COUNT, 1))}
    rows = []
    for seed in range(seed_count):
        rng = np.random.default_rng(seed)
        action_counts = rng.multinomial(VISITS_PER_STATE, BEHAVIOUR_PROBABILITIES, STATE_COUNT)
        # Add-one smoothing: like any fitted model, this gives unseen actions some probability.
        bc_policy = (action_counts + 1) / (VISITS_PER_STATE + 3)
        unit_errors = rng.random(STATE_COUNT)
        for critic, max_error in MAX_OOD_ERRORS.items():
            ood_q = max_error * unit_errors
            kl_policies = [solve_with_kl_penalty(bc_policy, ood_q, weight) for weight in KL_WEIGHTS]
            for weight, policy in zip(KL_WEIGHTS, kl_policies, strict=True):
                rows.append((critic, "KL", weight, seed, compute_success_probability(policy)))
            support_policy = solve_with_support_constraint(bc_policy, ood_q)
            support_success = compute_success_probability(support_policy)
            rows.append((critic, "support", np.nan, seed, support_success))
            # The figure shows the first iteration's policies: seed 0, with the exact OOD value.
            plotted_policies.setdefault("KL", kl_policies[EXAMPLE_WEIGHT_INDEX])
            plotted_policies.setdefault("support", support_policy)
    runs = pd.DataFrame(rows, columns=["critic", "constraint", "weight", "seed", "success"])

    groups = runs.groupby(["constraint", "weight", "critic"], dropna=False, sort=False)["success"]
    cells = groups.agg(format_mean_and_sem, ".2f").unstack(sort=False).reset_index()
    cells["weight"] = cells["weight"].map(lambda weight: f"{weight:.2g}", "ignore").fillna("")
    headings = {"constraint": "Constraint", "weight": "KL weight", **CRITIC_HEADINGS}
    table = cells.rename(columns=headings).rename_axis(columns=None)
    behaviour_success = compute_success_probability(plotted_policies[BEHAVIOUR])
    findings = _describe_findings(groups.mean(), behaviour_success)
    return Study(findings, table, runs, _draw_figure(runs, plotted_policies, behaviour_success))


def _describe_findings(mean_success: pd.Series, behaviour_success: float) -> list[str]:
    """`mean_success` is indexed by (constraint, weight, critic)."""
    kl_success = mean_success["KL"].unstack()
    with_exact_q, with_random_q = (kl_success[critic] for critic in MAX_OOD_ERRORS)
    return [
        f"The behaviour policy reaches the goal with probability {behaviour_success:.0e}. Under a "
        f"support constraint, the optimal policy succeeds in {mean_success['support'].min():.0%} "
        "of episodes, whatever the critic's value for the out-of-distribution (OOD) action.",
        f"With a KL weight of {KL_WEIGHTS[EXAMPLE_WEIGHT_INDEX]:.2g}, the policy mostly steps left "
        f"like the behaviour policy, and succeeds in "
        f"{with_exact_q.iloc[EXAMPLE_WEIGHT_INDEX]:.0%} of episodes. A smaller weight reaches "
        f"{with_exact_q.max():.0%} if the OOD action's value is exact. If that value is random, "
        f"the best of {len(KL_WEIGHTS)} weights reaches {with_random_q.max():.0%}.",
    ]


def _draw_figure(
    runs: pd.DataFrame, policies: dict[str, StateActionTable], behaviour_success: float
) -> Figure:
    figure, (policy_ax, *success_axes) = create_panels(3)
    labels = list(policies)
    palette = Palette(labels)
    marker_style: dict[str, Any] = {"marker": "o", "markersize": 2.5}
    for label, policy in policies.items():
        line_style = palette.get_line_kwargs(label) | marker_style
        policy_ax.plot(policy[:, 1], **line_style)
    policy_ax.set_xticks(range(0, STATE_COUNT, 2))
    policy_ax.set(
        title=f"Policies (KL weight {KL_WEIGHTS[EXAMPLE_WEIGHT_INDEX]:.2g})",
        xlabel=f"State (start: {START_STATE})",
        ylabel="Probability of stepping right",
    )
    kl_style = palette.get_line_kwargs("KL") | marker_style
    for ax, (critic, group) in zip(success_axes, runs.groupby("critic", sort=False), strict=True):
        success = group.groupby("weight")["success"]
        plot_band(
            ax,
            success.mean().index,
            success.mean(),
            success.min(),
            success.max(),
            zorder=3,
            **kl_style,
        )
        support_success = group.loc[group["constraint"] == "support", "success"].mean()
        ax.axhline(support_success, **palette.get_line_kwargs("support"))
        ax.axhline(behaviour_success, **palette.get_line_kwargs(BEHAVIOUR))
        ax.set(title=CRITIC_HEADINGS[critic], xscale="log", xlabel="KL weight", ylim=(-0.05, 1.05))
        ax.set(ylabel="Success probability")
        ax.set_xticks(KL_WEIGHTS[::4], [f"{weight:g}" for weight in KL_WEIGHTS[::4]])
        ax.minorticks_off()
    palette.add_legend(figure, labels)
    return figure
