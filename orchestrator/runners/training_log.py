"""A training stage's log: each metric's mean over the steps since the previous row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from offsweep.algorithms.networks import Params
from offsweep.algorithms.trainer import MetricSum, MetricSums
from offsweep.storage import parquet_logs


class TrainingLog:
    """Keeps sums and counts, so that a shorter stage's rows merge exactly into a longer one's."""

    def __init__(self, metric_names: Sequence[str], row_steps: Sequence[int]) -> None:
        self._columns = {name: index for index, name in enumerate(dict.fromkeys(metric_names))}
        self._row_steps = np.array(row_steps)
        self._totals = np.zeros((len(row_steps), len(self._columns)))
        self._step_counts = np.zeros(self._totals.shape, np.int32)
        self._row_count = 0

    def add_metrics(self, step: int, metrics: MetricSums) -> None:
        """Add sums over some steps up to `step` to the row that contains them."""
        row_index = int(self._row_steps.searchsorted(step))
        for name, (total, step_count) in metrics.items():
            self._totals[row_index, self._columns[name]] += total
            self._step_counts[row_index, self._columns[name]] += step_count
        self._row_count = row_index + 1

    def to_tensors(self) -> Params:
        """Return copies of the rows so far: their steps, sums and counts."""
        arrays = self._row_steps, self._totals, self._step_counts
        return [torch.tensor(array[: self._row_count]) for array in arrays]

    def add_tensors(self, tensors: Params) -> None:
        """Add the result of `to_tensors`, from this stage or a prefix of it."""
        steps, totals, step_counts = (tensor.numpy() for tensor in tensors)
        row_indices = self._row_steps.searchsorted(steps)
        np.add.at(self._totals, row_indices, totals)
        np.add.at(self._step_counts, row_indices, step_counts)
        self._row_count = int(row_indices[-1]) + 1

    def add_mean_rows(self, rows: Sequence[dict[str, Any]]) -> None:
        """Add the rows of a checkpoint from offsweep 0.6 or earlier, which have only means."""
        for row in rows:
            means = {name: MetricSum(row[name], 1) for name in row.keys() - {"step"}}
            self.add_metrics(row["step"], means)

    def to_parquet(self) -> bytes:
        step_counts = self._step_counts[: self._row_count]
        means = self._totals[: self._row_count] / step_counts.clip(min=1)
        columns = {
            name: pa.array(means[:, index], mask=step_counts[:, index] == 0)
            for name, index in self._columns.items()
        }
        table = pa.table({"step": self._row_steps[: self._row_count], **columns})
        schema = parquet_logs.build_training_schema(list(self._columns))
        return parquet_logs.encode_table(table.cast(schema))
