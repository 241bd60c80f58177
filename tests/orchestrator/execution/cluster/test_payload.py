"""A Ray job's payload, and the checks that the head node runs before unpickling it."""

import json
import pickle
import random
import sys
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import pytest

import offsweep
from offsweep.api import job_entrypoint
from offsweep.execution.cluster import job_protocol, payload, working_directory
from offsweep.execution.preflight import PreflightCheck, get_software_versions
from offsweep.planning.planner import ClusterInputs
from offsweep.storage.store import Store
from tests.support import save_spec, tiny


def test_the_size_limit_equals_the_ray_dashboard_limit():
    from ray._private.ray_constants import DASHBOARD_CLIENT_MAX_SIZE

    assert working_directory.MAX_JOB_UPLOAD_BYTES == DASHBOARD_CLIENT_MAX_SIZE


def test_files_over_the_size_limit_are_rejected():
    with Path("model.xml").open("wb") as file:
        file.truncate(101 * 2**20)
    inputs = ClusterInputs(
        dataset_nodes=[], import_paths=[], environment_files=["model.xml"], data_files=[]
    )
    with pytest.raises(offsweep.InputError, match="101 MiB, and at most 100 MiB"):
        working_directory.build_working_directory(inputs, Path("upload"))


def test_the_size_limit_applies_to_the_whole_archive(tmp_path, monkeypatch):
    # The incompressible file is 1 byte under the limit, and the zip headers exceed that margin.
    monkeypatch.setattr(payload, "MAX_JOB_UPLOAD_BYTES", 2**20)
    (tmp_path / "upload").mkdir()
    (tmp_path / "upload" / job_protocol.PAYLOAD_FILENAME).write_bytes(
        random.Random(0).randbytes(2**20 - 1)
    )
    with pytest.raises(offsweep.InputError, match="must be less than 1 MiB"):
        payload.create_archive(tmp_path / "upload")


def test_the_payload_of_tune_round_trips_without_referring_to_pathlib():
    spec = save_spec(tiny(algorithms={"phased": {"alpha": [1, 2]}}))
    with mock.patch("offsweep.api.tune.launch_workflow") as launch:
        offsweep.tune(spec, "store")
    workflow, plan = launch.call_args.args[:2]
    pickled = payload.serialize_payload((workflow, plan))
    assert b"pathlib" not in pickled  # its module layout differs between Python versions
    restored_workflow, restored_plan = pickle.loads(pickled)
    restored_path = restored_workflow.args[0].spec.raw_spec.base_directory
    assert restored_path == Path.cwd()
    assert restored_plan.manifest == plan.manifest


def test_a_different_python_version_is_rejected_before_the_workflow_is_unpickled():
    Store.open("store").create_if_missing()
    major, minor = sys.version_info[:2]
    expected_versions = get_software_versions() | {"Python": f"{major}.{minor + 2}"}
    preflight_check = PreflightCheck("store", "offsweep.json", expected_versions)
    Path(job_protocol.PREFLIGHT_CHECK_FILENAME).write_text(json.dumps(asdict(preflight_check)))
    Path(job_protocol.PAYLOAD_FILENAME).write_bytes(b"not a pickle")
    message = f"has Python {major}.{minor}, but the sweep was planned with {major}.{minor + 2}"
    with pytest.raises(offsweep.InputError, match=message):
        job_entrypoint.main()
