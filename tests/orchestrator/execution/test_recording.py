"""A command with invalid input leaves the latest manifest, diagnosis and OPE record unchanged."""

import shutil
from pathlib import Path
from unittest import mock

import pytest

import offsweep
from offsweep import InputError
from offsweep.cli.output import show_status
from offsweep.diagnosis.records import DiagnosisRecord
from offsweep.execution.messages import ExecutionRequest
from offsweep.execution.recording import record_with_rollback
from offsweep.policy_evaluation.records import OPERecord
from offsweep.storage.store import Store, generate_id
from tests.support import compute_in_process, disable_ray, run_in_process, tiny

SPEC = tiny(algorithms={"phased": {}})
LARGER_SPEC = SPEC | {"seeds": 2}
OTHER_DATASET_SPEC = SPEC | {"datasets": [{"ref": "det:hopper-medium", "transitions": 300}]}
SEARCH_SPEC = tiny(algorithms={"phased": {"alpha": [1, 2]}})
COMMANDS = {
    "sweep": lambda **options: offsweep.sweep(OTHER_DATASET_SPEC, "store", **options),
    "new sweep": lambda **options: offsweep.sweep(LARGER_SPEC, "store", name="new", **options),
    "tune": lambda **options: offsweep.tune(SEARCH_SPEC, "store", **options),
    "diagnose": lambda **options: offsweep.diagnose("store", **options),
    "ope": lambda **options: offsweep.ope("store", **options),
}


@pytest.fixture(scope="module")
def finished_store(tmp_path_factory):
    store, _ = run_in_process(SPEC, tmp_path_factory.mktemp("finished") / "store")
    # An empty record of each analysis.
    for record in (
        DiagnosisRecord(critics=[], strays={}, notes=[]),
        OPERecord(settings={}, valuations={}),
    ):
        store.get_history("sweep", type(record)).append(record, generate_id())
    return store


@pytest.fixture
def store(finished_store):
    shutil.copytree(finished_store.directory.path, "store")
    return Store.open("store")


def list_record_paths():
    directories = "sweeps", "diagnoses", "appraisals"  # `appraisals` holds the OPE records
    return {path for name in directories for path in Path("store", name).glob("*/*")}


def reject_on_worker(computed_kinds=()):
    """Mock the driver: compute the first stage whose kind is in `computed_kinds`, then raise."""

    def run_fake_driver(request: ExecutionRequest, temporary_directory, on_message):
        nodes = [node for node in request.nodes if node.kind in computed_kinds]
        compute_in_process(Store.open(request.preflight_check.store_uri), nodes[:1])
        raise InputError("the node has no GPU")

    return mock.patch("offsweep.execution.executor.run_driver", run_fake_driver)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_rejected_command_records_nothing(store, command):
    expected = list_record_paths()
    for options, message in [
        ({"detach": True}, "--detach needs a cluster"),
        ({"address": "127.0.0.1"}, "is not a valid cluster address"),
        ({"address": "http://me:secret@127.0.0.1"}, "contains credentials"),
    ]:
        with pytest.raises(InputError, match=message):
            COMMANDS[command](quiet=True, **options)
        assert list_record_paths() == expected
    with reject_on_worker(["collect"]), pytest.raises(InputError, match="no GPU"):
        COMMANDS[command](quiet=True)
    assert list_record_paths() == expected
    assert store.list_sweeps_or_raise() == ["sweep"]


def test_a_sweep_that_has_trained_a_stage_keeps_its_manifest(store):
    with reject_on_worker(["train"]), pytest.raises(InputError, match="no GPU"):
        offsweep.sweep(LARGER_SPEC, "store", quiet=True)
    assert [row.status for row in offsweep.status("store").rows] == ["done", "waiting"]


def test_status_gives_the_reason_for_a_rejection_until_the_sweep_succeeds(capsys):
    with reject_on_worker(), pytest.raises(InputError):
        offsweep.sweep(tiny(), "store", quiet=True)
    for sweep_name in None, "sweep":
        show_status(offsweep.status("store", sweep=sweep_name))
        assert "stopped because the node has no GPU" in capsys.readouterr().out
    run_in_process(tiny())
    with disable_ray():
        offsweep.sweep(tiny(), "store", quiet=True)
    assert offsweep.status("store").errors == {}


def test_a_record_is_appended_again_if_a_concurrent_command_rolls_it_back(store):
    manifest = store.read_manifest().model_copy(update={"caveats": ["newer"]})
    # The rejected command appends the manifest first, and fails while the other one is running.
    rejected_command = record_with_rollback(store, "sweep", manifest, missing=[])
    rejected_command.__enter__()
    with record_with_rollback(store, "sweep", manifest, missing=[]):
        rejected_command.__exit__(InputError, InputError("rejected"), None)
        assert store.read_manifest() != manifest
    assert store.read_manifest() == manifest
