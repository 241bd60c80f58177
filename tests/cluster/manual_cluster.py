"""A cluster started with `ray start`, as under Slurm. It detects a lost node within seconds."""

from contextlib import contextmanager

from tests.cluster.hosts import ADDRESSES, create_network

TOKEN = "0123456789abcdef" * 4
HEAD_ADDRESS = f"{ADDRESSES['head']}:6379"
DASHBOARD_URL = f"http://{ADDRESSES['head']}:8265"
FAST_HEALTH_CHECK_ENV_VARS = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "4000",
    "RAY_health_check_failure_threshold": "2",
}
NODE_FAILURE_DETECTION_SECONDS = 12  # 2 failed checks × (1 s period + 4 s timeout), plus a margin


def start_ray(node, **env_vars):
    """Run `ray start` on `node`. offsweep's commands get no RAY_AUTH_MODE, and must detect it."""
    if node.name == "head":
        role_options = ["--head", "--dashboard-host", node.address]
    else:
        role_options = ["--address", HEAD_ADDRESS]
    node.run_command(
        *("ray", "start", "--node-ip-address", node.address, *role_options),
        env=FAST_HEALTH_CHECK_ENV_VARS | {"RAY_AUTH_MODE": "token"} | env_vars,
    )


def write_auth_tokens(network):
    for host in (network.laptop, *network.nodes):
        (host.home / ".ray").mkdir()
        (host.home / ".ray" / "auth_token").write_text(f"{TOKEN}\n")


@contextmanager
def start_cluster(directory):
    with create_network(directory) as network:
        write_auth_tokens(network)
        for node in network.nodes:
            start_ray(node)
        yield network
