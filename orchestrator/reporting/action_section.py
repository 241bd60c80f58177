"""The report section that compares policies with the logged actions, if there is no simulator."""

import io
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd

from offsweep.data.dataset import Dataset, IndexArray
from offsweep.data.readers import hdf5
from offsweep.reporting.analysis_results import format_significant
from offsweep.reporting.figures.actions import (
    MAX_SCATTER_ALGORITHMS,
    ActionSample,
    plot_action_scatter,
    plot_episode_actions,
)
from offsweep.reporting.figures.rendering import FigureSpec
from offsweep.reporting.policy_actions import compute_actions
from offsweep.reporting.section import ReportSection
from offsweep.reporting.tables import ReportTable
from offsweep.storage.artifact_names import DATASET_FILENAME, POLICY_FILENAME
from offsweep.storage.manifest import DatasetRecord, Manifest, Run
from offsweep.storage.run_status import StoreSnapshot
from offsweep.storage.store import CorruptArtifactError, Store

SECTION_NAME = "actions"
SAMPLE_SIZE = 2000  # rows
MAX_EPISODE_STEPS = 500  # of the episode that is plotted
METHOD = (
    f"Each policy is given up to {SAMPLE_SIZE:,} of the dataset's observations, and its actions "
    "are compared with the logged ones, in the dataset's own units. This shows how a policy "
    "differs from the behaviour policy, not whether it is better: `offsweep ope` estimates that."
)


def build_action_section(sweeps: Sequence[tuple[Store, Manifest]]) -> ReportSection:
    tables, figures = [], []
    for store, manifest in sweeps:
        for record in manifest.datasets:
            runs = [run for run in manifest.runs if run.dataset == record.name]
            with suppress(CorruptArtifactError):  # `status` reports a corrupt file
                if not record.environment and (sample := _sample_actions(store, record, runs)):
                    tables.append(_tabulate_deviations(record.name, sample))
                    figures += _list_figures(record.name, sample)
    return ReportSection(
        name=SECTION_NAME,
        heading="Actions against the dataset's",
        method=METHOD,
        data=pd.concat([table.data for table in tables]) if tables else pd.DataFrame(),
        tables=tables,
        figures=figures,
    )


def _sample_actions(
    store: Store, record: DatasetRecord, runs: Sequence[Run]
) -> ActionSample | None:
    snapshot = StoreSnapshot(store)
    runs = [
        run for run in runs if not run.is_selection and snapshot.get_run_status(run)[0] == "done"
    ]
    if not runs:
        return None
    dataset = hdf5.read_dataset(io.BytesIO(snapshot.read_file(record.key, DATASET_FILENAME)))
    episode_rows = _select_episode_rows(dataset)
    sampled_rows = np.random.default_rng(0).choice(
        len(dataset), min(SAMPLE_SIZE, len(dataset)), replace=False
    )
    rows = np.concatenate([episode_rows, sampled_rows])
    policy_files = store.map_concurrently(
        lambda run: snapshot.read_file(run.policy, POLICY_FILENAME), runs
    )
    return ActionSample(
        action_names=record.get_action_names(dataset.action_dim),
        runs=runs,
        logged_actions=dataset.actions[rows],
        policy_actions=compute_actions(policy_files, dataset.observations[rows]),
        episode_length=len(episode_rows),
    )


def _select_episode_rows(dataset: Dataset) -> IndexArray:
    """Return the start of the first episode that has at least the median length."""
    stops = np.flatnonzero(dataset.ends) + 1
    lengths = np.diff(stops, prepend=0)
    index = np.argmax(lengths >= np.median(lengths))
    return np.arange(stops[index] - lengths[index], stops[index])[:MAX_EPISODE_STEPS]


def _tabulate_deviations(dataset: str, sample: ActionSample) -> ReportTable:
    logged = sample.logged_actions[sample.random_rows].astype(np.float64)
    rows = []
    for run, actions in zip(sample.runs, sample.policy_actions, strict=True):
        differences = actions[sample.random_rows] - logged
        for index, name in enumerate(sample.action_names):
            identity = {"run": run.id, "algorithm": run.algorithm, "dataset": dataset}
            statistics = {
                "logged_std": logged[:, index].std(),
                "mean_difference": differences[:, index].mean(),
                "rms_difference": np.sqrt(np.square(differences[:, index]).mean()),
                "max_difference": np.abs(differences[:, index]).max(),
            }
            rows.append(identity | {"seed": run.seed, "action": name} | statistics)
    data = pd.DataFrame(rows)
    format_number = partial(format_significant, digit_count=3)
    cells = {
        "Algorithm": data["algorithm"],
        "Seed": data["seed"].astype(str),
        "Run": data["run"],
        "Action": data["action"],
        "Logged std": data["logged_std"].map(format_number),
        "Mean difference": data["mean_difference"].map(format_number),
        "RMS difference": data["rms_difference"].map(format_number),
        "Largest difference": data["max_difference"].map(format_number),
    }
    title = f"Policy minus logged action, on {dataset}"
    return ReportTable.from_cells(SECTION_NAME, f"actions {dataset}", title, data, cells)


def _list_figures(dataset: str, sample: ActionSample) -> list[FigureSpec]:
    episode_caption = (
        f"One episode of {dataset}: the logged action, and what each algorithm's first seed would "
        "have done on the same observations."
    )
    scatter_caption = (
        f"Each policy's action against the logged one on {dataset}, for all seeds of up to "
        f"{MAX_SCATTER_ALGORITHMS} algorithms. On the diagonal, they are equal."
    )
    plot_episode = partial(plot_episode_actions, sample)
    plot_scatter = partial(plot_action_scatter, sample)
    return [
        FigureSpec(SECTION_NAME, f"episode {dataset}", episode_caption, plot_episode),
        FigureSpec(SECTION_NAME, f"actions {dataset}", scatter_caption, plot_scatter),
    ]
