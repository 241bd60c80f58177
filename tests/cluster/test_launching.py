"""Launching a sweep from a machine that shares no file system with the cluster, and its errors."""

import shutil
import time
from pathlib import Path

import pytest

import offsweep
from tests.cluster import project
from tests.cluster.hosts import HOME, wait_until
from tests.cluster.manual_cluster import DASHBOARD_URL, HEAD_ADDRESS, TOKEN, start_cluster
from tests.s3 import SECRET_KEY

WRONG_TOKEN = "f" * 64
WRONG_TOKEN_ENV = {"RAY_AUTH_TOKEN": WRONG_TOKEN}
NO_TOKEN_ENV = {"RAY_AUTH_TOKEN_PATH": "absent"}


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("hosts")) as network:
        for host in (network.laptop, network.head):
            project.write_project(host.home, steps=20)
        yield network


def run_rejected_sweep(host, *options, out="s3://bucket/rejected", env=None):
    """Run a sweep that must exit promptly with code 2, and return its last line of stderr."""
    start_time = time.monotonic()
    result = host.run_command(
        "offsweep", "sweep", "spec.yaml", "--out", out, *options, env=env, check=False
    )
    assert time.monotonic() - start_time < 60
    assert result.returncode == 2, result.stderr
    assert not any(text in result.stderr for text in ("Traceback", TOKEN, SECRET_KEY, WRONG_TOKEN))
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("address", "env", "expected_message"),
    [
        ("http://10.77.0.99:8265", None, "cannot connect to"),  # no such host
        ("10.77.0.10:9", None, "cannot connect to"),  # a closed port of the head node
        ("http://10.77.0.10:22", None, "does not respond as a Ray dashboard"),  # the head's sshd
        (DASHBOARD_URL, WRONG_TOKEN_ENV, "rejected the token"),
        (DASHBOARD_URL, NO_TOKEN_ENV, "requires a token"),
    ],
)
def test_a_connection_error_states_its_cause(network, address, env, expected_message):
    assert expected_message in run_rejected_sweep(network.laptop, "--address", address, env=env)


@pytest.mark.parametrize(
    ("env", "expected_message"),
    [(WRONG_TOKEN_ENV, "rejected the token"), (NO_TOKEN_ENV, "requires a token")],
)
def test_a_driver_on_the_head_node_is_rejected_without_the_correct_token(
    network, env, expected_message
):
    assert expected_message in run_rejected_sweep(network.head, "--address", HEAD_ADDRESS, env=env)


@pytest.mark.cluster
def test_an_error_opening_the_store_states_its_cause(network):
    assert "there is no bucket absent" in run_rejected_sweep(network.laptop, out="s3://absent/runs")
    assert "SIGNATURE" in run_rejected_sweep(network.laptop, env={"AWS_SECRET_ACCESS_KEY": "wrong"})
    assert "cannot be opened" in run_rejected_sweep(
        network.laptop, env={"AWS_ENDPOINT_URL": "http://s3:9"}
    )


def test_a_store_local_to_the_laptop_is_rejected_before_detaching(network):
    message = run_rejected_sweep(network.laptop, "--address", DASHBOARD_URL, "--detach", out="runs")
    assert f"the node head cannot find the store {HOME}/runs" in message


@pytest.mark.cluster
def test_a_store_local_to_the_head_stops_the_sweep_and_status_says_why(network):
    project.enable_throttling(network.nodes)
    options = "--address", "auto", "--set", "seeds=3", "--set", "steps=4000"
    assert "cannot find the store" in run_rejected_sweep(network.head, *options, out="runs")
    project.disable_throttling(network.nodes)
    status = network.head.run_command("offsweep", "status", "runs").stdout
    assert "Its last command stopped because the node worker" in status  # worker1 or worker2
    assert not any((worker.home / "runs").exists() for worker in network.workers)


@pytest.mark.cluster
def test_requesting_a_gpu_fails_if_no_node_has_one(network):
    message = run_rejected_sweep(
        network.laptop, "--address", DASHBOARD_URL, "--detach", "--device", "gpu"
    )
    assert "no node of the cluster has a GPU" in message


def test_a_cluster_with_different_source_code_is_rejected(network):
    shutil.copytree(Path(offsweep.__file__).parent, network.laptop.home / "edited" / "offsweep")
    with (network.laptop.home / "edited" / "offsweep" / "policy.py").open("a") as file:
        file.write("EDITED = True\n")
    message = run_rejected_sweep(
        network.laptop, "--address", DASHBOARD_URL, env={"PYTHONPATH": f"{HOME}/edited"}
    )
    assert "but the sweep was planned with" in message


def test_a_users_dataset_algorithm_and_environment_are_uploaded(network, tmp_path):
    store = "s3://bucket/custom"
    result = network.laptop.run_command(
        "offsweep", "sweep", "spec.yaml", "--out", store, "--address", DASHBOARD_URL
    )
    assert "0 running, 0 waiting, after" in result.stderr  # the job's last progress line
    assert f"Report: {store}/reports/spec/report.html" in result.stdout
    local_store = project.download_store(network.laptop, store)
    project.assert_matches_local_run(local_store, network.laptop.home, tmp_path)
    project.assert_contains_no_secrets(local_store, TOKEN)


@pytest.mark.cluster
def test_tune_with_detach_runs_as_a_job_when_launched_on_the_head(network):
    store = "s3://bucket/search"
    search_override = "algorithms={throttled: {use: 'throttled.py:Throttled', beta: [1, 2]}}"
    overrides = "--set", search_override, "--set", "tune.confirmation_seeds=6"
    options = *overrides, "--address", "auto", "--detach"
    result = network.head.run_command("offsweep", "tune", "spec.yaml", "--out", store, *options)
    assert "ray job stop" in result.stdout

    def has_job_exited():
        return not any("job_entrypoint" in line for line in network.head.list_processes().values())

    wait_until(has_job_exited, "the search to finish", timeout_seconds=240)
    local_store = project.download_store(network.laptop, store)
    best_spec = (local_store / "reports/spec/best.yaml").read_text()
    assert "use: throttled.py:Throttled" in best_spec
    assert HOME not in best_spec  # no absolute path


@pytest.mark.cluster
def test_diagnose_and_ope_run_as_jobs_on_a_users_own_code(network):
    store, address_options = "s3://bucket/analyses", ("--address", DASHBOARD_URL)
    network.laptop.run_command(
        "offsweep", "sweep", "spec.yaml", "--out", store, "--set", "seeds=1", *address_options
    )
    diagnosis = network.laptop.run_command("offsweep", "diagnose", store, *address_options)
    assert "Held-out TD error" in diagnosis.stdout
    ope_output = network.laptop.run_command(
        "offsweep", "ope", store, "--set", "steps=20", *address_options
    ).stdout
    assert "True value" in ope_output and "gave no result" not in ope_output
