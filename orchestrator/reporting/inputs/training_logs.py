"""Reading the training logs of runs, downsampled for figures."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from offsweep.storage import parquet_logs
from offsweep.storage.artifact_names import TRAINING_LOG_FILENAME
from offsweep.storage.manifest import Manifest, Run
from offsweep.storage.run_status import StoreSnapshot
from offsweep.storage.store import CorruptArtifactError, Store

COLUMNS = ["algorithm", "dataset", "stage", "key", "is_final_stage", "metric", "step", "value"]
MAX_POINTS = 200  # per stage and metric
MAX_SEEDS = 10  # per algorithm and dataset


def read_training_metrics(
    sweeps: Sequence[tuple[Store, Manifest]], algorithms: Collection[str]
) -> pd.DataFrame:
    """Return `COLUMNS` for the committed stages of `algorithms`. `key` is the stage's."""
    series = []
    for store, manifest in sweeps:
        snapshot = StoreSnapshot(store)
        stages = [
            (run, name, key)
            for run in _select_runs(manifest, algorithms)
            for name, key in run.stages.items()
            if name not in ("dataset", "evaluation") and key in snapshot.committed_attempts
        ]
        keys = list(dict.fromkeys(key for *_, key in stages))
        logs = store.map_concurrently(lambda key: _read_log(snapshot, key), keys)  # noqa: B023
        logs_by_key = dict(zip(keys, logs, strict=True))
        series += [
            (run.algorithm, run.dataset, name, key, key == run.policy, metric, steps, values)
            for run, name, key in stages
            for metric, steps, values in logs_by_key[key]
        ]
    points = pd.DataFrame(series, columns=COLUMNS).explode(["step", "value"], ignore_index=True)
    return points.astype({"step": float, "value": float}).dropna()


def _select_runs(manifest: Manifest, algorithms: Collection[str]) -> Iterator[Run]:
    seed_counts: Counter[tuple[str, str]] = Counter()
    for run in manifest.runs:
        if run.algorithm in algorithms and not run.is_selection:
            seed_counts[run.algorithm, run.dataset] += 1
            if seed_counts[run.algorithm, run.dataset] <= MAX_SEEDS:
                yield run


def _read_log(snapshot: StoreSnapshot, key: str) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """Return each metric's steps and means over MAX_POINTS bins; none for a diverged stage."""
    with suppress(CorruptArtifactError):
        record = snapshot.read_commit_record(key)
        if record.status == "done" and TRAINING_LOG_FILENAME in record.files:
            content = snapshot.store.read(record, TRAINING_LOG_FILENAME)
            log = parquet_logs.decode_table(content).to_pandas()
            if len(log) > MAX_POINTS:
                bins = log.groupby(np.arange(len(log)) * MAX_POINTS // len(log))
                log = bins.mean().assign(step=bins["step"].max())
            steps = log.pop("step").to_numpy()
            return [(name, steps, values.to_numpy()) for name, values in log.items()]
    return []
