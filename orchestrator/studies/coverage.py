"""The paper's Figure 1: no amount of deterministic data covers the state-action space."""

from itertools import product

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from offsweep.reporting.figures.style import PAGE_WIDTH, Palette
from offsweep.studies import bandit_domain
from offsweep.studies.result import Study, format_mean_and_sem

PLOTTED_SAMPLE_COUNTS, MAX_SAMPLE_COUNT = (25, 50, 100), 10_000
POLICY_AMPLITUDE, NOISE_STD = 0.6, 0.5
COVERED_DISTANCE = 0.1  # a point this close to a sample counts as covered
GRID_SIZE = 101
POLICIES = "deterministic", "stochastic"


def sample_dataset(policy: str, sample_count: int, seed: int) -> bandit_domain.Points:
    """Sample (state, action) points from `policy`, one of `POLICIES`.

    For one `seed`, both policies get the same states, and a smaller dataset is a prefix of a
    larger one.
    """
    state_rng, noise_rng = np.random.default_rng(seed).spawn(2)
    points = bandit_domain.apply_sine_policy(state_rng.random(sample_count), POLICY_AMPLITUDE)
    if policy == "stochastic":
        noise = NOISE_STD * noise_rng.standard_normal(sample_count)
        points[:, 1] = (points[:, 1] + noise).clip(-1, 1)
    return points


def run_study(seed_count: int) -> Study:
    grid = bandit_domain.make_grid(GRID_SIZE)
    sample_counts = [*PLOTTED_SAMPLE_COUNTS, MAX_SAMPLE_COUNT]
    rows = []
    for policy, sample_count, seed in product(POLICIES, sample_counts, range(seed_count)):
        samples = sample_dataset(policy, sample_count, seed)
        distances = bandit_domain.compute_nearest_distances(grid, samples)
        covered_fraction = (distances <= COVERED_DISTANCE).mean()
        rows.append((policy, sample_count, seed, distances.max(), covered_fraction))
    runs = pd.DataFrame(rows, columns=["policy", "samples", "seed", "eta", "covered"])
    return Study(_describe_findings(runs), _build_table(runs), runs, _draw_samples())


def _build_table(runs: pd.DataFrame) -> pd.DataFrame:
    coverage_heading = f"Fraction within {COVERED_DISTANCE} of a sample"
    return pd.DataFrame(
        {
            "Policy": policy,
            "Samples": f"{sample_count:,}",
            "Covering radius η": format_mean_and_sem(group["eta"], ".3f"),
            coverage_heading: format_mean_and_sem(group["covered"], ".3f"),
        }
        for (policy, sample_count), group in runs.groupby(["policy", "samples"])
    )


def _describe_findings(runs: pd.DataFrame) -> list[str]:
    means = runs.groupby(["policy", "samples"]).mean()
    initial_count = PLOTTED_SAMPLE_COUNTS[-1]
    findings = []
    for policy in POLICIES:
        initial, final = means.loc[policy, initial_count], means.loc[policy, MAX_SAMPLE_COUNT]
        findings.append(
            f"From {initial_count} to {MAX_SAMPLE_COUNT:,} samples of the {policy} policy, the "
            f"covering radius goes from {initial['eta']:.2f} to {final['eta']:.2f}, and the "
            f"fraction of the state-action space within {COVERED_DISTANCE} of a sample from "
            f"{initial['covered']:.0%} to {final['covered']:.0%}."
        )
    return findings


def _draw_samples() -> Figure:
    figure = Figure((PAGE_WIDTH, 3.4), layout="constrained")
    colours = Palette(POLICIES).colours
    axes = figure.subplots(len(POLICIES), len(PLOTTED_SAMPLE_COUNTS)).flat
    conditions = product(POLICIES, PLOTTED_SAMPLE_COUNTS)
    for ax, (policy, sample_count) in zip(axes, conditions, strict=True):
        states, actions = sample_dataset(policy, sample_count, seed=0).T
        ax.scatter(states, actions, s=7, color=colours[policy], clip_on=False)
        ax.set_title(f"{policy.capitalize()}, {sample_count} samples")
        bandit_domain.format_axes(ax)
    return figure
