"""Finding a run's final policy in a store, for `export` and `record`."""

from offsweep.core.errors import InputError, find_closest_match
from offsweep.policy import Policy
from offsweep.storage.artifact_names import POLICY_FILENAME
from offsweep.storage.manifest import Manifest, Run
from offsweep.storage.run_status import StoreSnapshot
from offsweep.storage.store import Store


def read_final_policy(snapshot: StoreSnapshot, run: Run) -> Policy:
    """Raise InputError if `run` has diverged, or has not finished training."""
    status, reason = snapshot.get_run_status(run)
    if status == "diverged":
        raise InputError(f"the run {run.id} diverged, so it has no usable policy: {reason}")
    if run.policy not in snapshot.committed_attempts:
        raise InputError(f"the run {run.id} has no policy yet: {reason}")
    return read_policy(snapshot, run.policy)


def read_policy(snapshot: StoreSnapshot, stage_key: str) -> Policy:
    return Policy.from_bytes(snapshot.read_file(stage_key, POLICY_FILENAME))


def find_run(store: Store, id_prefix: str) -> tuple[Manifest, Run]:
    """Return the only run whose id starts with `id_prefix`, and a manifest that lists it."""
    runs_by_id: dict[str, tuple[Manifest, Run]] = {}
    for manifest in store.iter_manifests(skip_corrupt=True):
        for run in manifest.runs:
            runs_by_id.setdefault(run.id, (manifest, run))
    matching_ids = [run_id for run_id in runs_by_id if run_id.startswith(id_prefix)]
    if len(matching_ids) > 1:
        raise InputError(
            f"{len(matching_ids)} runs have ids that start with {id_prefix}; use a longer prefix"
        )
    if not matching_ids:
        closest_id = find_closest_match(id_prefix, runs_by_id)
        advice = f"did you mean {closest_id}?" if closest_id else "`offsweep status` lists the ids"
        raise InputError(f"{store.directory.uri} has no run {id_prefix}; {advice}")
    return runs_by_id[matching_ids[0]]
