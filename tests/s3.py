"""A real S3 server, SeaweedFS, that a test can kill and restart."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-key"
STARTUP_TIMEOUT_SECONDS = 90
PORT_OPTIONS = [
    f"{service}.port{suffix}"
    for service in ("master", "volume", "filer", "s3")
    for suffix in ("", ".grpc")
]

# The port opens before the server can store anything, so only a write shows that it is ready.
# This is a separate script because the server may be in another network namespace.
READINESS_SCRIPT = """
import sys, time
import botocore.config, botocore.exceptions, botocore.session

config = botocore.config.Config(retries={"total_max_attempts": 1}, read_timeout=5, proxies={})
client, bucket = botocore.session.Session().create_client("s3", config=config), sys.argv[1]
while True:
    try:
        if bucket not in [entry["Name"] for entry in client.list_buckets()["Buckets"]]:
            client.create_bucket(Bucket=bucket)
        client.put_object(Bucket=bucket, Key=".ready", Body=b"ready")
        client.get_object(Bucket=bucket, Key=".ready")["Body"].read()
        client.delete_object(Bucket=bucket, Key=".ready")
        break
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError) as error:
        print(error, flush=True)
        time.sleep(0.1)
"""


def find_free_ports(count):
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


def get_client_environment(address, port):
    """Return environment variables that restrict an AWS client to the endpoint `address:port`."""
    return {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://{address}:{port}",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    }


class S3Server:
    """Serves one bucket from `directory`.

    `command_prefix`, such as an `nsenter` command, precedes the command line of each subprocess.
    """

    def __init__(self, directory, address="127.0.0.1", bucket="bucket", command_prefix=()):
        self.executable = shutil.which("weed") or pytest.skip("SeaweedFS's `weed` is not on PATH")
        self.directory, self.address, self.bucket = Path(directory).absolute(), address, bucket
        self.command_prefix = list(command_prefix)
        self.ports = dict(zip(PORT_OPTIONS, find_free_ports(len(PORT_OPTIONS)), strict=True))
        self.process = None
        self.env_vars = get_client_environment(address, self.ports["s3.port"])

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception_info):
        self.kill()

    def start(self):
        """Start the server, and wait until it accepts writes. A restart keeps the ports and data.

        The first start takes about 3 s. A restart takes 17 s: SeaweedFS then delays writes for
        15 s, and has no option to shorten that.
        """
        (self.directory / "data").mkdir(parents=True, exist_ok=True)
        credentials = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
        user = {"name": "test", "credentials": [credentials], "actions": ["Admin"]}
        (self.directory / "users.json").write_text(json.dumps({"identities": [user]}))
        with (self.directory / "weed.log").open("a") as log:
            self.process = self._spawn_process([self.executable, *self._build_arguments()], {}, log)
            readiness_probe = self._spawn_process(
                [sys.executable, "-c", READINESS_SCRIPT, self.bucket], self.env_vars, log
            )
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        try:
            while readiness_probe.poll() is None and self.process.poll() is None:
                if time.monotonic() > deadline:
                    break
                time.sleep(0.02)
        finally:
            is_ready = readiness_probe.poll() == 0
            if not is_ready:
                _kill_process_group(readiness_probe)
                self.kill()
        if not is_ready:
            log_tail = (self.directory / "weed.log").read_text()[-3000:]
            raise RuntimeError(f"SeaweedFS did not start:\n{log_tail}")

    def kill(self):
        """Send SIGKILL. Acknowledged writes are already in the page cache, so they survive."""
        if self.process:
            _kill_process_group(self.process)
            self.process = None
            # SeaweedFS leaves a Unix socket per gRPC port, at a path that is not configurable.
            for name, port in self.ports.items():
                if name.endswith(".grpc"):
                    service = name.split(".")[0]
                    Path(f"/tmp/seaweedfs-{service}-grpc-{port}.sock").unlink(missing_ok=True)

    def _spawn_process(self, command, env_vars, log):
        return subprocess.Popen(
            [*self.command_prefix, *command],
            env={"PATH": os.environ["PATH"], "HOME": str(self.directory), **env_vars},
            cwd=self.directory,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

    def _build_arguments(self):
        options = {
            "dir": self.directory / "data",
            "ip": self.address,
            "ip.bind": self.address,
            **self.ports,
            "master.telemetry": "false",
            "master.peers": "none",  # a single master need not wait for an election
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 100,  # by default this is derived from the free disk space
            "volume.minFreeSpace": "10MiB",
            "s3.config": self.directory / "users.json",
            "s3.port.iceberg": 0,  # disables the Iceberg catalog server
            # Relative, because a socket's path may have only 107 bytes.
            "filer.localSocket": "filer.sock",
            "s3.localSocket": "s3.sock",
        }
        return ["server", "-filer", "-s3", *(f"-{key}={value}" for key, value in options.items())]


def _kill_process_group(process):
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the command prefix may have forked
    process.wait()
