"""The append-only histories of a store: one directory per record type and sweep.

For example, `sweeps/NAME` holds every manifest of the sweep NAME.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import ClassVar, Generic, TypeVar

from pydantic import BaseModel

from offsweep.core.errors import InputError
from offsweep.storage.directory import StorageDirectory

ID_TIME_FORMAT = "%Y%m%dT%H%M%S%f"
ID_PATTERN = r"\d{8}T\d{12}-[0-9a-f]{6}"  # a UTC time in ID_TIME_FORMAT, and a random suffix
RECORD_FILENAME_PATTERN = rf"{ID_PATTERN}\.json"
"""Other files in a history's directory, such as editor backups, are ignored."""


class HistoryRecord(BaseModel, frozen=True):
    """The base class of the records that commands append to a sweep's histories."""

    directory_name: ClassVar[str]
    """The top-level store directory that holds one history of this record type per sweep."""
    command: ClassVar[str]
    """The command that writes this record type, as error messages name it."""


RecordT = TypeVar("RecordT", bound=HistoryRecord)


class CorruptRecordError(InputError):
    """A record cannot be parsed."""


@dataclass(frozen=True)
class RecordHistory(Generic[RecordT]):
    """A directory of JSON records of one type, whose file names sort by time."""

    directory: StorageDirectory
    record_type: type[RecordT]

    def list_filenames(self) -> list[str]:
        """Return the file names of the records, earliest first."""
        return [match[0] for match in self.directory.match_files(RECORD_FILENAME_PATTERN)]

    def read(self, filename: str) -> RecordT:
        """Return the record in `filename`. Raises CorruptRecordError if it cannot be parsed."""
        try:
            return self.record_type.model_validate_json(self.directory.read(filename))
        except ValueError:
            raise CorruptRecordError(f"{(self.directory / filename).uri} is corrupt") from None

    def read_latest(self) -> RecordT | None:
        """Return the latest record, or None if there is none.

        Raises:
            CorruptRecordError: The latest record is corrupt. There is no fallback to an older one.
        """
        filenames = self.list_filenames()
        if not filenames:
            return None
        try:
            return self.read(filenames[-1])
        except CorruptRecordError as error:
            raise CorruptRecordError(
                f"{error}; run the {self.record_type.command} command that wrote it again, which "
                "reuses the stored stages, or delete the file to revert to the previous record"
            ) from None

    def append(self, record: RecordT, record_id: str) -> tuple[str, bool]:
        """Make `record` the latest record. Nothing is written if the latest record equals it.

        Returns:
            The record's file name, and whether that file is new.
        """
        content = record.model_dump_json().encode()
        filename = f"{record_id}.json"
        existing_filenames = self.list_filenames()
        if existing_filenames:
            latest_filename = existing_filenames[-1]
            if self.directory.read(latest_filename) == content:
                return latest_filename, False
            if filename <= latest_filename:  # the previous writer's clock is ahead of the local one
                latest_timestamp, _, _ = latest_filename.partition("-")
                latest_time = datetime.strptime(latest_timestamp, ID_TIME_FORMAT)
                next_time = latest_time + timedelta(microseconds=1)
                _, _, filename_suffix = filename.partition("-")
                filename = f"{next_time:{ID_TIME_FORMAT}}-{filename_suffix}"
        self.directory.write_atomically(filename, content)
        return filename, True
