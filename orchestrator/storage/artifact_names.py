"""The file names of stage artifacts, shared by the stages that write and read them."""

from pathlib import Path

TRAINING_LOG_FILENAME = "log.parquet"
EPISODES_FILENAME = "episodes.parquet"
DATASET_FILENAME = "dataset.hdf5"
WEIGHTS_FILENAME = "weights.safetensors"
TRAINER_STATE_FILENAME = "trainer.safetensors"
"""What a longer stage needs besides the weights, such as the optimiser's moments."""
POLICY_FILENAME = "policy.safetensors"


def format_snapshot_filename(step: int) -> str:
    """Return the file name of a snapshot: the policy as it was at training step `step`."""
    return f"snapshot-{step}.safetensors"


def get_uploaded_file_path(local_path: Path, sha256: str) -> Path:
    """Return the path of an uploaded user file, relative to a cluster job's working directory."""
    return Path("offsweep-files", sha256, local_path.name)
