"""A cluster that starts with no workers, as in cluster.yaml. The test acts as the autoscaler."""

import json
import re

import pytest

from tests.cluster import project
from tests.cluster.hosts import create_network, wait_until
from tests.cluster.manual_cluster import DASHBOARD_URL, start_ray, write_auth_tokens

pytestmark = pytest.mark.cluster

STORE_URI = "s3://bucket/runs"


def test_a_detached_sweep_requests_one_core_per_run_and_waits_for_a_worker(tmp_path):
    with create_network(tmp_path / "hosts") as network:
        laptop, head = network.laptop, network.head
        write_auth_tokens(network)
        autoscaler_config = {
            "provider": {"type": "local"},
            "max_workers": 10,
            "available_node_types": {"cpu": {"resources": {"CPU": 8}, "max_workers": 10}},
        }
        (head.home / "ray_bootstrap_config.yaml").write_text(json.dumps(autoscaler_config))
        start_ray(head, RAY_OVERRIDE_RESOURCES='{"CPU": 0}')

        spec = project.write_project(laptop.home, seeds=40, steps=10, algorithms={"bc": {}})
        options = "--out", STORE_URI, "--address", DASHBOARD_URL, "--detach"
        result = laptop.run_command("offsweep", "sweep", spec, *options)
        assert "waits for the cluster to add a worker" in result.stderr

        def has_pending_demand():
            status = head.run_command("ray", "status", env={"RAY_AUTH_MODE": "token"}).stdout
            # One 1-CPU placement group for each of the 40 seeds.
            return re.search(r"'CPU': 1.0.*: 40\+ pending placement groups", status)

        def is_sweep_done():
            # The sweep is named after spec.yaml.
            return "spec: 40 done." in laptop.run_command("offsweep", "status", STORE_URI).stdout

        wait_until(
            has_pending_demand, "the resource demand to appear in `ray status`", timeout_seconds=60
        )
        start_ray(network.workers[0])
        wait_until(is_sweep_done, "the sweep to finish", timeout_seconds=180)
