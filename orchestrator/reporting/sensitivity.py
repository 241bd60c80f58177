"""Hyperparameter sensitivity: the interquartile mean (IQM) of each configuration of an entry.

An entry is a key under `algorithms` in the spec. Each combination of its settings is a
configuration, whose label is in the `algorithm` column.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from offsweep.reporting.inputs.references import find_minari_scale_datasets
from offsweep.reporting.inputs.run_roles import SELECTION_ROLE, get_selection_mask
from offsweep.reporting.inputs.run_tables import RunTables
from offsweep.reporting.inputs.varying_settings import find_varying_settings
from offsweep.reporting.statistics import bootstrap
from offsweep.reporting.statistics.aggregates import add_comparison_values, split_by_dataset

BOOTSTRAP_REPS = 5_000  # fewer than the default, since no verdict depends on these intervals


@dataclass(frozen=True)
class SensitivityTable:
    """The results of one entry's configurations, on one dataset or pooled over all datasets."""

    entry: str
    dataset: str
    """Empty if the datasets are pooled."""
    measure: Literal["score", "return"]
    is_selection: bool
    """Whether the results are from the selection seeds of a search."""
    data: pd.DataFrame
    """One row per configuration: `algorithm`, the varying settings, `iqm`, `ci_low`, `ci_high`."""
    varying_settings: list[str]

    @property
    def title(self) -> str:
        suffix = ", on the selection seeds" if self.is_selection else ""
        return f"{self.entry} on {self.dataset or 'all datasets'}{suffix}"

    @property
    def numeric_settings(self) -> list[str]:
        """The varying settings that have a numeric value in every configuration."""
        return [
            name
            for name in self.varying_settings
            if self.data[name].dtype.kind in "if" and self.data[name].notna().all()
        ]


def compute_sensitivity_tables(
    run_tables: RunTables, per_dataset: bool
) -> Iterator[SensitivityTable]:
    """Yield the tables of each entry that has several configurations.

    Imported runs and a search's confirmation runs are excluded. An entry's datasets are pooled
    unless `per_dataset` is set or their scores are not comparable.
    """
    runs = run_tables.runs[run_tables.runs["role"].isin(["sweep", SELECTION_ROLE])]
    minari_datasets = find_minari_scale_datasets(run_tables.normalisations)
    for entry, entry_runs in add_comparison_values(runs).groupby("entry", sort=False):
        is_pooled = not per_dataset and _can_pool_datasets(entry_runs, minari_datasets)
        subsets = [("", entry_runs)] if is_pooled else entry_runs.groupby("dataset", sort=False)
        for dataset, subset in subsets:
            if subset["algorithm"].nunique() > 1:
                yield _compute_table(entry, dataset, subset, run_tables.varying_settings)


def _can_pool_datasets(runs: pd.DataFrame, minari_datasets: Sequence[str]) -> bool:
    """Return whether every configuration has scores on every dataset, all on one scale."""
    run_counts = pd.crosstab(runs["dataset"], runs["algorithm"])
    has_one_scale = runs["dataset"].isin(minari_datasets).nunique() == 1
    return bool(runs["score"].notna().all() and run_counts.all(axis=None) and has_one_scale)


def _compute_table(
    entry: str, dataset: str, runs: pd.DataFrame, setting_names: list[str]
) -> SensitivityTable:
    varying_settings = _find_axis_settings(runs, setting_names)
    iqm_index = bootstrap.METRICS.index("iqm")
    rows = []
    for label, configuration_runs in runs.groupby("algorithm", sort=False):
        dataset_values = split_by_dataset(configuration_runs, "value")
        estimate = bootstrap.estimate_aggregates(dataset_values, BOOTSTRAP_REPS)
        setting_values = [configuration_runs[name].iloc[0] for name in varying_settings]
        iqm_and_interval = [
            values[iqm_index] for values in (estimate.value, estimate.ci_low, estimate.ci_high)
        ]
        rows.append((label, *setting_values, *iqm_and_interval))
    columns = ["algorithm", *varying_settings, "iqm", "ci_low", "ci_high"]
    return SensitivityTable(
        entry=entry,
        dataset=dataset,
        measure="score" if runs["score"].notna().all() else "return",
        is_selection=bool(get_selection_mask(runs).any()),
        data=pd.DataFrame(rows, columns=columns),
        varying_settings=varying_settings,
    )


def _find_axis_settings(runs: pd.DataFrame, setting_names: list[str]) -> list[str]:
    """Return the settings that vary between configurations, except those set per dataset."""
    settings = runs[setting_names].map(str)
    per_dataset_settings = {
        name
        for _, configuration_settings in settings.groupby(runs["algorithm"])
        for name in find_varying_settings(configuration_settings.to_dict("records"))
    }
    varying_settings = find_varying_settings(settings.to_dict("records"))
    return [name for name in varying_settings if name not in per_dataset_settings]
