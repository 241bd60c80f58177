"""Validation and packaging that happen before a sweep is submitted to a cluster."""

import json
from pathlib import Path

import pytest

import offsweep
from offsweep.execution.cluster import working_directory
from offsweep.execution.ray_tune import resources
from offsweep.planning.planner import make_plan
from tests.cluster import project
from tests.support import tiny


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"detach": True}, "--detach needs a cluster"),
        ({"address": "ray://127.0.0.1:10001"}, "is not a valid cluster address"),
        ({"address": "127.0.0.1"}, "is not a valid cluster address"),
        ({"address": "http://127.0.0.1:port"}, "is not a valid cluster address"),
        ({"address": "http://me:secret@127.0.0.1:9"}, "the address contains credentials"),
        ({"address": "http://127.0.0.1:9"}, "is `ray dashboard` forwarding its port"),
        ({"device": "cuda"}, "cuda is not a device"),
        ({"population": 0}, "population is 0"),
        (
            {"device": "cpu", "overrides": {"precision": "tf32"}},
            "requires a GPU, but device is cpu",
        ),
    ],
)
def test_invalid_execution_options_are_rejected(options, message):
    with pytest.raises(offsweep.InputError, match=message):
        offsweep.sweep(tiny(), "store", quiet=True, **options)
    assert not list(Path("store").glob("done/*"))  # no stage was committed


def test_the_working_directory_contains_only_the_required_code_and_files(tmp_path):
    spec = project.write_project(tmp_path)
    # `lab` is the package of the project's environment.
    Path("unrelated.py").touch()
    Path("lab/.env").write_text("PASSWORD=1")
    Path("lab/table.csv").write_text("1,2")
    with Path("lab/huge.bin").open("wb") as file:
        file.truncate(working_directory.MAX_DATA_FILE_BYTES + 1)
    upload_directory = tmp_path / "upload"
    working_directory.build_working_directory(make_plan(spec).inputs, upload_directory)
    assert sorted(file.name for file in upload_directory.rglob("*") if file.is_file()) == [
        "__init__.py",
        "gravity.txt",
        "table.csv",
        "throttled.py",
        "worlds.py",
    ]


def test_autoscaler_resources_are_read_from_the_node_types(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert not +resources.get_autoscaler_resources()  # unary + drops a Counter's zero counts
    node_types = {
        "head": {"resources": {"CPU": 0}, "max_workers": 0},
        "cpu": {"resources": {"CPU": 8}, "max_workers": 50},
        "gpu": {"resources": {"CPU": 4, "GPU": 1}, "max_workers": 0},
        "unspecified": {"resources": {}, "max_workers": 2},
    }
    config = {"max_workers": 10, "available_node_types": node_types}
    Path("ray_bootstrap_config.yaml").write_text(json.dumps(config))
    # "cpu": 10 workers (the cluster's max_workers) × 8 CPUs. "unspecified": 2 × the default 1 CPU.
    assert +resources.get_autoscaler_resources() == {"CPU": 82}


FAILING_RAY_SOURCE = """
class exceptions:
    class AuthenticationError(ConnectionError): ...

def init(*args, **options):
    raise {error}
"""


@pytest.mark.parametrize(
    ("address", "error", "message"),
    [
        (None, "PermissionError(13, 'denied', '/ray')", "Ray cannot start.*denied: '/ray'"),
        ("auto", "PermissionError(13, 'denied', '/ray')", "Ray cannot start.*denied: '/ray'"),
        ("auto", "exceptions.AuthenticationError()", "the cluster at auto requires a token"),
    ],
)
def test_only_an_authentication_error_is_reported_as_a_token_error(
    tmp_path, monkeypatch, address, error, message
):
    """The driver process imports a fake `ray` module, so Ray is not started or contacted."""
    Path("ray.py").write_text(FAILING_RAY_SOURCE.format(error=error))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", "absent")
    with pytest.raises(offsweep.InputError, match=message):
        offsweep.sweep(tiny(), "store", address=address, quiet=True)
