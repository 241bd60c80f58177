"""Storage errors: which fail immediately, which are retried, and the warnings while retrying."""

import errno
import os
import shutil
import subprocess
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest
from pyarrow import fs

import offsweep
from offsweep.execution.preflight import PreflightCheck
from offsweep.storage import retry
from offsweep.storage.directory import StorageDirectory
from offsweep.storage.heartbeat import HeartbeatWriter
from offsweep.storage.store import Store
from tests.orchestrator.storage.helpers import patch_file_system
from tests.s3 import get_client_environment
from tests.support import OFFSWEEP_COMMAND, disable_ray, run_in_process, save_spec, tiny

REGION_LOOKUP_TIMEOUT_ERROR = OSError(
    "When resolving region for bucket 'bucket': AWS Error NETWORK_CONNECTION during HeadBucket "
    "operation: curlCode: 28, Timeout was reached"
)
needs_mount = pytest.mark.skipif(
    not shutil.which("unshare") or os.geteuid(), reason="mounting a tmpfs requires root and unshare"
)


@pytest.fixture(autouse=True)
def reset_warning_throttle(monkeypatch):
    monkeypatch.setattr(retry, "_next_warning_time", 0)


class FailingFileSystem:
    """The local file system, with injected write errors.

    The next `remaining_failure_count` writes to a path that contains `path_fragment` raise an
    OSError with the errno `error_code`.
    """

    type_name = "failing"

    def __init__(self, error_code, remaining_failure_count, path_fragment=""):
        self.error_code = error_code
        self.remaining_failure_count = remaining_failure_count
        self.path_fragment = path_fragment

    def open_output_stream(self, path, **options):
        if self.remaining_failure_count and self.path_fragment in path:
            self.remaining_failure_count -= 1
            raise OSError(self.error_code, os.strerror(self.error_code))
        return fs.LocalFileSystem().open_output_stream(path, **options)

    def __getattr__(self, name):
        return getattr(fs.LocalFileSystem(), name)


@pytest.fixture
def rejecting_s3(monkeypatch):
    """A loopback S3 server that responds to every request with `http_status` and `error_code`."""

    class RejectingHandler(BaseHTTPRequestHandler):
        def reject_request(self):
            server.request_count += 1
            body = f"<Error><Code>{server.error_code}</Code><Message>no</Message></Error>".encode()
            self.send_response(server.http_status)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_GET = do_HEAD = do_POST = do_PUT = reject_request  # noqa: N815

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), RejectingHandler) as server:
        server.request_count = 0
        for name, value in get_client_environment("127.0.0.1", server.server_port).items():
            monkeypatch.setenv(name, value)
        threading.Thread(
            target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True
        ).start()
        yield server
        server.shutdown()


def run_cli_with_tmpfs(mount_options, *arguments):
    """Run offsweep with a tmpfs mounted at `disk`, and return the `CompletedProcess`.

    Its `stdout` ends with offsweep's exit code and the paths of any partially written files.
    """
    Path("disk").mkdir()
    script = f'mount -t tmpfs -o {mount_options} tmpfs disk; "$@"; echo $?; find disk -name *.part'
    return subprocess.run(
        ["unshare", "--mount", "bash", "-fc", script, "mounted", *OFFSWEEP_COMMAND, *arguments],
        env=os.environ | {retry.RETRY_TIMEOUT_ENV_VAR: "5"},
        capture_output=True,
        text=True,
        timeout=200,
    )


@needs_mount
@pytest.mark.parametrize(
    ("mount_options", "expected_error"),
    [("ro", "Read-only file system"), ("size=8k", "No space left")],
)
def test_report_into_a_read_only_or_full_directory_fails_without_retrying(
    mount_options, expected_error
):
    run_in_process(tiny())
    result = run_cli_with_tmpfs(
        mount_options, "report", "store", "--out", "disk/out", "--reps", "100"
    )
    assert result.stdout == "1\n"  # exit code 1, and no partially written file
    [message] = result.stderr.splitlines()
    assert (
        message.startswith("Error: ")
        and expected_error in message
        and "kept failing" not in message
    )


@needs_mount
def test_sweep_into_a_read_only_directory_is_rejected():
    result = run_cli_with_tmpfs("ro", "sweep", save_spec(tiny()), "--out", "disk/store")
    assert result.stdout == "2\n"  # exit code 2: invalid input
    [message] = result.stderr.splitlines()
    assert "the store cannot be written" in message and "Read-only" in message


def test_sweep_into_an_existing_store_on_a_full_disk_is_rejected():
    store, _ = run_in_process(tiny())
    file_system = FailingFileSystem(errno.ENOSPC, remaining_failure_count=2)
    with pytest.raises(offsweep.InputError, match=r"cannot be written.*No space"):
        Store(replace(store.directory, file_system=file_system)).create_if_missing()
    assert file_system.remaining_failure_count == 1  # one write failed, and was not retried


@pytest.mark.parametrize(
    ("http_status", "error_code"),
    [
        (403, "AccessDenied"),
        (403, "InvalidAccessKeyId"),
        (403, "SignatureDoesNotMatch"),
        (403, "AllAccessDisabled"),
        (403, "QuotaExceeded"),
        (400, "ExpiredToken"),
        (404, "NoSuchBucket"),
        (507, "XMinioStorageFull"),
    ],
)
def test_s3_rejection_is_retried_only_by_a_running_sweep(
    rejecting_s3, monkeypatch, http_status, error_code
):
    rejecting_s3.http_status = http_status
    rejecting_s3.error_code = error_code
    monkeypatch.setenv(retry.RETRY_TIMEOUT_ENV_VAR, "0.05")
    store = Store(StorageDirectory.from_uri("s3://bucket/runs"))
    with pytest.raises(offsweep.StorageError, match=r"^s3://bucket/runs/file: .*AWS Error"):
        store.directory.write_atomically("file", b"data")
    with pytest.raises(offsweep.StorageError, match="kept failing"):
        store.with_sweep_retries().directory.write_atomically("file", b"data")


def test_fail_fast_preflight_check_does_not_retry_s3_access_denied(rejecting_s3):
    rejecting_s3.http_status = 403
    rejecting_s3.error_code = "AccessDenied"
    with pytest.raises(offsweep.StorageError, match=r"cannot use the store.*ACCESS_DENIED"):
        PreflightCheck("s3://bucket/runs", "sentinel", expected_versions={}).run(fail_fast=True)
    assert rejecting_s3.request_count == 1


def test_retry_warning_is_printed_once_on_standard_error(capsys):
    file_system = FailingFileSystem(errno.EIO, remaining_failure_count=4)
    directory = replace(StorageDirectory.from_uri("out"), file_system=file_system)
    directory.write_atomically("file", b"data")
    assert Path("out/file").read_bytes() == b"data"
    assert capsys.readouterr() == (
        "",
        f"Storage error, retrying for up to 300 s: {directory.uri}/file: "
        "[Errno 5] Input/output error\n",
    )


@pytest.mark.parametrize("path_fragment", ["/sweeps/", "/running/", "/reports/"])
def test_running_sweep_retries_writes_to_a_full_disk(path_fragment):
    file_system = FailingFileSystem(
        errno.ENOSPC, remaining_failure_count=3, path_fragment=path_fragment
    )
    with patch_file_system(file_system), disable_ray():
        assert list(offsweep.sweep(tiny(), "store", quiet=True).runs["status"]) == ["done"]
    assert file_system.remaining_failure_count == 0


@pytest.mark.parametrize("fail_fast", [True, False])
def test_worker_retries_writes_to_a_full_disk(fail_fast):
    Store.open("store").create_if_missing()
    file_system = FailingFileSystem(errno.ENOSPC, remaining_failure_count=2)
    with patch_file_system(file_system):
        store = PreflightCheck("store", "offsweep.json", expected_versions={}).run(fail_fast)
    file_system.remaining_failure_count = 2
    store.directory.write("file", b"data")
    assert Path("store/file").read_bytes() == b"data"


def test_heartbeat_write_error_prints_a_retry_warning(monkeypatch):
    monkeypatch.setattr("offsweep.storage.heartbeat.REMOTE_INTERVAL_SECONDS", 0.01)
    file_system = FailingFileSystem(errno.ENOSPC, remaining_failure_count=0)
    warning_printed = threading.Event()
    store = Store(replace(StorageDirectory.from_uri("store"), file_system=file_system))
    with mock.patch("sys.stderr") as stderr, HeartbeatWriter(store, "sweep"):
        stderr.flush.side_effect = warning_printed.set
        file_system.remaining_failure_count = 1
        assert warning_printed.wait(60)
    assert "No space left on device" in stderr.write.call_args_list[0].args[0]


@pytest.fixture
def region_lookup():
    """A mock of pyarrow's `FileSystem.from_uri`, which would request the bucket's region."""
    with mock.patch.object(fs, "FileSystem") as file_system_class:
        yield file_system_class.from_uri


@pytest.mark.parametrize("fail_fast", [True, False])
def test_new_worker_retries_the_region_lookup(region_lookup, tmp_path, fail_fast):
    Store.open("store").create_if_missing()
    region_lookup.side_effect = [REGION_LOOKUP_TIMEOUT_ERROR] * 2 + [
        (fs.LocalFileSystem(), f"{tmp_path}/store")
    ]
    store = PreflightCheck("s3://bucket/runs", "offsweep.json", expected_versions={}).run(fail_fast)
    assert store.directory.exists("offsweep.json")
    assert region_lookup.call_count == 3


def test_missing_bucket_in_the_region_lookup_is_rejected_without_retrying(region_lookup):
    region_lookup.side_effect = OSError("Bucket 'absent' not found")
    with pytest.raises(offsweep.InputError, match="Bucket 'absent' not found"):
        offsweep.status("s3://absent/runs")
    assert region_lookup.call_count == 1


@pytest.mark.parametrize("value", ["soon", "-1", "nan"])
def test_invalid_retry_timeout_is_rejected(monkeypatch, value):
    monkeypatch.setenv("OFFSWEEP_STORE_PATIENCE", value)
    with pytest.raises(offsweep.InputError, match=f"OFFSWEEP_STORE_PATIENCE is '{value}'"):
        offsweep.status("store")
