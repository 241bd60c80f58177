"""Distribution shift: without a policy constraint, Q diverges while the return falls.

This compares TD3 on Hopper datasets of three sizes with TD3+BC on the largest. Each actor starts
from its dataset's BC policy. Small networks and a large target update rate τ keep the run time to
a few minutes. An algorithm's runs are the members of one `Population`, which trains them as a
vectorised batch.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import product

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from offsweep.algorithms.optim import with_target
from offsweep.algorithms.population import Population
from offsweep.algorithms.registry import BC, TD3BC
from offsweep.algorithms.sampling import HostSampler
from offsweep.algorithms.trainer import Trainer
from offsweep.core import hardware
from offsweep.data.sources import resolve_source
from offsweep.policy import Policy
from offsweep.reporting.figures.style import Palette, create_panels, plot_band
from offsweep.runners import preprocessing
from offsweep.simulation.simulator import Simulator
from offsweep.studies.result import Study

DATASET_SIZES, ACTION_NOISE = (1_000, 10_000, 100_000), 0.1
# BC and TD3 use these hyperparameters too.
ALGORITHM = TD3BC(hidden=(64, 64), batch_size=64, tau=0.1, actor_lr=1e-3, critic_lr=1e-3)
# An epoch is the interval between two evaluations, not a pass over the dataset.
EPOCH_COUNT, STEPS_PER_EPOCH, EVALUATION_EPISODES = 15, 200, 3
# The import paths of the functions that build each learner.
BC_LEARNER = BC().stages().learner
TD3_LEARNER = "offsweep.algorithms.td3:build_td3_learner"
TD3_BC_LEARNER = ALGORITHM.stages().learner

MemberKey = tuple[int, int]
"""A population member's (dataset size, seed)."""


def run_study(seed_count: int) -> Study:
    source = resolve_source(
        {"ref": "det:hopper-medium", "transitions": DATASET_SIZES[-1], "noise": ACTION_NOISE}
    )
    assert source.environment
    dataset = source.load_dataset()
    columns, normalizer = preprocessing.preprocess_dataset(
        dataset, normalise=True, std_epsilon=ALGORITHM.std_epsilon
    )
    datasets = {
        size: {name: column[:size] for name, column in columns.items()} for size in DATASET_SIZES
    }
    conditions = ("TD3", TD3_LEARNER, DATASET_SIZES), ("TD3+BC", TD3_BC_LEARNER, DATASET_SIZES[-1:])
    rows = []
    with Simulator(source.environment) as simulator, hardware.limit_threads():

        def evaluate_actor(trainer: Trainer, seed: int) -> float:
            policy = Policy([param.numpy() for param in trainer.state["actor"]], normalizer)
            return float(np.mean(simulator.compute_returns(policy, seed, EVALUATION_EPISODES)))

        members = list(product(DATASET_SIZES, range(seed_count)))
        bc_trainers, run_steps = _build_population(BC_LEARNER, datasets, members)
        run_steps(EPOCH_COUNT * STEPS_PER_EPOCH)
        for algorithm_name, learner_path, sizes in conditions:
            members = list(product(sizes, range(seed_count)))
            trainers, run_steps = _build_population(learner_path, datasets, members, bc_trainers)
            for epoch in range(1 + EPOCH_COUNT):  # epoch 0 evaluates the initial BC policy
                metrics = run_steps(STEPS_PER_EPOCH) if epoch else len(members) * [{"q": np.nan}]
                for (size, seed), member_metrics in zip(members, metrics, strict=True):
                    label = f"{algorithm_name}, {size:,} transitions"
                    trainer = trainers[size, seed]
                    mean_return = evaluate_actor(trainer, seed)
                    rows.append((label, seed, trainer.step, member_metrics["q"], mean_return))
    runs = pd.DataFrame(rows, columns=["learner", "seed", "step", "q", "return"])

    q_upper_bound = float(dataset.rewards.max()) / (1 - ALGORITHM.gamma)
    return Study(
        _describe_findings(runs, q_upper_bound, dataset.mean_return),
        _build_table(runs, q_upper_bound),
        runs,
        _draw_figure(runs, q_upper_bound, dataset.mean_return),
    )


def _build_population(
    learner_path: str,
    datasets: Mapping[int, preprocessing.TrainingColumns],
    members: Sequence[MemberKey],
    bc_trainers: Mapping[MemberKey, Trainer] | None = None,
) -> tuple[dict[MemberKey, Trainer], Callable[[int], list[dict[str, float]]]]:
    """Return the members' trainers, and a function that trains them all for a number of steps.

    With `bc_trainers`, each actor is initialised from the BC policy of the same member.
    """
    settings = ALGORITHM.stages().settings
    trainers, rngs = {}, []
    for size, seed in members:
        learner, rng = preprocessing.create_learner(
            learner_path, datasets[size], settings, parents={}, rng_seed=seed
        )
        if bc_trainers:
            learner.state.update(with_target("actor", bc_trainers[size, seed].state["actor"]))
        trainers[size, seed] = Trainer(learner, settings)
        rngs.append(rng)
    member_trainers = list(trainers.values())
    population = Population(member_trainers, HostSampler(member_trainers, rngs, "cpu"))

    def run_steps(step_count: int) -> list[dict[str, float]]:
        results = population.start_steps(step_count).wait_for_members()
        return [
            {name: metric.mean for name, metric in result.metrics.items()} for result in results
        ]

    return trainers, run_steps


def _select_final_step(runs: pd.DataFrame) -> pd.DataFrame:
    return runs[runs["step"] == runs["step"].max()]


def _build_table(runs: pd.DataFrame, q_upper_bound: float) -> pd.DataFrame:
    initial_returns = runs[runs["step"] == 0].groupby("learner")["return"].median()
    return pd.DataFrame(
        {
            "Learner": label,
            "Median final Q": f"{group['q'].median():.3g}",
            "Seeds with Q above its bound": f"{(group['q'] > q_upper_bound).sum()} of {len(group)}",
            "Median initial return": f"{initial_returns[label]:.0f}",
            "Median final return": f"{group['return'].median():.0f}",
        }
        for label, group in _select_final_step(runs).groupby("learner", sort=False)
    )


def _describe_findings(
    runs: pd.DataFrame, q_upper_bound: float, dataset_return: float
) -> list[str]:
    medians = _select_final_step(runs).groupby("learner", sort=False)[["q", "return"]].median()
    # The rows are TD3 by increasing dataset size, then TD3+BC.
    td3_small, td3_large, td3_bc = medians.iloc[0], medians.iloc[-2], medians.iloc[-1]
    return [
        f"At these rewards no policy's Q can exceed {q_upper_bound:.0f}, and the dataset's mean "
        f"return is {dataset_return:.0f}. After {EPOCH_COUNT * STEPS_PER_EPOCH:,} updates on "
        f"{DATASET_SIZES[0]:,} transitions, TD3's median Q is {td3_small['q']:.3g}, and its median "
        f"return is {td3_small['return']:.0f}.",
        f"With {DATASET_SIZES[-1] // DATASET_SIZES[0]} times the data, Q is {td3_large['q']:.3g} "
        f"and the return is {td3_large['return']:.0f}. With TD3+BC on that dataset, they are "
        f"{td3_bc['q']:.3g} and {td3_bc['return']:.0f}.",
    ]


def _draw_figure(runs: pd.DataFrame, q_upper_bound: float, dataset_return: float) -> Figure:
    figure, axes = create_panels(2, height=2.2)
    labels = list(runs["learner"].unique())
    palette = Palette(labels)
    reference_lines = {
        "q": (q_upper_bound, "upper bound on Q"),
        "return": (dataset_return, "dataset return"),
    }
    for ax, (column, (level, caption)) in zip(axes, reference_lines.items(), strict=True):
        for label, group in runs.groupby("learner", sort=False):
            values = group.groupby("step")[column]
            lower, median, upper = (values.quantile(fraction) for fraction in (0.25, 0.5, 0.75))
            plot_band(ax, median.index, median, lower, upper, **palette.get_line_kwargs(label))
        ax.axhline(level, color="grey", linestyle="dotted")
        ax.text(runs["step"].max(), level, caption, color="grey", ha="right", va="bottom")
        ax.set(xlabel="Updates")
    axes[0].set(yscale="log", ylabel="Mean Q of the dataset actions")
    axes[0].yaxis.set_major_formatter("{x:,.0f}")
    axes[0].minorticks_off()
    axes[1].set(ylabel="Return", ylim=(-30, None))
    palette.add_legend(figure, labels)
    return figure
