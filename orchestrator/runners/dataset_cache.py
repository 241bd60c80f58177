"""A cache on the local disk, so that all trials on a machine share one copy of a dataset."""

from pathlib import Path

import numpy as np
from filelock import FileLock

from offsweep.core.atomic_files import replace_atomically
from offsweep.data.readers import hdf5
from offsweep.planning.stage_node import hash_json
from offsweep.policy import Normalizer
from offsweep.runners.context import StageContext
from offsweep.runners.preprocessing import TrainingColumns, preprocess_dataset, transform_rewards
from offsweep.storage.artifact_names import DATASET_FILENAME


def fetch_dataset_file(context: StageContext) -> Path:
    """Return the dataset file's path in the cache. On a cache miss, copy it from the store."""
    file_hash = context.parents["dataset"].files[DATASET_FILENAME]
    path = context.cache_directory / f"dataset-{file_hash}"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with replace_atomically(path) as temporary_path:
                temporary_path.write_bytes(context.read_parent_file("dataset", DATASET_FILENAME))
    return path


def load_shared_columns(context: StageContext) -> tuple[TrainingColumns, Normalizer]:
    """Return the stage's preprocessed dataset and its normalizer, computed on a cache miss.

    The columns are memory-mapped copy-on-write: all trials read the same pages, and a write is
    visible only to the trial that made it.
    """
    file_hash = context.parents["dataset"].files[DATASET_FILENAME]
    normalizer_settings = context.node.settings["normalise"], context.node.settings["std_epsilon"]
    directory = context.cache_directory / f"columns-{hash_json([file_hash, normalizer_settings])}"
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            dataset = hdf5.read_dataset(fetch_dataset_file(context))
            columns, normalizer = preprocess_dataset(dataset, *normalizer_settings)
            del dataset  # frees the raw arrays before the columns are written
            with replace_atomically(directory) as temporary_directory:
                temporary_directory.mkdir(exist_ok=True)
                for name, array in (columns | vars(normalizer)).items():
                    np.save(temporary_directory / name, array)
    arrays = {file.stem: np.load(file, mmap_mode="c") for file in sorted(directory.iterdir())}
    # The directory holds the normalizer's fields as well as the columns.
    normalizer_arrays = [np.array(arrays.pop(name)) for name in Normalizer.__dataclass_fields__]
    return transform_rewards(arrays, context.node.settings), Normalizer(*normalizer_arrays)
