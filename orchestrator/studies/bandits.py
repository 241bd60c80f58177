"""The paper's Figure 3 and Table 1: critics with equal training loss differ off-policy."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray

from offsweep.reporting.figures.style import PAGE_WIDTH
from offsweep.studies import bandit_domain
from offsweep.studies.bandit_domain import Points
from offsweep.studies.critic_fitting import FittedCritics, fit_critics
from offsweep.studies.result import Study, format_mean_and_sem

RewardFunction = Callable[[Points], NDArray[np.floating]]

TRAINING_POINT_COUNT, POLICY_AMPLITUDE = 100, 0.6
LOSS_THRESHOLD, MAX_STEPS = 1e-3, 6000
NEAR_DISTANCE, FAR_DISTANCE = 0.1, 0.5  # from the behaviour policy's action
GRID_SIZE = 101
FINITE_DIFFERENCE_STEP = 1e-5


def _compute_radius(points: Points, state: float = 0.5, action: float = 0) -> NDArray[np.floating]:
    """Return the distance to (`state`, `action`), with the state difference doubled.

    The action's range is twice the state's, so this gives both coordinates the same scale.
    """
    return np.hypot(2 * (points[:, 0] - state), points[:, 1] - action)  # type: ignore[no-any-return]


def _compute_pits_reward(points: Points) -> NDArray[np.floating]:
    """Return a sum of four negative Gaussians, two of which are centred on the behaviour policy."""
    radii = [
        _compute_radius(points, state, action)
        for state in (0.25, 0.75)
        for action in (-POLICY_AMPLITUDE, POLICY_AMPLITUDE)
    ]
    return -np.exp(-np.square(radii) / 0.08).sum(0)  # type: ignore[no-any-return]


REWARD_FUNCTIONS: dict[str, RewardFunction] = {
    "quadratic": lambda points: -(_compute_radius(points) ** 2) / 2,
    "ring": lambda points: np.exp(-((_compute_radius(points) - 0.6) ** 2) / 0.08),
    "four pits": _compute_pits_reward,
}
# The arguments of `fit_critics`, by the label in the `critic` column. A `blind` critic ignores the
# action, and β is the weight of the gradient penalty.
CRITIC_OPTIONS: dict[str, dict[str, Any]] = {
    "ordinary": {},
    "blind": {"zero_action_weights": True},
    "β = 0.01": {"beta": 0.01},
    "β = 0.1": {"beta": 0.1},
}
# The paper's Table 1: MSE on, near and far from the policy, for the paper's own reward functions.
PAPER_ERRORS = {
    "quadratic": (0.0010, 0.0015, 0.0081),
    "ring": (0.0008, 0.0012, 0.0062),
    "four pits": (0.0009, 0.0010, 0.1564),
}
REGION_HEADINGS = {"on": "MSE on policy", "near": "MSE near policy", "far": "MSE far from policy"}


def run_study(seed_count: int) -> Study:
    data = bandit_domain.apply_sine_policy(
        np.linspace(0, 1, TRAINING_POINT_COUNT), POLICY_AMPLITUDE
    )
    fitted_critics = {
        (reward_name, critic_name): fit_critics(
            data,
            reward(data),
            seed_count,
            loss_threshold=LOSS_THRESHOLD,
            max_steps=MAX_STEPS,
            **options,
        )
        for reward_name, reward in REWARD_FUNCTIONS.items()
        for critic_name, options in CRITIC_OPTIONS.items()
    }
    frames = []
    for (reward_name, critic_name), critics in fitted_critics.items():
        errors = measure_errors(REWARD_FUNCTIONS[reward_name], critics)
        frames.append(pd.DataFrame({"reward": reward_name, "critic": critic_name, **errors}))
    runs = pd.concat(frames, ignore_index=True)
    figure = _draw_figure(data, fitted_critics)
    return Study(_describe_findings(runs), _build_table(runs), runs, figure)


def measure_errors(reward: RewardFunction, critics: FittedCritics) -> pd.DataFrame:
    """Return one row per seed, with its `steps` to the loss threshold and its MSE in each region.

    ∇ₐQ at the on-policy points is treated as one vector. `cosine` is its cosine similarity with
    the true gradient, and `size` is the ratio of its norm to the true gradient's.
    """
    on_policy = bandit_domain.apply_sine_policy(np.linspace(0, 1, 1000), POLICY_AMPLITUDE)
    grid = bandit_domain.make_grid(GRID_SIZE)
    policy_actions = bandit_domain.apply_sine_policy(grid[:, 0], POLICY_AMPLITUDE)[:, 1]
    action_distances = np.abs(grid[:, 1] - policy_actions)
    regions = {
        "on": on_policy,
        "near": grid[action_distances <= NEAR_DISTANCE],
        "far": grid[action_distances > FAR_DISTANCE],
    }
    errors = {
        region: np.square(critics.compute_values(points) - reward(points)).mean(1)
        for region, points in regions.items()
    }
    perturbation = np.array([0, FINITE_DIFFERENCE_STEP])
    reward_change = reward(on_policy + perturbation) - reward(on_policy - perturbation)
    true_gradient = reward_change / (2 * FINITE_DIFFERENCE_STEP)
    action_gradients = critics.compute_gradients(on_policy)[..., 1]
    norm_ratios = np.linalg.norm(action_gradients, axis=1) / np.linalg.norm(true_gradient)
    norm_products = norm_ratios * (true_gradient @ true_gradient)  # ‖∇ₐQ‖ · ‖true gradient‖
    return pd.DataFrame(
        {
            "seed": np.arange(len(action_gradients)),
            "steps": critics.steps_to_threshold,
            **errors,
            "cosine": action_gradients @ true_gradient / np.maximum(norm_products, 1e-30),
            "size": norm_ratios,
        }
    )


def _build_table(runs: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for reward_name, reward_runs in runs.groupby("reward", sort=False):
        paper_errors = [f"{error:.4f}" for error in PAPER_ERRORS[reward_name]]
        rows.append([reward_name, "the paper's", *paper_errors, "", "", ""])
        for critic_name, group in reward_runs.groupby("critic", sort=False):
            steps = format_mean_and_sem(group["steps"], ",.0f")
            below_threshold_count = group["steps"].count()
            if 0 < below_threshold_count < len(group):
                steps += f" ({below_threshold_count} of {len(group)})"
            errors = [format_mean_and_sem(group[region], ".4f") for region in REGION_HEADINGS]
            cosine = format_mean_and_sem(group["cosine"], ".2f")
            norm_ratio = format_mean_and_sem(group["size"], ".2f")
            rows.append([reward_name, critic_name, *errors, steps, cosine, norm_ratio])
    headings = ["Reward", "Critic", *REGION_HEADINGS.values(), f"Steps to loss {LOSS_THRESHOLD}"]
    return pd.DataFrame(rows, columns=[*headings, "∇ₐQ cosine similarity", "∇ₐQ relative norm"])


def _describe_findings(runs: pd.DataFrame) -> list[str]:
    findings = []
    for reward_name, reward_runs in runs.groupby("reward", sort=False):
        means = reward_runs.groupby("critic").mean(numeric_only=True)
        ordinary = means.loc["ordinary"]
        steps = reward_runs.pivot(index="seed", columns="critic", values="steps")
        step_ratios = (steps["ordinary"] / steps["blind"]).dropna()
        step_comparison = ""
        if len(step_ratios):
            step_comparison = (
                f", and the ordinary critic takes {step_ratios.median():.0%} as many steps"
            )
        penalised_cosines = ", ".join(
            f"{means.loc[critic_name, 'cosine']:.2f} with {critic_name}"
            for critic_name, options in CRITIC_OPTIONS.items()
            if "beta" in options
        )
        findings.append(
            f"{reward_name.capitalize()}: the state-only (blind) critic reaches a loss of "
            f"{LOSS_THRESHOLD} on {steps['blind'].count()} of {len(steps)} seeds{step_comparison}. "
            f"The ordinary critic's MSE is {ordinary['near']:.4f} near the behaviour policy and "
            f"{ordinary['far']:.4f} far from it. The cosine similarity of its ∇ₐQ to the true "
            f"gradient is {ordinary['cosine']:.2f}, against {penalised_cosines}."
        )
    return findings


def _draw_figure(data: Points, fitted_critics: Mapping[tuple[str, str], FittedCritics]) -> Figure:
    """Draw one row per reward function: the true reward, then seed 0 of each critic."""
    figure = Figure((PAGE_WIDTH, 3.9), layout="constrained")
    axes = figure.subplots(len(REWARD_FUNCTIONS), 1 + len(CRITIC_OPTIONS))
    grid = bandit_domain.make_grid(GRID_SIZE)
    for row_index, (reward_name, reward) in enumerate(REWARD_FUNCTIONS.items()):
        true_values = reward(grid)
        heatmaps = {"Reward": true_values}
        for critic_name in CRITIC_OPTIONS:
            critics = fitted_critics[reward_name, critic_name]
            heatmaps[f"Critic: {critic_name}"] = critics.compute_values(grid)[0]
        for ax, (title, values) in zip(axes[row_index], heatmaps.items(), strict=True):
            image = ax.imshow(
                values.reshape(GRID_SIZE, GRID_SIZE),
                origin="lower",
                aspect="auto",
                vmin=true_values.min(),
                vmax=true_values.max(),
                extent=bandit_domain.EXTENT,
            )
            ax.plot(*data.T, color="black")
            ax.set_title(title if row_index == 0 else "")
            bandit_domain.format_axes(ax)
        figure.colorbar(
            image, ax=axes[row_index], label=reward_name.capitalize(), pad=0.01, aspect=12
        )
    return figure
