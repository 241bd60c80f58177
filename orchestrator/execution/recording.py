"""Stores a command's record, such as a manifest, and deletes it if the command is rejected."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from offsweep.core.errors import PATH_ERRORS, InputError
from offsweep.planning.stage_node import StageNode
from offsweep.storage.record_history import HistoryRecord
from offsweep.storage.store import Store, generate_id


@contextmanager
def record_with_rollback(
    store: Store, sweep_name: str, record: HistoryRecord, missing: Sequence[StageNode]
) -> Iterator[None]:
    """Append `record` to the sweep's history, and delete it if the body raises an input error.

    The `with` body computes the stages in `missing`. The record is appended first, since `status`
    and `report` need it meanwhile. But some invalid input is detected only once Ray has started,
    such as `precision: tf32` without a GPU. If a training stage in `missing` has been committed by
    then, the record is kept.
    """
    history = store.get_history(sweep_name, type(record))
    filename, is_new = history.append(record, generate_id())
    try:
        yield
    except (InputError, *PATH_ERRORS):
        training_keys = {node.key for node in missing if node.kind == "train"}
        if is_new and training_keys.isdisjoint(store.get_committed_attempts()):
            history.directory.delete(filename)
        raise
    # A concurrent command may have appended the same record first, and then deleted it on an error.
    if not history.directory.exists(filename):
        history.append(record, generate_id())
