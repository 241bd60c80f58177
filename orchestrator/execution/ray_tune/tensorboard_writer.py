"""Writes the metrics of running stages as TensorBoard events, in a local store's `tensorboard/`."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from offsweep.core.atomic_files import make_slug
from offsweep.planning.stage_node import StageNode
from offsweep.storage.directory import StorageDirectory
from offsweep.storage.store import generate_id


class TensorBoardWriter:
    """Buffers and writes one stage's scalars. It does nothing for a remote store.

    `SummaryWriter` is not used, since its thread dies on a full disk and then blocks training.
    """

    def __init__(self, store_directory: StorageDirectory, node: StageNode) -> None:
        self._stage_name = node.name
        self._is_enabled = store_directory.is_local
        run_name = f"{make_slug(node.title)}_{node.key[:6]}"
        filename = f"events.out.tfevents.{generate_id()}"
        self._path = Path(store_directory.path, "tensorboard", run_name, filename)
        self._writer: RecordWriter | None = None
        self._events: list[Event] = []

    def add_scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        if not self._is_enabled:
            return
        is_first_call = not (self._writer or self._events)
        if is_first_call:
            self._events.append(Event(file_version="brain.Event:2"))  # the event file's header
            # START makes TensorBoard discard an earlier attempt's events from this step on.
            self._events.append(Event(step=step, session_log=SessionLog(status=SessionLog.START)))
        values = [
            Summary.Value(tag=f"{self._stage_name}/{name}", simple_value=value)
            for name, value in metrics.items()
        ]
        self._events.append(Event(step=step, wall_time=time.time(), summary=Summary(value=values)))

    def flush(self) -> None:
        events, self._events = self._events, []
        with suppress(OSError):  # best effort: the stage's Parquet log has the same metrics
            if events and not self._writer:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._writer = RecordWriter(str(self._path))
            if self._writer:
                for event in events:
                    self._writer.write(event.SerializeToString())
                self._writer.flush()

    def close(self) -> None:
        self.flush()
        with suppress(OSError):
            if self._writer:
                self._writer.close()
