"""The paper's section 5.2: a linear critic with zero training error can have a wrong-signed ∇ₐQ.

The state is in R¹⁰, the policy is aᵢ = sᵢ for i = 1 to 9, and the true Q is Σ aᵢ + s₁₀. The data
determines only the sum of the weights on aᵢ and sᵢ, and gradient descent never changes the
difference between these two weights.
"""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray

from offsweep.reporting.figures.style import Palette, create_panels, plot_band
from offsweep.studies.result import Study, format_mean_and_sem

STATE_DIM, ACTION_DIM = 10, 9
SAMPLE_COUNT, INITIALISATIONS_PER_SCALE = 1000, 100
DEFAULT_SCALE = 1 / np.sqrt(STATE_DIM + ACTION_DIM)  # PyTorch samples weights from U(±scale)
RELATIVE_SCALES = 1, 2, 3, 4, 6, 8, 16  # multiples of DEFAULT_SCALE
BETAS = 0.0, 0.1  # coefficients of the gradient penalty
LEARNING_RATE, STEP_COUNT = 0.2, 20_000
# A weight has the wrong sign only below −SIGN_TOLERANCE. The penalty's gradient has constant norm,
# so a weight that the penalty drives to zero keeps oscillating around zero.
SIGN_TOLERANCE = 0.005


def run_gradient_descent(
    initial_weights: NDArray[np.float64], states: NDArray[np.float64], beta: float
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Train one critic per row of `initial_weights`, and return the final weights and each MSE."""
    inputs = np.hstack([states, states[:, :ACTION_DIM]])
    true_weights = np.r_[np.zeros(ACTION_DIM), np.ones(1 + ACTION_DIM)]  # 1 on s₁₀ and each aᵢ
    gram = inputs.T @ inputs / len(inputs)
    state_columns, action_columns = slice(STATE_DIM), slice(STATE_DIM, None)
    penalised_columns = (state_columns, action_columns) if beta else ()
    step_count = STEP_COUNT if beta else STEP_COUNT // 100  # the unpenalised loss converges sooner
    weights = initial_weights.copy()
    for _ in range(step_count):
        loss_gradient = 2 * (weights - true_weights) @ gram
        for columns in penalised_columns:
            block = weights[:, columns]  # a linear critic's weights are its input gradient
            norms = np.sqrt(np.einsum("ij,ij->i", block, block))[:, None]
            loss_gradient[:, columns] += beta / block.shape[1] * block / np.maximum(norms, 1e-12)
        weights -= LEARNING_RATE * loss_gradient
    return weights, np.square((weights - true_weights) @ inputs.T).mean(1)


def run_study(seed_count: int) -> Study:
    scales = np.repeat(RELATIVE_SCALES, INITIALISATIONS_PER_SCALE)
    frames = []
    for seed in range(seed_count):
        rng = np.random.default_rng(seed)
        states = rng.standard_normal((SAMPLE_COUNT, STATE_DIM))
        unit_weights = rng.uniform(-1, 1, (len(scales), STATE_DIM + ACTION_DIM))
        initial_weights = unit_weights * DEFAULT_SCALE * scales[:, None]
        for beta in BETAS:
            weights, losses = run_gradient_descent(initial_weights, states, beta)
            action_gradients = weights[:, STATE_DIM:]  # the true value is 1 in every coordinate
            metrics = {
                "loss": losses,
                "wrong_sign": (action_gradients < -SIGN_TOLERANCE).any(1),
                "slope": action_gradients.mean(1),
            }
            frames.append(pd.DataFrame({"beta": beta, "scale": scales, "seed": seed, **metrics}))
    runs = pd.concat(frames).groupby(["beta", "scale", "seed"], as_index=False).mean()
    return Study(_describe_findings(runs, seed_count), _build_table(runs), runs, _draw_figure(runs))


def _build_table(runs: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "β": f"{beta:g}",
            "Initial scale": f"{scale} × default",
            "Training MSE": f"{group['loss'].mean():.0e}",
            "Fraction with a wrong sign": format_mean_and_sem(group["wrong_sign"], ".3f"),
            "Mean ∇ₐQ (true value: 1)": format_mean_and_sem(group["slope"], ".3f"),
        }
        for (beta, scale), group in runs.groupby(["beta", "scale"])
    )


def _describe_findings(runs: pd.DataFrame, seed_count: int) -> list[str]:
    means = runs.groupby(["beta", "scale"]).mean()
    unpenalised, penalised = (means.loc[beta] for beta in BETAS)
    # Each column is indexed by relative scale, so [1] is the default scale. `slope` is ∇ₐQ.
    wrong_sign = unpenalised["wrong_sign"]
    return [
        f"Gradient descent fits the data at every initial scale, to an MSE of at most "
        f"{unpenalised['loss'].max():.0e}. At PyTorch's default scale, ∇ₐQ is "
        f"{unpenalised['slope'][1]:.2f} on average, while the true value is 1.",
        f"Some coordinate has the wrong sign in {wrong_sign[1]:.0%} of "
        f"{seed_count * INITIALISATIONS_PER_SCALE:,} initialisations at that scale, "
        f"{wrong_sign[4]:.0%} at 4 times it, and {wrong_sign[16]:.0%} at 16 times.",
        f"With a gradient penalty of β = {BETAS[1]}, ∇ₐQ is {penalised['slope'][1]:.3f} on average "
        f"at the default scale, and {penalised['slope'][16]:.3f} at 16 times it.",
    ]


def _draw_figure(runs: pd.DataFrame) -> Figure:
    figure, axes = create_panels(2)
    labels = [f"β = {beta:g}" for beta in BETAS]
    palette = Palette(labels)
    y_labels = {"wrong_sign": "Fraction with a wrong sign in ∇ₐQ", "slope": "Mean ∇ₐQ"}
    for ax, (column, y_label) in zip(axes, y_labels.items(), strict=True):
        for label, (_, group) in zip(labels, runs.groupby("beta"), strict=True):
            values = group.groupby("scale")[column]
            line_style: dict[str, Any] = palette.get_line_kwargs(label) | {
                "marker": "o",
                "markersize": 3,
            }
            mean = values.mean()
            plot_band(ax, mean.index, mean, values.min(), values.max(), **line_style)
        ax.set(xscale="log", xlabel="Initial scale, relative to PyTorch's default", ylabel=y_label)
        ax.set_xticks(RELATIVE_SCALES, map(str, RELATIVE_SCALES))
        ax.minorticks_off()
    axes[1].axhline(1, color="grey", linestyle="dotted")
    axes[1].annotate("true value", (1, 1), (0, -9), textcoords="offset points", color="grey")
    palette.add_legend(figure, labels)
    return figure
