"""Opening a store, its format version, and which attempt and manifest it reads.

An attempt is one execution of a stage. A manifest lists the datasets and runs of a sweep.
"""

import shutil
from pathlib import Path

import pytest

import offsweep
from offsweep import InputError
from offsweep.storage.store import CorruptArtifactError, Store
from tests.support import (
    REPOSITORY_ROOT,
    read_commit_records,
    read_committed_files,
    run_in_process,
    tiny,
)


def test_non_empty_directory_that_is_not_a_store_is_rejected_and_not_modified():
    Path("documents").mkdir()
    Path("documents/thesis.tex").write_text("user data")
    with pytest.raises(InputError, match=r"not an offsweep store.*thesis\.tex"):
        offsweep.sweep(tiny(), "documents")
    with pytest.raises(InputError, match="is a file"):
        offsweep.sweep(tiny(), "documents/thesis.tex")
    run_in_process(tiny())
    with pytest.raises(InputError, match="is not a report"):
        offsweep.report("store", "documents")
    assert {path.name: path.read_text() for path in Path("documents").iterdir()} == {
        "thesis.tex": "user data"
    }


@pytest.mark.parametrize(
    "invalid_arguments", [{"spec": tiny(seeds=0)}, {"spec": tiny(), "name": "../up"}]
)
def test_invalid_arguments_create_no_store(invalid_arguments):
    with pytest.raises(InputError):
        offsweep.sweep(out="store", **invalid_arguments)
    assert not Path("store").exists()


def test_newer_format_version_is_rejected():
    Path("store").mkdir()
    Path("store/offsweep.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="upgrade offsweep"):
        Store.open("store")


def test_earliest_started_attempt_is_selected_regardless_of_commit_order():
    store, _ = run_in_process(tiny())
    key, commit_record = read_commit_records(store).popitem()
    # An id begins with the year in which its attempt started: these sort around the real one.
    for attempt_id in "1999", "9999":
        store.commit_attempt(commit_record.model_copy(update={"attempt": attempt_id}))
    assert store.get_committed_attempts()[key] == "1999"


def test_partially_written_commit_record_is_ignored():
    store, _ = run_in_process(tiny())
    expected_attempts = store.get_committed_attempts()
    Path("store/done/abc.2027.1234.part").write_text("{")
    assert store.get_committed_attempts() == expected_attempts


def test_corrupt_artifact_is_never_used():
    store, _ = run_in_process(tiny())
    next(Path("store").glob("stages/*/*/episodes.parquet")).write_bytes(b"corrupt")
    with pytest.raises(CorruptArtifactError, match="is corrupt or missing"):
        read_committed_files(store)
    assert list(offsweep.report("store").runs["status"]) == ["failed"]


def test_distinct_manifests_are_kept_and_the_latest_is_read():
    for seed_count in 1, 1, 2:
        store, _ = run_in_process(tiny(seeds=seed_count))
    manifest_paths = list(Path("store/sweeps/sweep").iterdir())
    assert len(manifest_paths) == 2
    assert len(store.read_manifest().runs) == 2
    run_in_process(tiny(), name="second")  # the first sweep has the default name, `sweep`
    with pytest.raises(InputError, match="second, sweep; choose one"):
        store.read_manifest()


def test_file_uri_and_local_path_open_the_same_store(tmp_path):
    run_in_process(tiny(), (tmp_path / "store").as_uri())
    assert len(Store.open("store").get_committed_attempts()) == 3  # dataset, BC and evaluation


def test_format_version_1_store_is_fully_readable():
    shutil.copytree(REPOSITORY_ROOT / "tests/formats/store-1", "old")
    runs = offsweep.report("old").runs
    assert list(runs["status"]) == ["done"]
    assert runs["return"][0] == pytest.approx(7.005343)

    # Changing alpha trains a new actor, which must read the stored dataset and weights.
    spec = Store.open("old").read_manifest().spec | {"alpha": 1, "clone_loss": "norm"}
    missing_stages = offsweep.dry_run(spec, "old").missing
    assert [stage.node.name for stage in missing_stages] == ["actor", "evaluation"]
    store, _ = run_in_process(spec, "old")
    assert {commit_record.status for commit_record in read_commit_records(store).values()} == {
        "done"
    }
