"""Summary statistics of a dataset."""

from offsweep.data.dataset import Dataset
from offsweep.data.sources import DatasetRef, resolve_source, use_dataset_import_directories
from offsweep.storage.stage_metadata import DatasetMetadata


class DatasetInfo(DatasetMetadata):
    """The result of `info`."""

    name: str
    score: float | None
    """The normalised score of `mean_return`, or None if no reference returns apply to it."""
    environment: str | None
    content_hash: str
    notes: list[str]
    """The rows that were dropped, the assumptions made, and the checks that were skipped."""


@use_dataset_import_directories
def info(ref: DatasetRef) -> DatasetInfo:
    """Load a dataset and return its summary statistics.

    Args:
        ref: A dataset id, a file path, or a mapping with the keys of an entry under `datasets`
            in a spec.

    Returns:
        A JSON-serialisable dictionary with the keys of `DatasetInfo`: the counts of transitions
        and episodes, the dimensions, the mean return and its normalised score, and notes.

    Raises:
        InputError: If the entry is invalid or the dataset cannot be loaded.
    """
    source = resolve_source(ref)
    dataset = source.load_dataset()
    reference_returns = source.reference_returns
    notes = list(dataset.notes)
    if not source.environment:
        notes.append("There is no environment, so the shapes were not checked against one.")
    if not reference_returns:
        notes.append("There are no reference returns, so there is no score.")
    score = reference_returns.compute_score(dataset.mean_return) if reference_returns else None
    if reference_returns and (reason := source.incomparable_return_reason):
        score = None
        notes.append(f"There is no score, since {reason}.")
    return {
        "name": source.entry.name,
        **summarize_dataset(dataset),
        "score": score,
        "environment": source.environment.title if source.environment else None,
        "content_hash": dataset.content_hash(),
        "notes": notes,
    }


def summarize_dataset(dataset: Dataset) -> DatasetMetadata:
    terminal_count = int(dataset.terminals.sum())
    return {
        "transitions": len(dataset),
        "episodes": len(dataset.returns),
        "terminals": terminal_count,
        # Every episode without a terminal, including an unfinished last one.
        "timeouts": len(dataset.returns) - terminal_count,
        "last_episode_unfinished": dataset.unfinished,
        "mean_return": dataset.mean_return,
        "observation_size": dataset.obs_dim,
        "action_size": dataset.action_dim,
        "observation_columns": list(dataset.observation_names),
        "action_columns": list(dataset.action_names),
        "has_log_probs": dataset.log_probs is not None,
    }
