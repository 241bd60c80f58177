"""`clean`: which files it deletes and which it keeps.

An attempt is one execution of a stage. It is abandoned if it stopped without a commit record.
"""

import os
import shutil
import time
from pathlib import Path

import pytest

import offsweep
from offsweep.core.progress import run_to_completion
from offsweep.storage.heartbeat import HeartbeatWriter
from offsweep.storage.store import Store, generate_id
from tests.support import create_attempt, read_committed_files, run_cli, run_in_process, tiny

SPEC = tiny(steps=400)


@pytest.fixture
def abandoned_stage(tmp_path):
    """A store and its BC stage's node, with three leftover files that are two hours old.

    They are two abandoned attempts' checkpoints, at steps 100 and 200, and a temporary .part file.
    """
    store, plan = run_in_process(SPEC, stop_before=lambda node: node.name == "clone")
    bc_node = next(node for node in plan.nodes.values() if node.name == "clone")
    for _ in range(2):  # each attempt resumes from the previous one, and runs 100 steps
        next(create_attempt(store, [bc_node], tmp_path, checkpoint_seconds=0))
    Path("store/done/abc.2027.1234abcd.part").write_text("{")  # an interrupted atomic write
    two_hours_ago = time.time() - 7200
    for path in Path("store").rglob("*"):
        os.utime(path, (two_hours_ago, two_hours_ago))
    return store, bc_node


def list_checkpoint_steps():
    return sorted(int(path.name.split("-")[1]) for path in Path("store").rglob("checkpoint-*"))


def count_attempt_directories():
    return len(list(Path("store").glob("stages/*/*")))


def test_unfinished_stage_keeps_its_latest_checkpoint(abandoned_stage, tmp_path):
    store, bc_node = abandoned_stage
    result = offsweep.clean("store")
    assert len(result.removed) == 2  # the checkpoint at step 100, and the .part file
    assert len(result.resume_checkpoints) == 1
    assert list_checkpoint_steps() == [200]
    commit_records = run_to_completion(create_attempt(store, [bc_node], tmp_path))
    assert commit_records[0].facts["resumed_from"] == 200


def test_previous_checkpoint_is_kept_if_the_latest_is_corrupt(abandoned_stage):
    next(Path("store").rglob("checkpoint-200-*")).write_bytes(b"truncated")
    offsweep.clean("store", older_than=0)
    assert list_checkpoint_steps() == [100]


def test_committed_stage_keeps_only_its_artifacts(abandoned_stage):
    expected_artifacts = read_committed_files(run_in_process(SPEC)[0])
    Path("store/notes.txt").write_text("user data")
    assert "Would remove 3 file(s)" in run_cli("clean", "store", "--dry-run").stdout
    assert list_checkpoint_steps() == [100, 200]
    assert "Removed 3 file(s)" in run_cli("clean", "store").stdout
    assert (list_checkpoint_steps(), read_committed_files("store")) == ([], expected_artifacts)
    assert count_attempt_directories() == len(expected_artifacts)  # one per stage
    assert offsweep.clean("store", older_than=0).removed == []
    assert Path("store/notes.txt").exists()


def test_files_of_a_possibly_running_attempt_are_kept(abandoned_stage):
    store, bc_node = abandoned_stage
    assert len(offsweep.clean("store", older_than=180).possibly_in_use) == 3  # 180 minutes
    with HeartbeatWriter(
        store, "sweep", get_progress=lambda: ({bc_node.key: 0.5}, None)
    ) as heartbeat:
        assert offsweep.clean("store", older_than=0).removed == ["done/abc.2027.1234abcd.part"]
        assert store.directory.exists(heartbeat.heartbeat_path)
    assert list_checkpoint_steps() == [100, 200]


def test_nonexistent_store_is_rejected_and_not_created():
    with pytest.raises(offsweep.InputError, match="there is no store"):
        offsweep.clean("absent")
    assert not Path("absent").exists()


def read_stage_files():
    return {path: path.read_bytes() for path in Path("store/stages").rglob("*") if path.is_file()}


def delete_first_commit_record():
    min(Path("store/done").iterdir()).unlink()


def truncate_commit_records():
    for path in Path("store/done").iterdir():
        path.write_bytes(path.read_bytes()[:40])


def mark_all_attempts_corrupt():
    store = Store.open("store")
    for key, attempt_id in store.get_committed_attempts().items():
        store.mark_corrupt(key, attempt_id)


@pytest.mark.parametrize(
    ("apply_corruption", "has_non_redundant_outputs"),
    [
        (lambda: shutil.rmtree("store/done"), True),
        (delete_first_commit_record, True),
        (mark_all_attempts_corrupt, True),
        (truncate_commit_records, False),
        (lambda: shutil.rmtree("store/sweeps"), False),
    ],
)
def test_no_artifact_is_deleted_if_records_are_missing_or_corrupt(
    apply_corruption, has_non_redundant_outputs
):
    run_in_process(tiny())
    expected = read_stage_files()
    apply_corruption()
    result = offsweep.clean("store", older_than=0)
    assert (result.removed, read_stage_files()) == ([], expected)
    assert bool(result.non_redundant_outputs) == has_non_redundant_outputs


def test_store_copied_without_its_commit_records_is_reported_and_loses_no_artifact():
    expected = read_committed_files(run_in_process(tiny())[0])
    shutil.move("store/done", "done")
    assert "check that the copy is complete" in run_cli("clean", "store", "--older-than", 0).stdout
    shutil.move("done", "store/done")
    assert read_committed_files("store") == expected


def test_uncommitted_file_is_deleted_only_if_it_is_a_prefix_of_a_verified_artifact():
    store, plan = run_in_process(tiny())
    key = next(key for key, node in plan.nodes.items() if node.name == "clone")
    artifacts = read_committed_files(store)[key]
    attempt_id = generate_id()
    copies = {
        "policy.safetensors": artifacts["policy.safetensors"],
        "log.parquet": artifacts["log.parquet"][:10],
    }
    store.write(key, attempt_id, copies | {"weights.safetensors": b"from other hardware"})
    committed_path = Path(
        f"store/stages/{key}/{store.get_committed_attempts()[key]}/weights.safetensors"
    )

    committed_path.write_bytes(b"corrupt")  # now none of that attempt's artifacts is verified
    assert offsweep.clean("store", older_than=0).removed == []
    committed_path.write_bytes(artifacts["weights.safetensors"])
    result = offsweep.clean("store", older_than=0)
    assert result.removed == [
        f"stages/{key}/{attempt_id}/{filename}" for filename in sorted(copies)
    ]
    assert result.non_redundant_outputs == [f"stages/{key}/{attempt_id}/weights.safetensors"]


def test_corrupt_attempt_is_deleted_after_its_stage_is_recomputed():
    expected = read_committed_files(run_in_process(tiny())[0])
    next(Path("store").glob("stages/*/*/episodes.parquet")).write_bytes(b"corrupt")
    mark_all_attempts_corrupt()
    run_in_process(tiny())
    offsweep.clean("store", older_than=0)
    assert read_committed_files("store") == expected
    assert count_attempt_directories() == len(expected)  # one per stage


def test_files_of_other_programs_are_kept():
    store, _ = run_in_process(tiny())
    key = min(store.get_committed_attempts())
    for path in "stages/a/b/c", f"stages/{key}/notes", "running/notes", "probes/x", "video.part":
        store.directory.write(path, b"user data")
    assert offsweep.clean("store", older_than=0).removed == []


def test_read_only_commands_do_not_modify_a_corrupt_store(abandoned_stage):
    def read_modification_times():
        paths = [Path("store"), *Path("store").rglob("*")]
        return {path: path.stat().st_mtime_ns for path in paths}

    next(Path("store").glob("stages/*/*/dataset.hdf5")).write_bytes(b"corrupt")
    expected = read_modification_times()
    assert offsweep.clean("store", dry_run=True).removed
    assert "is corrupt" in offsweep.status("store").rows[0].detail
    assert offsweep.dry_run(SPEC, "store").missing[0].corruption_message
    assert read_modification_times() == expected
