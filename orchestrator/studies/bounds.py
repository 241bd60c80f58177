"""The paper's section 7: the dataset's covering radius bounds a smooth critic's errors."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from offsweep.reporting.figures.style import Palette, add_legend, create_panels, plot_band
from offsweep.studies import bandit_domain
from offsweep.studies.critic_fitting import FittedCritics, fit_critics
from offsweep.studies.fourier import FourierSeries
from offsweep.studies.result import Study

POLICY_PERIODS = 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16
TRAINING_POINT_COUNT, GRID_SIZE = 1000, 161
CRITIC_BANDWIDTH, LOSS_THRESHOLD, MAX_STEPS = 3, 1e-4, 1500
RELU, FOURIER = "ReLU", "Fourier"  # the labels in the `critic` column
QUANTITY_SYMBOLS = {"value": "Q", "slope": "∇ₐQ"}  # by column prefix, as in `slope_error`


def run_study(seed_count: int) -> Study:
    # Every seed has the same reward function, and its own initial critics.
    reward = FourierSeries.sample_random(bandwidth=1, seed_count=1, rms=0.5, base_seed=0)
    initial_series = FourierSeries.sample_random(CRITIC_BANDWIDTH, seed_count, rms=0.5, base_seed=1)
    frames = []
    for period in POLICY_PERIODS:
        data = bandit_domain.apply_sine_policy(
            np.linspace(0, 1, TRAINING_POINT_COUNT), amplitude=1, period=period
        )
        rewards = reward.compute_values(data)
        critics: dict[str, FittedCritics | FourierSeries] = {
            RELU: fit_critics(
                data, rewards[0], seed_count, loss_threshold=LOSS_THRESHOLD, max_steps=MAX_STEPS
            ),
            FOURIER: initial_series.fit_least_squares(data, rewards),
        }
        for critic_name, critic in critics.items():
            bandwidth = CRITIC_BANDWIDTH if critic_name == FOURIER else np.nan
            errors = measure_errors(reward, critic, data, bandwidth)
            frames.append(pd.DataFrame({"critic": critic_name, "period": period, **errors}))
    runs = pd.concat(frames, ignore_index=True)
    return Study(_describe_findings(runs), _build_table(runs), runs, _draw_figure(runs))


def measure_errors(
    reward: FourierSeries,
    critic: FittedCritics | FourierSeries,
    data: bandit_domain.Points,
    bandwidth: float,
) -> pd.DataFrame:
    """Return each seed's maximum errors in Q and ∇ₐQ, and their bounds.

    The paper's bounds assume infinite data and zero training error. Here the covering radius η is
    measured to the training points, and the maximum training error ε is added: 2ηL + ε for Q, and
    4πW (2ηL + ε) for ∇ₐQ. With ε = 0 these are the paper's 2ηL and 8πWηL.

    L is the larger of the reward's and the critic's Lipschitz constants. W is `bandwidth`, which is
    NaN for a critic that is not bandlimited, so that ∇ₐQ has no bound. The column `residual` is ε,
    and the columns `slope_*` are for ∇ₐQ.
    """
    grid = bandit_domain.make_grid(GRID_SIZE)
    true_values, true_gradients = reward.compute_values(grid), reward.compute_gradients(grid)
    values, gradients = critic.compute_values(grid), critic.compute_gradients(grid)
    eta = bandit_domain.compute_nearest_distances(grid, data).max()
    lipschitz = np.maximum(
        np.linalg.norm(true_gradients, axis=2).max(1), np.linalg.norm(gradients, axis=2).max(1)
    )
    residual = np.abs(critic.compute_values(data) - reward.compute_values(data)).max(1)
    value_bound = 2 * eta * lipschitz + residual
    return pd.DataFrame(
        {
            "seed": np.arange(len(values)),
            "eta": eta,
            "lipschitz": lipschitz,
            "residual": residual,
            "value_error": np.abs(values - true_values).max(1),
            "value_bound": value_bound,
            "slope_error": np.abs(gradients - true_gradients)[..., 1].max(1),
            "slope_bound": 4 * np.pi * bandwidth * value_bound,
        }
    )


def _build_table(runs: pd.DataFrame) -> pd.DataFrame:
    means = runs.groupby(["critic", "period"], sort=False).mean().drop(columns="seed")
    cells = means.map(lambda mean: "none" if np.isnan(mean) else f"{mean:.3g}").reset_index()
    cells["period"] = [f"1/{1 / period:g}" for period in cells["period"]]
    headings = ["Critic", "Period", "η", "L", "ε", "Q error", "Q bound", "∇ₐQ error", "∇ₐQ bound"]
    return cells.sort_values("critic", kind="stable").set_axis(headings, axis=1)


def _describe_findings(runs: pd.DataFrame) -> list[str]:
    findings = []
    for quantity, symbol in QUANTITY_SYMBOLS.items():
        ratios = (runs[f"{quantity}_error"] / runs[f"{quantity}_bound"]).dropna()
        findings.append(
            f"The maximum error in {symbol} is within its bound in {(ratios <= 1).sum()} of "
            f"{len(ratios)} fits to which the bound applies, and reaches {ratios.max():.1%} of "
            "the bound."
        )
    min_period = POLICY_PERIODS[-1]
    for critic_name, group in runs.groupby("critic", sort=False):
        errors = group.groupby("period")["slope_error"].mean()
        findings.append(
            f"As the policy's period goes from 1 to 1/{1 / min_period:g}, the {critic_name} "
            f"critic's maximum error in ∇ₐQ goes from {errors[1]:.2g} to {errors[min_period]:.2g}."
        )
    return findings


def _draw_figure(runs: pd.DataFrame) -> Figure:
    figure, axes = create_panels(2, height=2.3)
    colours = Palette([RELU, FOURIER]).colours
    for ax, (quantity, symbol) in zip(axes, QUANTITY_SYMBOLS.items(), strict=True):
        for critic_name, group in runs.groupby("critic"):
            by_period = group.groupby("period")
            eta = by_period["eta"].mean()
            error = by_period[f"{quantity}_error"].agg(["median", "min", "max"]).set_axis(eta)
            colour = colours[critic_name]
            line_style = {"color": colour, "marker": "o", "markersize": 3}
            plot_band(ax, error.index, error["median"], error["min"], error["max"], **line_style)
            ax.plot(eta, by_period[f"{quantity}_bound"].median(), "--", color=colour)
        ax.set(xscale="log", xlabel="Covering radius η", ylabel=f"Maximum error in {symbol}")
        # An exact fit has only rounding error, which would add many decades to a log axis.
        ax.set_yscale("symlog", linthresh=0.01, linscale=0.5)
        ax.set_ylim(bottom=-0.002)
        ax.set_xticks(eta, [f"{radius:.2f}" for radius in eta])
        ax.yaxis.set_major_formatter("{x:g}")
        ax.minorticks_off()
    handles = {f"{name} critic": Line2D([], [], color=colour) for name, colour in colours.items()}
    handles["error bound"] = Line2D([], [], color="grey", linestyle="dashed")
    add_legend(figure, handles)
    return figure
