"""Copies a store's files: `python copy_store.py SOURCE_URI DESTINATION_URI`."""

import sys

from offsweep.storage.directory import StorageDirectory


def copy_files(source: StorageDirectory, destination: StorageDirectory) -> None:
    for name, file_info in source.list_entries(recursive=True).items():
        if file_info.is_file:
            destination.write(name, source.read(name))


if __name__ == "__main__":
    copy_files(StorageDirectory.from_uri(sys.argv[1]), StorageDirectory.from_uri(sys.argv[2]))
