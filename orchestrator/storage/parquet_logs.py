"""The Parquet logs that stages write.

The schemas are explicit, because an inferred schema would omit a column that the first row lacks.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

EPISODES_SCHEMA = pa.schema(
    {
        "step": pa.int64(),  # the training step of the evaluated policy
        "final": pa.bool_(),  # true for the final policy, false for a learning curve point
        "episode": pa.int32(),
        "return": pa.float64(),
        "length": pa.int32(),
    }
)


def encode_episodes(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """Serialize rows of EPISODES_SCHEMA, with the column `success` if the task has a goal."""
    has_goal = any(row.get("success") is not None for row in rows)
    success_field = pa.field("success", pa.bool_())
    return encode_rows(rows, EPISODES_SCHEMA.append(success_field) if has_goal else EPISODES_SCHEMA)


def build_training_schema(metric_names: Sequence[str]) -> pa.Schema:
    """Return the schema of a training log: the step, and one column per metric.

    A value is the metric's mean since the previous row, or null if no step in that interval
    computed the metric.
    """
    return pa.schema({"step": pa.int64(), **dict.fromkeys(metric_names, pa.float32())})


def encode_rows(rows: Sequence[Mapping[str, Any]], schema: pa.Schema) -> bytes:
    """Serialize `rows` as a Parquet file with `schema`."""
    return encode_table(pa.Table.from_pylist(rows, schema))


def encode_table(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    return bytes(sink.getvalue())


def decode_table(data: bytes) -> pa.Table:
    """Parse the content of a Parquet file."""
    return pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
