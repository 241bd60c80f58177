"""Reading the results and Parquet logs of sweeps into DataFrames."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from offsweep.reporting.inputs.references import Normalisation, list_normalisations
from offsweep.reporting.inputs.varying_settings import find_varying_settings
from offsweep.storage import parquet_logs
from offsweep.storage.manifest import DatasetRecord, Manifest, Run
from offsweep.storage.run_status import StoreSnapshot
from offsweep.storage.store import CorruptArtifactError, Store

RUN_ID_COLUMNS = ["run", "algorithm", "dataset", "seed"]
# `below_clone`: whether the run's return is lower than that of its behaviour cloning (BC) baseline.
# `reason`: why the run has no result. `entry`: its key under `algorithms` in the spec.
RESULT_COLUMNS = [
    *("status", "return", "score", "reason", "below_clone", "group", "role", "entry"),
    "success_rate",
]
# `progress`: the step as a fraction of the last evaluated step.
CURVE_COLUMNS = [*RUN_ID_COLUMNS, "step", "progress", "return", "score"]
# `score` is the published mean, and `n` its number of seeds. `std` and `n` may be NaN.
PUBLISHED_COLUMNS = ["algorithm", "dataset", "source", "score", "std", "n"]


@dataclass(frozen=True)
class RunTables:
    """The data from which a report is computed."""

    runs: pd.DataFrame
    """One row per run: `RUN_ID_COLUMNS`, `varying_settings` and `RESULT_COLUMNS`."""
    varying_settings: list[str]
    learning_curves: pd.DataFrame
    """The mean return of each snapshot (a policy saved during training), with `CURVE_COLUMNS`."""
    dataset_results: dict[str, dict[str, float]]
    """Dataset → the behaviour policy's `return`, `score` and `success_rate`, where known."""
    bc_algorithms: set[str]
    """The labels of the behaviour cloning algorithms."""
    machines: list[dict[str, object]]
    """Each distinct combination of hardware, execution mode and versions that trained a policy."""
    normalisations: Sequence[Normalisation]
    notes: Sequence[str] = ()
    """Why an imported dataset was not pooled with a sweep's dataset of the same name."""
    published: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=PUBLISHED_COLUMNS))
    """Results without per-seed scores, with `PUBLISHED_COLUMNS`."""


class _RunResult(NamedTuple):
    status: str
    mean_return: float
    score: float
    success_rate: float
    reason: str


def read_run_tables(sweeps: Sequence[tuple[Store, Manifest]]) -> RunTables:
    """Read the result, learning curve and training metrics of every run in `sweeps`."""
    runs = [run for _, manifest in sweeps for run in manifest.runs]
    varying_settings = [
        name
        for name in find_varying_settings(run.settings for run in runs)
        if name not in RUN_ID_COLUMNS and name not in RESULT_COLUMNS
    ]
    reader = _RunReader()
    results, rows, dataset_results = [], [], {}
    for store, manifest in sweeps:
        store_state = StoreSnapshot(store)
        store_state.prefetch_results(manifest.runs)
        datasets = {dataset.name: dataset for dataset in manifest.datasets}
        for dataset in manifest.datasets:
            if dataset_result := _read_dataset_result(store_state, dataset):
                dataset_results[dataset.name] = dataset_result
        for run in manifest.runs:
            dataset = datasets[run.dataset]
            result = reader.read_run(store_state, run, dataset)
            results.append(result)
            rows.append(
                {
                    "run": run.id,
                    "algorithm": run.algorithm,
                    "dataset": run.dataset,
                    "seed": run.seed,
                    **{name: run.settings.get(name) for name in varying_settings},
                    "status": result.status,
                    "return": result.mean_return,
                    "score": result.score,
                    "reason": result.reason,
                    "group": dataset.group,
                    "role": run.role,
                    "entry": run.entry,
                    "success_rate": result.success_rate,
                }
            )
    run_table = pd.DataFrame(rows, columns=[*RUN_ID_COLUMNS, *varying_settings, *RESULT_COLUMNS])
    run_table = run_table.astype({"return": float, "score": float, "success_rate": float})
    run_table["below_clone"] = pd.array(_compare_with_bc(runs, results), "boolean")
    all_datasets = [dataset for _, manifest in sweeps for dataset in manifest.datasets]
    return RunTables(
        runs=run_table,
        varying_settings=varying_settings,
        learning_curves=pd.DataFrame(reader.curve_rows, columns=CURVE_COLUMNS),
        dataset_results=dataset_results,
        bc_algorithms={run.algorithm for run in runs if run.is_clone},
        machines=list(reader.machines.values()),
        normalisations=list_normalisations(all_datasets),
    )


def _compare_with_bc(runs: Sequence[Run], results: Sequence[_RunResult]) -> list[bool | None]:
    """Return whether each run's return is below its BC baseline's; None if they are not comparable.

    The baseline is the BC policy among the run's stages or, failing that, the only BC policy with
    the same dataset and seed.
    """
    bc_returns: dict[tuple[str, int], dict[str, float]] = defaultdict(dict)
    for run, result in zip(runs, results, strict=True):
        if run.is_clone and np.isfinite(result.mean_return):
            bc_returns[run.dataset, run.seed][run.policy] = result.mean_return

    def is_below_bc(run: Run, result: _RunResult) -> bool | None:
        returns_by_policy = bc_returns[run.dataset, run.seed]
        ancestor_returns = [
            returns_by_policy[key] for key in run.stages.values() if key in returns_by_policy
        ]
        baselines = ancestor_returns or list(returns_by_policy.values())
        if run.is_clone or len(baselines) != 1 or result.status not in ("done", "diverged"):
            return None
        return not result.mean_return >= baselines[0]  # true for a diverged run's NaN

    return list(map(is_below_bc, runs, results))


class _RunReader:
    """Reads each run's result, and accumulates the rows of the other tables of `RunTables`."""

    def __init__(self) -> None:
        self.curve_rows: list[tuple[object, ...]] = []
        self.machines: dict[str, dict[str, object]] = {}

    def read_run(self, store_state: StoreSnapshot, run: Run, dataset: DatasetRecord) -> _RunResult:
        status, reason = store_state.get_run_status(run)
        mean_return = success_rate = np.nan
        try:
            if status == "done":
                self._read_machine(store_state, run)
                if dataset.environment:
                    mean_return, success_rate = self._read_evaluation(store_state, run, dataset)
        except CorruptArtifactError as error:
            status, reason = "failed", str(error)
        if status == "diverged" and dataset.reference:
            score = 0.0  # a diverged run stays in the comparison, with a random policy's score
        else:
            score = _normalise_return(dataset, mean_return)
        return _RunResult(status, mean_return, score, success_rate, reason)

    def _read_machine(self, store_state: StoreSnapshot, run: Run) -> None:
        record = store_state.read_commit_record(run.policy)
        # `facts` is the stage's metadata, and its `mode` is `compiled` or `eager`.
        machine = {**record.hardware, "mode": record.facts["mode"], **record.versions}
        self.machines[json.dumps(machine)] = machine

    def _read_evaluation(
        self, store_state: StoreSnapshot, run: Run, dataset: DatasetRecord
    ) -> tuple[float, float]:
        """Append the learning curve, and return the final policy's mean return and success rate."""
        episodes = parquet_logs.decode_table(store_state.read_episode_log(run.stages["evaluation"]))
        steps = episodes["step"].to_numpy()
        is_final = episodes["final"].to_numpy()
        returns = episodes["return"].to_numpy()
        if not run.is_selection:
            for step in np.unique(steps[~is_final]):
                mean_return = float(returns[~is_final & (steps == step)].mean())
                score = _normalise_return(dataset, mean_return)
                progress = step / steps.max()
                point = step, progress, mean_return, score
                self.curve_rows.append((run.id, run.algorithm, run.dataset, run.seed, *point))
        success_rate = np.nan
        if "success" in episodes.column_names:
            success_rate = episodes["success"].fill_null(False).to_numpy()[is_final].mean()
        return float(returns[is_final].mean()), float(success_rate)


def _read_dataset_result(store_state: StoreSnapshot, dataset: DatasetRecord) -> dict[str, float]:
    """Return the `return`, `score` and `success_rate` of the dataset's episodes, where known."""
    result: dict[str, float] = {}
    if dataset.incomparable_return_reason:
        return result
    if dataset.success_rate is not None:
        result["success_rate"] = dataset.success_rate
    with suppress(KeyError, CorruptArtifactError):  # KeyError: the stage has not finished
        result["return"] = store_state.read_commit_record(dataset.key).facts["mean_return"]
        if dataset.reference:
            result["score"] = dataset.reference.compute_score(result["return"])
    return result


def _normalise_return(dataset: DatasetRecord, episode_return: float) -> float:
    return dataset.reference.compute_score(episode_return) if dataset.reference else np.nan
