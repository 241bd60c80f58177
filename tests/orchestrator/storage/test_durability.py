"""Corrupt files, concurrent attempts and storage errors must not change any result."""

import errno
import os
import random
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import fs

import offsweep
from offsweep.core.progress import run_to_completion
from offsweep.storage.attempt_resolution import CommitRecord, resolve_attempts
from offsweep.storage.directory import StorageDirectory
from offsweep.storage.retry import RETRY_TIMEOUT_ENV_VAR
from offsweep.storage.store import Store
from tests.orchestrator.storage.helpers import get_stage_file_path, patch_file_system
from tests.support import (
    OFFSWEEP_COMMAND,
    create_attempt,
    disable_ray,
    read_commit_records,
    read_committed_files,
    run_in_process,
    save_spec,
    tiny,
)


@pytest.mark.parametrize(
    ("stage_name", "filename"),
    [("evaluation", "episodes.parquet"), ("clone", "policy.safetensors"), ("evaluation", None)],
)
def test_corrupt_result_is_recomputed(stage_name, filename):
    """`clone` is the BC stage. A `filename` of None selects the stage's commit record."""
    store, _ = run_in_process(tiny())
    expected_artifacts = read_committed_files(store)
    original_attempts = store.get_committed_attempts()
    get_stage_file_path(store, stage_name, filename).write_bytes(b"corrupt")
    with disable_ray():
        assert list(offsweep.sweep(tiny(), "store", quiet=True).runs["status"]) == ["done"]
    assert read_committed_files(store) == expected_artifacts
    replaced_attempts = original_attempts.items() - store.get_committed_attempts().items()
    assert len(replaced_attempts) == 1


@pytest.mark.durability
def test_corrupt_ancestors_are_recomputed_when_a_new_stage_needs_them(capfd):
    store, _ = run_in_process(tiny(algorithms={"phased": {}}))
    get_stage_file_path(store, "critic", "weights.safetensors").unlink()
    get_stage_file_path(store, "collection", "dataset.hdf5").write_bytes(b"corrupt")
    evaluation_attempts = {
        key: attempt_id
        for key, attempt_id in store.get_committed_attempts().items()
        if "policy" in read_commit_records(store)[key].parents
    }

    extended_spec = tiny(algorithms={"phased": {"alpha": [1.0, 2.5]}})
    assert set(offsweep.sweep(extended_spec, "store").runs["status"]) == {"done"}
    assert capfd.readouterr().err.count("so it will be recomputed") == 2
    assert read_committed_files(store) == read_committed_files(
        run_in_process(extended_spec, "reference")[0]
    )
    # The recomputed files are identical, so the existing evaluation is not recomputed.
    assert evaluation_attempts.items() <= store.get_committed_attempts().items()


def test_delayed_attempt_reuses_the_existing_commit_record(tmp_path):
    spec = tiny(steps=300)
    store, plan = run_in_process(spec, stop_before=lambda node: node.name == "clone")
    bc_node = next(node for node in plan.nodes.values() if node.name == "clone")
    delayed_attempt = create_attempt(store, [bc_node], tmp_path, checkpoint_seconds=0)
    next(delayed_attempt)
    run_in_process(spec)
    committed_attempts = store.get_committed_attempts()

    commit_records = run_to_completion(delayed_attempt)
    assert [record.attempt for record in commit_records] == [committed_attempts[bc_node.key]]
    attempt_ids_by_key, _ = store.list_attempts()
    assert attempt_ids_by_key == {
        key: [attempt_id] for key, attempt_id in committed_attempts.items()
    }


def test_earlier_attempt_with_different_artifacts_invalidates_child_stages():
    """Such an attempt arises when two sweeps on different hardware commit concurrently."""
    store, plan = run_in_process(tiny())
    _, bc_record, evaluation_record = (read_commit_records(store)[key] for key in plan.nodes)
    artifacts = read_committed_files(store)[bc_record.key]
    artifacts["snapshot-10.safetensors"] = artifacts["policy.safetensors"]  # makes one file differ
    earlier_attempt_id = "1"  # sorts before a real attempt id, which starts with a timestamp
    checksums = store.write(bc_record.key, earlier_attempt_id, artifacts)
    store.commit_attempt(
        bc_record.model_copy(update={"attempt": earlier_attempt_id, "files": checksums})
    )
    assert evaluation_record.key not in store.get_committed_attempts()

    run_in_process(tiny())
    assert read_commit_records(store)[evaluation_record.key].parents["policy"] == earlier_attempt_id


@given(st.randoms())
def test_selected_attempts_read_the_same_artifacts_as_their_selected_parents_wrote(rng):
    commit_records = {}
    attempt_ids_by_key = {}
    # A random graph of five stages, each with up to two parents and one to three attempts.
    for key in "abcde":
        parent_count = min(2, len(attempt_ids_by_key))
        parent_keys = rng.sample(sorted(attempt_ids_by_key), parent_count)
        keys_by_role = {parent_key: parent_key for parent_key in parent_keys}
        attempt_ids_by_key[key] = sorted(rng.sample("123", rng.randint(1, 3)))
        for attempt_id in attempt_ids_by_key[key]:
            commit_records[key, attempt_id] = CommitRecord.model_construct(
                identity={"parents": keys_by_role},
                parents={
                    role: rng.choice(attempt_ids_by_key[parent_key])
                    for role, parent_key in keys_by_role.items()
                },
                files={"weights": rng.choice("xxxy")},  # 3 in 4 attempts have the checksum "x"
            )

    def read_commit_records(attempt_refs):
        return {attempt_ref: commit_records[attempt_ref] for attempt_ref in attempt_refs}

    selected_ids = resolve_attempts(attempt_ids_by_key, set(), read_commit_records)
    assert selected_ids["a"] == attempt_ids_by_key["a"][0]
    for key, attempt_id in selected_ids.items():
        for parent_key, parent_attempt_id in commit_records[key, attempt_id].parents.items():
            input_record = commit_records[parent_key, parent_attempt_id]
            selected_record = commit_records[parent_key, selected_ids[parent_key]]
            assert input_record.files == selected_record.files


@pytest.mark.durability
def test_two_concurrent_drivers_produce_the_same_artifacts_as_one():
    spec = tiny(seeds=2, steps=200, checkpoint_seconds=0, algorithms={"phased": {}})
    command = [*OFFSWEEP_COMMAND, "sweep", save_spec(spec), "--out", "store", "--cpus", "1"]
    drivers = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [driver.wait(timeout=300) for driver in drivers] == [0, 0]
    assert read_committed_files("store") == read_committed_files(
        run_in_process(spec, "reference")[0]
    )


class FlakyFileSystem:
    """The local file system, with each call failing with `failure_probability` (fixed seed)."""

    type_name = "flaky"

    def __init__(self, failure_probability):
        self._file_system = fs.LocalFileSystem()
        self._failure_probability = failure_probability
        self._rng = random.Random(0)
        self.failure_count = 0

    def __getattr__(self, name):
        if self._rng.random() < self._failure_probability:
            self.failure_count += 1
            raise OSError(errno.EIO, "injected I/O error")
        return getattr(self._file_system, name)


def test_transient_storage_errors_are_retried_and_a_persistent_one_is_reported(monkeypatch):
    file_system = FlakyFileSystem(failure_probability=0.25)
    with patch_file_system(file_system):
        run_in_process(tiny(steps=200))
    assert file_system.failure_count > 5
    assert read_committed_files("store") == read_committed_files(
        run_in_process(tiny(steps=200), "reference")[0]
    )

    monkeypatch.setenv(RETRY_TIMEOUT_ENV_VAR, "0.2")
    failing_file_system = FlakyFileSystem(failure_probability=1)
    failing_directory = replace(StorageDirectory.from_uri("store"), file_system=failing_file_system)
    expected_pattern = r"store/done/? kept failing for 0.2 s.*injected I/O error"
    with pytest.raises(offsweep.StorageError, match=expected_pattern):
        Store(failing_directory).get_committed_attempts()


# Runs "$@", fills the disk after its first checkpoint, then frees space and reruns it.
FILL_DISK_SCRIPT = """
mount -t tmpfs -o size=20m tmpfs disk
"$@" & sweep=$!
until ls disk/store/stages/*/*/checkpoint-* > /dev/null 2>&1; do sleep 0.05; done
cp /dev/zero disk/filler 2> /dev/null
wait $sweep; echo "stopped with $?"
rm disk/filler
"$@" > /dev/null && cp -r disk/store store
"""


@pytest.mark.skipif(
    not shutil.which("unshare") or os.geteuid(), reason="mounting a tmpfs requires root and unshare"
)
@pytest.mark.durability
def test_persistently_full_disk_stops_the_sweep_without_data_loss():
    Path("disk").mkdir()
    spec = tiny(steps=1200, checkpoint_seconds=0)
    sweep_command = [*OFFSWEEP_COMMAND, "sweep", save_spec(spec), "--out", "disk/store"]
    result = subprocess.run(
        ["unshare", "--mount", "bash", "-c", FILL_DISK_SCRIPT, "script-name", *sweep_command],
        env=os.environ | {RETRY_TIMEOUT_ENV_VAR: "2"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.stdout == "stopped with 1\n"
    assert "No space left on device" in result.stderr
    assert "Traceback" not in result.stderr
    assert read_committed_files("store") == read_committed_files(
        run_in_process(spec, "reference")[0]
    )


@pytest.mark.parametrize("uri", ["s3://AKIA:se/cr+et@bucket/runs", "abfs://a/b?sv=1&sig=se/cr+et"])
def test_store_uri_with_credentials_is_rejected_without_echoing_them(uri):
    with pytest.raises(offsweep.InputError, match="contains credentials") as error_info:
        offsweep.status(uri)
    assert "se/cr+et" not in str(error_info.value)
