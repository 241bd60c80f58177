"""The runners of the stages that write a dataset to the store."""

import io

from offsweep.core.errors import InputError, RunError
from offsweep.core.progress import ProgressIterator
from offsweep.data.collection.rollout import RolloutBuffer, collect_transitions
from offsweep.data.dataset import Dataset
from offsweep.data.readers import hdf5
from offsweep.data.summary import summarize_dataset
from offsweep.planning.stage_node import CollectionDetails, ImportDetails
from offsweep.runners.context import StageContext, StageGenerator, StageResult
from offsweep.storage.artifact_names import DATASET_FILENAME


def run_collection(context: StageContext) -> StageGenerator:
    """Collect a dataset in the simulator, resuming from the latest checkpoint."""
    details, checkpoints = context.node.details, context.checkpoints
    assert isinstance(details, CollectionDetails)
    buffer = RolloutBuffer(details.rollout_config)
    if checkpoint := checkpoints.read_latest_checkpoint():
        buffer.load_checkpoint(checkpoint)
    collection = ProgressIterator(
        collect_transitions(details.rollout_config, buffer, context.cpu_count)
    )
    for fraction in collection:
        if checkpoints.is_due and fraction < 1:
            checkpoints.save_checkpoint(buffer.row_count, buffer.to_bytes())
        yield fraction
    return _create_result(collection.result)


def run_import(context: StageContext) -> StageGenerator:
    """Read a dataset from its source, and verify that it has the planned content hash."""
    node = context.node
    assert isinstance(node.details, ImportDetails)
    source = node.details.source
    if not source:  # only the process that planned the stage can read the user's data
        raise RunError(
            f"the {node.title} is missing or corrupt in the store, and a cluster job cannot read "
            "the original data; submit the sweep again to reimport the dataset"
        )
    dataset = source.load_dataset()
    planned_hash = node.settings["content"]
    if dataset.content_hash() != planned_hash:
        raise InputError(
            f"{source.origin} changed while it was being read; is it still being written?"
        )
    yield 1  # the completed fraction
    return _create_result(dataset)


def _create_result(dataset: Dataset) -> StageResult:
    buffer = io.BytesIO()
    hdf5.write_dataset(dataset, buffer)
    return StageResult({DATASET_FILENAME: buffer.getvalue()}, summarize_dataset(dataset))
