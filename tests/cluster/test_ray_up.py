"""Runs `ray up cluster-local.yaml` from a laptop host, as docs/cluster-setup.md describes."""

import json
import re
import sys
from contextlib import contextmanager

import pytest

from tests.cluster import project
from tests.cluster.hosts import HOME, ROOT, create_network, wait_until

pytestmark = pytest.mark.cluster

CONFIG_PATH = f"{HOME}/cluster-local.yaml"
DASHBOARD_URL = "http://127.0.0.1:8265"
STORE_URI = "s3://bucket/runs"

HTTP_GET_SCRIPT = """
import sys, requests
headers = {"Authorization": f"Bearer {sys.argv[2]}"} if sys.argv[2] else {}
try:
    response = requests.get(sys.argv[1], headers=headers, timeout=20)
    print(response.status_code, response.text)
except requests.ConnectionError:
    print(0, "no connection")
"""


def fill_config_template(text, **values):
    """Set the values on a cluster file's `# EDIT` lines, and change nothing else."""
    for name, value in values.items():
        pattern = rf"^(  {name}: &{name}) .*  # EDIT$"
        text, count = re.subn(pattern, rf"\1 {json.dumps(value)}", text, flags=re.MULTILINE)
        assert count == 1, f"{name} is not on exactly one `# EDIT` line"
    return text


def run_ray_up(network):
    text = fill_config_template(
        (ROOT / "cluster-local.yaml").read_text(),
        head=network.head.address,
        workers=[worker.address for worker in network.workers],
        user="root",
        key="~/.ssh/id_ed25519",
        environment=f"ln -sfT {sys.prefix} ~/offsweep-venv",  # the command that sets up the venv
    )
    (network.laptop.home / "cluster-local.yaml").write_text(text)
    network.laptop.run_command("ray", "up", "--yes", CONFIG_PATH, cwd=ROOT, timeout=240)


def open_tunnel(network):
    tunnel = network.laptop.start_command(
        "ray", "dashboard", CONFIG_PATH, cwd=ROOT, log_name="tunnel.log"
    )
    wait_until(
        lambda: send_get_request(network.laptop, f"{DASHBOARD_URL}/api/version")[0],
        "the tunnel",
        timeout_seconds=60,
    )
    return tunnel


def run_ray_down(network):
    network.laptop.run_command("ray", "down", "--yes", CONFIG_PATH, cwd=ROOT)


def read_token(network):
    return (network.laptop.home / ".ray" / "auth_token").read_text().strip()


def send_get_request(host, url, token=""):
    """Send a GET from `host`, and return its status and body. Status 0 means no connection."""
    result = host.run_command("python", "-c", HTTP_GET_SCRIPT, url, token)
    status, _, body = result.stdout.partition(" ")
    return int(status), body


def get_live_nodes(network):
    """Return IP address → CPU count for the nodes that the head reports as alive."""
    status, body = send_get_request(
        network.laptop, f"{DASHBOARD_URL}/api/v0/nodes", read_token(network)
    )
    nodes = json.loads(body)["data"]["result"]["result"] if status == 200 else []
    return {
        node["node_ip"]: node["resources_total"]["CPU"]
        for node in nodes
        if node["state"] == "ALIVE"
    }


def wait_for_nodes(network):
    wait_until(
        lambda: len(get_live_nodes(network)) == len(network.nodes),
        "both workers to join",
        timeout_seconds=90,
    )


def list_ray_processes(network):
    lines = [line for node in network.nodes for line in node.list_processes().values()]
    return [line for line in lines if "/ray/" in line or line.startswith("ray::")]


@contextmanager
def start_cluster(directory):
    """Yield a network on which Ray is running, all workers have joined, and the tunnel is open."""
    with create_network(directory) as network:
        run_ray_up(network)
        open_tunnel(network)
        wait_for_nodes(network)
        yield network


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("hosts")) as network:
        yield network


def test_the_head_and_both_workers_are_alive_with_one_cpu_each(network):
    assert get_live_nodes(network) == {"10.77.0.10": 1, "10.77.0.11": 1, "10.77.0.12": 1}


def test_the_hosts_share_no_home_and_have_no_external_route(network):
    (network.laptop.home / "private").touch()
    for node in network.nodes:
        assert node.run_command("test", "-e", f"{HOME}/private", check=False).returncode == 1
    for host in (network.laptop, network.storage, *network.nodes):
        routes = host.run_command("ip", "route").stdout.splitlines()
        assert [route.split()[0] for route in routes] == ["10.77.0.0/24"]


def test_the_dashboard_is_unreachable_at_the_heads_network_address(network):
    jobs_url = f"http://{network.head.address}:8265/api/jobs/"
    status, _ = send_get_request(network.laptop, jobs_url, read_token(network))
    assert status == 0


def test_only_the_clusters_token_is_accepted(network):
    jobs_url = f"{DASHBOARD_URL}/api/jobs/"
    assert send_get_request(network.laptop, jobs_url)[0] == 401
    assert send_get_request(network.laptop, jobs_url, "0" * 64)[0] == 403
    assert send_get_request(network.laptop, jobs_url, read_token(network))[0] == 200


def test_a_detached_sweep_outlives_the_laptop_and_its_report_can_be_downloaded(network, tmp_path):
    laptop, spec = network.laptop, project.write_project(network.laptop.home, seeds=3)
    command = "offsweep", "sweep", spec, "--out", STORE_URI, "--address", DASHBOARD_URL, "--detach"
    unauthenticated = laptop.run_command(
        *command, env={"RAY_AUTH_TOKEN_PATH": "absent"}, check=False
    )
    assert (unauthenticated.returncode, "requires a token" in unauthenticated.stderr) == (2, True)

    project.enable_throttling(network.nodes)  # so that the sweep outlasts the laptop's shutdown
    assert "this machine can disconnect" in laptop.run_command(*command).stdout
    assert "it is not running" not in laptop.run_command("offsweep", "status", STORE_URI).stdout
    laptop.power_off()
    wait_until(
        lambda: all(map(project.list_trial_pids, network.nodes)),
        "a trial on every node",
        timeout_seconds=120,
    )
    project.disable_throttling(network.nodes)

    laptop.power_on()
    # The sweep is named after spec.yaml, and has 9 runs: 3 seeds × (2 alphas + bc).
    wait_until(
        lambda: "spec: 9 done." in laptop.run_command("offsweep", "status", STORE_URI).stdout,
        "the sweep to finish",
        timeout_seconds=300,
    )
    laptop.run_command("offsweep", "report", STORE_URI, "--out", "report")
    assert (laptop.home / "report" / "report.html").exists()

    def store_has_report():
        return (project.download_store(laptop, STORE_URI) / "reports/spec/runs.parquet").exists()

    wait_until(store_has_report, "the job to write its report", timeout_seconds=120)
    local_store = project.download_store(laptop, STORE_URI)
    project.assert_matches_local_run(local_store, laptop.home, tmp_path)
    project.assert_contains_no_secrets(local_store, read_token(network))
    # Each node downloads the dataset only once. `[!k]` excludes names that end in .lock.
    for node in network.nodes:
        assert len(list(node.tmp_directory.glob("ray/session_2*/offsweep/dataset-*[!k]"))) == 1


# This stops the module's cluster, so it must be the last test.
def test_ray_down_stops_ray_on_every_node(network):
    raylet_count = sum("raylet/raylet " in line for line in list_ray_processes(network))
    assert raylet_count == 3  # one per node
    run_ray_down(network)
    wait_until(
        lambda: not list_ray_processes(network), "Ray's processes to end", timeout_seconds=60
    )
