"""The report section that says whether each dataset identifies the action's effect."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from offsweep.algorithms.dynamics_settings import MAX_DISAGREEMENT, compute_trust_radii
from offsweep.core.names import join_names
from offsweep.reporting.analysis_results import (
    AnalysisResults,
    create_number_formatter,
    format_significant,
)
from offsweep.reporting.figures.jacobians import plot_jacobians
from offsweep.reporting.figures.rendering import FigureSpec
from offsweep.reporting.inputs.environments import read_evaluation_identities
from offsweep.reporting.section import ReportSection
from offsweep.reporting.tables import ReportTable
from offsweep.storage.manifest import DatasetRecord, Manifest
from offsweep.storage.store import Store

SECTION_NAME = "identifiability"
HEADING = "Does the dataset identify the action’s effect?"
METHOD = (
    "The members of a dynamics ensemble start with different beliefs about the action’s effect, "
    "the Jacobian of the next observation and the reward. The disagreement is their Jacobians’ "
    "standard deviation after training, divided by the size of their mean. An action is "
    f"identified if it is below {MAX_DISAGREEMENT}. The trust radius is the deviation from the BC "
    "policy that the dataset supports, in the action’s own units. Errors are on held-out rows."
)
IDENTIFIED, UNIDENTIFIED = "identified", "unidentified"
# The suggested noise is the larger of these fractions of the action's std and of its range.
NOISE_PER_STD, NOISE_PER_RANGE = 0.25, 0.01
FORMATS_BY_COLUMN = {
    "disagreement": ("Disagreement", ".2f"),
    "trust_radius": ("Trust radius", ".2g"),
    "suggested_noise": ("Noise to add", ".2g"),
    "obs_error": ("Observation error", ".3f"),
    "reward_error": ("Reward error", ".3f"),
    "jacobian_error": ("True Jacobian: relative error", ".2f"),
    "jacobian_cosine": ("True Jacobian: cosine", ".2f"),
}
COLUMNS = ["dataset", "action", "verdict", *FORMATS_BY_COLUMN]
EMPTY_SECTION = ReportSection(
    name=SECTION_NAME, heading=HEADING, data=pd.DataFrame(columns=COLUMNS)
)


def build_identifiability_section(
    store: Store, manifest: Manifest, stages_by_dataset: Mapping[str, Mapping[str, str]]
) -> ReportSection:
    """Build the section. `stages_by_dataset` maps a dataset's name to its stages' keys by name."""
    datasets = [dataset for dataset in manifest.datasets if dataset.name in stages_by_dataset]
    if not datasets:
        return EMPTY_SECTION
    keys = [key for dataset in datasets for key in stages_by_dataset[dataset.name].values()]
    results = AnalysisResults(store, keys)
    [evaluations] = read_evaluation_identities(
        [(store, manifest)], [store.get_committed_attempts()]
    )
    rows: list[dict[str, Any]] = []
    lines, figures = [], []
    for dataset in datasets:
        # The sweep may since have given this name to other data.
        stages = {
            name: key
            for name, key in stages_by_dataset[dataset.name].items()
            if results.is_on_dataset(key, dataset.key)
        }
        facts, skip_messages = results.get_metadata(stages, evaluations.get(dataset.name))
        if "disagreement" in facts:
            dataset_rows = list(_build_rows(dataset, facts))
            rows += dataset_rows
            lines.append(_describe_verdict(dataset.name, dataset_rows))
        if "true_jacobian" in facts:
            figures.append(_create_figure_spec(dataset, facts))
        lines += [f"{dataset.name}: {message}" for message in skip_messages]
    data = pd.DataFrame(rows, columns=COLUMNS).astype(dict.fromkeys(FORMATS_BY_COLUMN, float))
    cells = {"Dataset": data["dataset"], "Action": data["action"], "Verdict": data["verdict"]}
    for column, (heading, format_spec) in FORMATS_BY_COLUMN.items():
        cells[heading] = data[column].map(create_number_formatter(format_spec))
    table = ReportTable.from_cells(SECTION_NAME, SECTION_NAME, HEADING, data, cells)
    return ReportSection(
        name=SECTION_NAME,
        heading=HEADING,
        method=METHOD,
        data=data,
        lines=lines,
        tables=[table] if rows else [],
        figures=figures,
        failures=list(results.failures.values()),
    )


def _build_rows(dataset: DatasetRecord, facts: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield one row of COLUMNS per action component. `facts` merges the stages' metadata."""
    radii = compute_trust_radii(facts["disagreement"])
    for index, name in enumerate(dataset.get_action_names(len(radii))):
        disagreement, action_std = facts["disagreement"][index], facts["action_std"][index]
        is_identified = disagreement < MAX_DISAGREEMENT
        noise_std = max(NOISE_PER_STD * action_std, NOISE_PER_RANGE * facts["action_range"][index])
        yield {
            "dataset": dataset.name,
            "action": name,
            "verdict": IDENTIFIED if is_identified else UNIDENTIFIED,
            "disagreement": disagreement,
            "trust_radius": radii[index] * action_std,
            "suggested_noise": None if is_identified else noise_std,
            "obs_error": facts["obs_error"],
            "reward_error": facts["reward_error"],
            **{
                key: facts[key][index]
                for key in ("jacobian_error", "jacobian_cosine")
                if key in facts
            },
        }


def _describe_verdict(dataset_name: str, rows: Sequence[Mapping[str, Any]]) -> str:
    largest = max(row["disagreement"] for row in rows)
    figures = f"(largest disagreement {largest:.2f}, limit {MAX_DISAGREEMENT})"
    unidentified_rows = [row for row in rows if row["verdict"] == UNIDENTIFIED]
    if not unidentified_rows:
        return f"{dataset_name}: {IDENTIFIED} {figures}."
    amounts = [
        f"{format_significant(row['suggested_noise'], 2)} to {row['action']}"
        for row in unidentified_rows
    ]
    is_partial = len(unidentified_rows) < len(rows)
    scope = f" for {len(unidentified_rows)} of {len(rows)} actions" if is_partial else ""
    return (
        f"{dataset_name}: {UNIDENTIFIED}{scope} {figures}. In the next dataset, add independent "
        f"Gaussian noise at every step, with a standard deviation of {join_names(amounts)}, in "
        "the action's own units."
    )


def _create_figure_spec(dataset: DatasetRecord, facts: Mapping[str, Any]) -> FigureSpec:
    predicted, true = np.array(facts["model_jacobian"]), np.array(facts["true_jacobian"])
    obs_dim, action_dim = true.shape
    names = dataset.get_observation_names(obs_dim), dataset.get_action_names(action_dim)
    caption = (
        f"The effect of each action on each next observation in {dataset.name}: the Jacobian's "
        "mean over held-out states, in standard deviations of the observation's change per "
        "standard deviation of the action."
    )
    plot = partial(plot_jacobians, predicted, true, *names)
    return FigureSpec(SECTION_NAME, f"jacobian {dataset.name}", caption, plot)
