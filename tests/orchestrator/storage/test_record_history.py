"""A store with unrelated or corrupt files, and what `status` and `--dry-run` predict for it.

A record is a JSON file that a command appends to a sweep's history, such as a manifest. A commit
record marks a stage as finished. The BC stage is named `clone`, and the sweep `sweep`.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

import offsweep
from offsweep import InputError
from offsweep.core.progress import run_to_completion
from offsweep.diagnosis.records import DiagnosisRecord
from offsweep.planning.stage_node import CodeVersion, StageNode
from offsweep.policy_evaluation.records import OPERecord
from offsweep.runners.context import StageResult
from offsweep.storage.manifest import Manifest
from offsweep.storage.store import Store, generate_id
from tests.orchestrator.storage.helpers import get_stage_file_path
from tests.support import create_attempt, disable_ray, run_cli, run_in_process, tiny

SPEC = tiny(algorithms={"phased": {}})
# Minimal records: only their types matter here.
DIAGNOSIS_RECORD = DiagnosisRecord(critics=[], strays={}, notes=[])
OPE_RECORD = OPERecord(settings={"gamma": 0.9}, valuations={})


@pytest.fixture(scope="module")
def finished_store(tmp_path_factory):
    store, _ = run_in_process(SPEC, tmp_path_factory.mktemp("finished") / "store")
    return store


@pytest.fixture
def store(finished_store: Store):
    shutil.copytree(finished_store.directory.path, "store")
    return Store.open("store")


@pytest.fixture
def skip_report(monkeypatch):
    """Disable the report, which takes longer than the sweeps in these tests."""
    monkeypatch.setattr("offsweep.api.launch.report", lambda *args, **options: None)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_unrelated_files_are_ignored(store: Store):
    store.append_record("sweep", DIAGNOSIS_RECORD)
    store.append_record("sweep", OPE_RECORD)
    expected_rows = offsweep.status("store").rows
    expected_attempts = store.get_committed_attempts()
    directory_paths = [
        *("sweeps", "sweeps/other", "sweeps/.git"),
        *("sweeps/sweep", "diagnoses/sweep", "appraisals/sweep"),  # appraisals: OPE records
        *("failed", "running", "done"),
    ]
    for relative_path in directory_paths:
        directory = Path("store", relative_path)
        directory.mkdir(exist_ok=True)
        backup_names = [
            f"{path.name}{suffix}" for path in directory.iterdir() for suffix in ("~", ".bak")
        ]
        # `zz` sorts after every record, and the byte 0xff is not valid UTF-8.
        for filename in *backup_names, "zz notes.txt", "._x.json", "zz.json", os.fsdecode(b"\xff"):
            (directory / filename).write_bytes(b"\xff\x00")
        (directory / "zzz").mkdir()
        (directory / f"{generate_id()}.json").mkdir()

    assert (offsweep.status("store").rows, store.get_committed_attempts()) == (
        expected_rows,
        expected_attempts,
    )
    assert (
        store.list_sweeps_or_raise(),
        store.read_failures(),
        len(list(store.iter_manifests())),
    ) == (["sweep"], {}, 1)
    assert store.read_latest_record("sweep", DiagnosisRecord) == DIAGNOSIS_RECORD
    assert store.read_latest_record("sweep", OPERecord) == OPE_RECORD
    assert offsweep.dry_run(SPEC, "store").missing == []
    assert offsweep.clean("store", older_than=0).removed == []
    with disable_ray():
        assert list(offsweep.sweep(SPEC, "store", quiet=True).runs["status"]) == ["done"]


def test_corrupt_latest_manifest_is_an_error_until_the_sweep_rewrites_it(store, skip_report):
    larger_spec = SPEC | {"seeds": 2}
    run_in_process(larger_spec)
    latest_path = max(Path("store/sweeps/sweep").iterdir())
    truncate_file(latest_path)
    result = run_cli("status", "store")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith(f"Error: {latest_path.absolute()} is corrupt; run the `sweep`")
    for command in offsweep.report, offsweep.diagnose, offsweep.ope:
        with pytest.raises(InputError, match=f"{latest_path.name} is corrupt"):
            command("store")

    offsweep.sweep(larger_spec, "store", quiet=True)
    assert [row.status for row in offsweep.status("store").rows] == ["done", "done"]


def test_corrupt_older_manifest_is_never_skipped_silently(store: Store, capsys):
    [earlier_path] = Path("store/sweeps/sweep").iterdir()
    store.append_manifest(store.read_manifest().model_copy(update={"caveats": ["newer"]}))
    truncate_file(earlier_path)
    with pytest.raises(InputError, match="its runs and seeds are unknown"):
        list(store.iter_manifests())
    offsweep.export("store", store.read_manifest().runs[0].id, "policy.safetensors")
    assert f"{earlier_path.name} is corrupt, so it is skipped" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("record", "command"), [(DIAGNOSIS_RECORD, "diagnose"), (OPE_RECORD, "ope")]
)
def test_report_does_not_fall_back_from_a_corrupt_analysis_record(store: Store, record, command):
    history = store.get_history("sweep", type(record))
    history.append(record, generate_id())
    truncated_json = record.model_dump_json().encode()[:9]
    history.directory.write(f"{generate_id()}.json", truncated_json)
    with pytest.raises(InputError, match=f"is corrupt; run the `{command}` command"):
        offsweep.report("store", reps=100)


def test_appended_record_is_the_latest_despite_clock_skew(store: Store):
    original_manifest = store.read_manifest()
    modified_manifest = original_manifest.model_copy(update={"caveats": ["x"]})
    future_id = "29990101T000000999999-ffffff"
    store.get_history("sweep", Manifest).append(modified_manifest, future_id)
    store.append_manifest(original_manifest)
    assert store.read_manifest() == original_manifest


def test_truncated_failure_or_heartbeat_file_is_tolerated(store: Store):
    commit_record_path = get_stage_file_path(store, "evaluation", filename=None)
    commit_record_path.unlink()
    key = commit_record_path.stem  # the file name is KEY.ATTEMPT_ID
    store.record_failure(key, "an older reason")
    store.directory.write(f"running/{generate_id()}.json", b'{"sweep": "sw')
    # A failure file that is truncated inside a UTF-8 character, and an empty one.
    for content, expected_suffix in ("β".encode()[:1], "\ufffd"), (b"", "is empty"):
        store.directory.write(f"failed/{key}.{generate_id()}", content)
        [row] = offsweep.status("store").rows
        assert row.status == "failed" and row.detail.endswith(expected_suffix)


def test_truncated_format_file_is_reported(store):
    truncate_file(Path("store/offsweep.json"))
    with pytest.raises(InputError, match=r"offsweep\.json is corrupt"):
        offsweep.status("store")


def remove_identity(path):
    record_fields = json.loads(path.read_text())
    path.write_text(json.dumps(record_fields | {"identity": {}}))


@pytest.mark.parametrize(
    ("apply_corruption", "stage_files", "expected_stage_names"),
    [
        # A stage file is (stage name, artifact file name or None for the commit record).
        (truncate_file, [("evaluation", None)], ["evaluation"]),
        # Without the parent's commit record, the inputs of its children cannot be verified.
        (truncate_file, [("critic", None)], ["critic", "actor"]),
        (remove_identity, [("clone", None)], ["clone", "critic", "actor"]),
        (Path.unlink, [("evaluation", "episodes.parquet")], ["evaluation"]),
        (truncate_file, [("actor", "policy.safetensors")], ["actor"]),
        (truncate_file, [("critic", "log.parquet")], ["critic"]),
        # Inputs are verified only for the stages that must run.
        (truncate_file, [("collection", "dataset.hdf5"), ("critic", "weights.safetensors")], []),
        (truncate_file, [("critic", "weights.safetensors"), ("evaluation", None)], ["evaluation"]),
        (
            truncate_file,
            [("actor", "snapshot-10.safetensors"), ("evaluation", None)],
            ["actor", "evaluation"],
        ),
        (
            Path.unlink,
            [("collection", "dataset.hdf5"), ("critic", "weights.safetensors"), ("actor", None)],
            ["collection", "critic", "actor", "evaluation"],
        ),
    ],
)
def test_status_and_dry_run_predict_the_recomputed_stages(
    store: Store, skip_report, apply_corruption, stage_files, expected_stage_names
):
    paths = [
        get_stage_file_path(store, stage_name, filename) for stage_name, filename in stage_files
    ]
    original_attempts = store.get_committed_attempts()
    for path in paths:
        apply_corruption(path)

    missing_stages = offsweep.dry_run(SPEC, "store").missing
    assert [stage.node.name for stage in missing_stages] == expected_stage_names
    [row] = offsweep.status("store").rows
    assert row.status == ("waiting" if expected_stage_names else "done")
    assert ("is corrupt or missing" in row.detail) == bool(expected_stage_names)
    assert all(
        stage.corruption_message in row.detail
        for stage in missing_stages
        if stage.corruption_message
    )

    with disable_ray():
        offsweep.sweep(SPEC, "store", quiet=True)
    recomputed_keys = {
        key
        for key, attempt_id in store.get_committed_attempts().items()
        if attempt_id != original_attempts[key]
    }
    assert recomputed_keys == {stage.node.key for stage in missing_stages}
    assert [row.status for row in offsweep.status("store").rows] == ["done"]


def measure_without_files(context):
    yield 1  # the completed fraction
    return StageResult(metadata={"value": 1})


def test_stage_without_artifacts_is_not_recomputed(store: Store, tmp_path):
    node = StageNode("measure", "facts", CodeVersion(f"{__name__}:measure_without_files", 1), {})
    [commit_record] = run_to_completion(create_attempt(store, [node], tmp_path))
    offsweep.clean("store", older_than=0)
    assert (commit_record.files, store.find_commit_record(node.key, parent_attempts={})) == (
        {},
        commit_record,
    )
    assert run_to_completion(create_attempt(store, [node], tmp_path)) == [commit_record]
