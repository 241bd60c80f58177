"""`export`: save a run's final policy as one file that maps raw observations to actions."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np

from offsweep.algorithms.field_types import NonNegative
from offsweep.api.export_formats import (
    WRITERS_BY_EXTENSION,
    ExportMetadata,
    list_input_names,
    list_output_names,
)
from offsweep.api.export_warnings import list_export_warnings
from offsweep.api.stored_policies import find_run, read_final_policy, read_policy
from offsweep.core.atomic_files import check_does_not_exist, replace_atomically
from offsweep.core.errors import InputError
from offsweep.core.validation import validate_arguments
from offsweep.data.readers import hdf5
from offsweep.policy import Array, DeviationLimit, Policy
from offsweep.storage.artifact_names import DATASET_FILENAME, POLICY_FILENAME
from offsweep.storage.manifest import Manifest, Run
from offsweep.storage.run_status import StoreSnapshot
from offsweep.storage.store import Store


@validate_arguments
def export(
    store: str | Path,
    run: str,
    out: str | Path,
    *,
    max_deviation: NonNegative | list[NonNegative] | None = None,
    range_output: bool = False,
) -> ExportMetadata:
    """Save a run's final policy, with its observation normaliser and action bounds.

    The file maps float32 observations of shape (batch_size, obs_dim) to actions of shape
    (batch_size, action_dim). It flattens a Dict observation, and stacks a history, by itself.

    Args:
        store: The directory or URI of the store.
        run: The run's id, or a unique prefix of it.
        out: The file to create. Its extension selects the format: `.onnx`, `.pt2` (for
            `torch.export`) or `.safetensors`.
        max_deviation: If given, each action component is clipped to within this distance of the
            BC policy's, in the action's own units. One number, or one per component.
        range_output: Whether a `.pt2` file returns (action, out_of_range) instead of the action.
            The other formats always have that flag.

    Returns:
        The metadata stored in the file: `run`, `algorithm`, `dataset`, `seed`,
        `observation_columns`, `action_columns`, `obs_mean`, `obs_scale`, `action_low`,
        `action_high`, `obs_low`, `obs_high`, `max_deviation`, `history`, `inputs`, `outputs`, and
        `warnings`, which lists what is known against the policy.

    Raises:
        InputError: `out` exists or has an unsupported extension; `run` matches no run or several;
            the run has diverged or has not finished training; or `max_deviation` has the wrong
            length, or the sweep has no BC policy for it.
    """
    opened_store = Store.open(store)
    out = Path(out).expanduser()
    write_policy = WRITERS_BY_EXTENSION.get(out.suffix.lower())
    if not write_policy:
        extensions = ", ".join(WRITERS_BY_EXTENSION)
        raise InputError(
            f"the output file {out} has an unsupported extension; use one of {extensions}"
        )
    check_does_not_exist(out)
    manifest, matched_run = find_run(opened_store, run)
    store_snapshot = StoreSnapshot(opened_store)
    policy = read_final_policy(store_snapshot, matched_run)
    obs_low, obs_high = _compute_obs_range(store_snapshot, matched_run)
    dataset = manifest.get_dataset(matched_run.dataset)
    policy = replace(
        policy,
        obs_range=(obs_low, obs_high),
        observation_layout=dataset.observation_layout,
        history=dataset.history,
    )
    deviations = None
    if max_deviation is not None:
        deviations = _broadcast_deviation(max_deviation, policy.action_dim)
        bc_policy = read_policy(store_snapshot, _find_bc_key(store_snapshot, manifest, matched_run))
        half_range = (policy.normalizer.action_high - policy.normalizer.action_low) / 2
        limit = DeviationLimit(bc_policy, np.divide(deviations, half_range, dtype=np.float32))
        policy = replace(policy, deviation_limit=limit)
    # A `.pt2` program's outputs have no names, so a second one changes what a caller receives.
    has_range_output = range_output or out.suffix.lower() != ".pt2"
    metadata = _build_metadata(manifest, matched_run, policy) | {
        "obs_low": obs_low.tolist(),
        "obs_high": obs_high.tolist(),
        "max_deviation": deviations,
        "history": policy.history,
        "inputs": list_input_names(policy),
        "outputs": list_output_names(policy, has_range_output),
        "warnings": list_export_warnings(opened_store, manifest, matched_run),
    }
    with replace_atomically(out) as temporary_path:
        write_policy(policy, metadata, temporary_path)
    return metadata


def _compute_obs_range(snapshot: StoreSnapshot, run: Run) -> tuple[Array, Array]:
    """Return the lowest and the highest observations in which the behaviour policy acted."""
    content = snapshot.read_file(run.stages["dataset"], DATASET_FILENAME)
    observations = hdf5.read_dataset(io.BytesIO(content)).observations
    return observations.min(0), observations.max(0)


def _broadcast_deviation(max_deviation: float | list[float], action_dim: int) -> list[float]:
    deviations = max_deviation if isinstance(max_deviation, list) else [max_deviation]
    if len(deviations) not in (1, action_dim):
        raise InputError(
            f"max_deviation has {len(deviations)} values, but the action has {action_dim} "
            "component(s); give one value, or one per component"
        )
    return deviations * (action_dim // len(deviations))


def _find_bc_key(snapshot: StoreSnapshot, manifest: Manifest, run: Run) -> str:
    """Return the key of the BC policy that `run` started from, or else of one on its dataset."""
    bc_runs = [other for other in manifest.runs if other.is_clone and other.dataset == run.dataset]
    bc_runs.sort(key=lambda other: other.seed != run.seed)
    for key in [run.stages.get("clone", ""), *(other.policy for other in bc_runs)]:
        is_committed = key in snapshot.committed_attempts
        if is_committed and POLICY_FILENAME in snapshot.read_commit_record(key).files:
            return key
    raise InputError(
        f"max_deviation needs a BC policy, but the sweep {manifest.name} has none on "
        f"{run.dataset}; add `bc: {{}}` to its algorithms, and run it again"
    )


def _build_metadata(manifest: Manifest, run: Run, policy: Policy) -> ExportMetadata:
    dataset = manifest.get_dataset(run.dataset)
    normalizer = policy.normalizer
    # obs_mean, obs_scale, action_low and action_high
    normalizer_fields = {name: array.tolist() for name, array in vars(normalizer).items()}
    return {
        "run": run.id,
        "algorithm": run.algorithm,
        "dataset": run.dataset,
        "seed": run.seed,
        "observation_columns": dataset.get_observation_names(policy.obs_dim),
        "action_columns": dataset.get_action_names(policy.action_dim),
        **normalizer_fields,
    }
