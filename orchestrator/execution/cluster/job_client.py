"""Submits a command to Ray Jobs, so that it runs independently of the user's machine."""

import json
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient
from rich.console import Console

from offsweep.core.atomic_files import make_slug
from offsweep.core.errors import InputError, RunError
from offsweep.execution.cluster import job_protocol, payload, working_directory
from offsweep.execution.cluster.address import (
    check_address,
    is_dashboard_url,
    make_authentication_error,
    read_auth_token,
)
from offsweep.execution.driver_process import (
    WORKING_DIRECTORY,
    create_temporary_directory,
    find_dashboard_url,
)
from offsweep.execution.messages import SWEEP_STARTED_MESSAGE
from offsweep.execution.preflight import PreflightCheck, get_software_versions
from offsweep.planning.planner import Plan
from offsweep.storage.heartbeat import HeartbeatWriter
from offsweep.storage.retry import RETRY_TIMEOUT_ENV_VAR
from offsweep.storage.store import Store, generate_id

FIRST_TRIAL_TIMEOUT_SECONDS = 50
"""`submit_job` waits this long for a first trial, and then returns: the CPUs may be in use."""
PENDING_TIMEOUT_SECONDS = 120  # a job that Ray has not started by then is stopped
VERSION_REQUEST_TIMEOUT_SECONDS = 20
INPUT_ERROR_EXIT_CODE = 2


class JobClient:
    """Submits one Ray job, and relays its output to `console`."""

    def __init__(self, address: str, console: Console) -> None:
        self.address = address if is_dashboard_url(address) else find_dashboard_url(address)
        self.job_id = ""  # empty until a job is submitted
        self._console = console
        self._relayed_line_count = 0
        check_address(self.address)
        token = read_auth_token()
        headers = {"authorization": f"Bearer {token}"} if token else {}
        with self._translate_request_errors():
            # Probe with a timeout first: Ray's client hangs on a port that never responds.
            response = requests.get(
                f"{self.address.rstrip('/')}/api/version",
                headers=headers,
                timeout=VERSION_REQUEST_TIMEOUT_SECONDS,
            )
            if response.status_code in (401, 403):
                raise make_authentication_error(self.address)
            if not (response.ok and "ray_version" in response.text):
                raise InputError(f"the server at {self.address} is not a Ray dashboard")
            # These variables would take precedence over the address argument.
            with _unset_env_vars("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
                self._client = JobSubmissionClient(self.address, headers=headers)

    def submit_job(
        self, entry_module: str, pickled_payload: bytes, plan: Plan, store: Store
    ) -> None:
        """Upload `pickled_payload`, and run `python -m entry_module` on the head node.

        Return once the sweep has started or the job has ended. If the head node has passed the
        preflight check, wait at most FIRST_TRIAL_TIMEOUT_SECONDS from submission.
        """
        sweep_name = plan.manifest.name
        self.job_id = f"offsweep-{make_slug(sweep_name)}-{generate_id()}"
        # The head node uses this process's Python if that path exists there, or else its own.
        bin_directory = shlex.quote(str(Path(sys.executable).parent))
        entrypoint = f'PATH={bin_directory}:"$PATH" exec python -m {entry_module}'
        forwarded_env_vars = (
            {RETRY_TIMEOUT_ENV_VAR: os.environ[RETRY_TIMEOUT_ENV_VAR]}
            if RETRY_TIMEOUT_ENV_VAR in os.environ
            else {}
        )
        with (
            create_temporary_directory() as temporary_directory,
            HeartbeatWriter(store, sweep_name) as heartbeat,
        ):
            directory = Path(temporary_directory, WORKING_DIRECTORY)
            working_directory.build_working_directory(plan.inputs, directory)
            preflight_check = PreflightCheck(
                store.directory.uri, heartbeat.heartbeat_path, get_software_versions()
            )
            (directory / job_protocol.PREFLIGHT_CHECK_FILENAME).write_text(
                json.dumps(asdict(preflight_check))
            )
            (directory / job_protocol.PAYLOAD_FILENAME).write_bytes(pickled_payload)
            archive = payload.create_archive(directory)
            with self._translate_request_errors():
                self._client.submit_job(
                    entrypoint=entrypoint,
                    submission_id=self.job_id,
                    runtime_env={"working_dir": str(archive), "env_vars": forwarded_env_vars},
                )
            submit_time = time.monotonic()

            def can_detach(status: JobStatus, log: str) -> bool:
                elapsed_seconds = time.monotonic() - submit_time
                if status == JobStatus.PENDING and elapsed_seconds > PENDING_TIMEOUT_SECONDS:
                    self._client.stop_job(self.job_id)
                    raise RunError(
                        f"the cluster did not start the job {self.job_id} in "
                        f"{PENDING_TIMEOUT_SECONDS} s"
                    )
                if SWEEP_STARTED_MESSAGE in log:
                    return True
                return (
                    job_protocol.PREFLIGHT_PASSED_MARKER in log
                    and elapsed_seconds > FIRST_TRIAL_TIMEOUT_SECONDS
                )

            self._relay_output_until(can_detach)

    def follow_job(self) -> None:
        """Relay the job's output until the job ends."""
        self._relay_output_until(lambda status, log: False)

    def _relay_output_until(self, should_return: Callable[[JobStatus, str], bool]) -> None:
        """Print the job's output until it ends, or `should_return(status, log)` is true.

        A failed job raises `InputError` or `RunError`. Ctrl-C stops the job, as in a local sweep.
        """
        try:
            while True:
                with self._translate_request_errors():
                    job_info = self._client.get_job_info(self.job_id)
                    log = self._client.get_job_logs(self.job_id)
                # The log is: Ray's lines, PREFLIGHT_PASSED_MARKER, the output, ERROR_MARKER, the
                # error. [1:-1] drops the rest of the marker's line, and an incomplete last line.
                output, _, error_message = log.partition(job_protocol.ERROR_MARKER)
                lines = output.partition(job_protocol.PREFLIGHT_PASSED_MARKER)[2].split("\n")[1:-1]
                for line in lines[self._relayed_line_count :]:
                    self._console.print(line)
                self._relayed_line_count = len(lines)
                if job_info.status in (JobStatus.FAILED, JobStatus.STOPPED):
                    fallback_message = (
                        f"the job {self.job_id} ended ({job_info.status}): {job_info.message}"
                    )
                    is_input_error = job_info.driver_exit_code == INPUT_ERROR_EXIT_CODE
                    error_type = InputError if is_input_error else RunError
                    raise error_type(error_message.strip() or fallback_message)
                if job_info.status == JobStatus.SUCCEEDED or should_return(job_info.status, log):
                    return
                time.sleep(1)
        except KeyboardInterrupt:
            with suppress(OSError, RuntimeError):
                self._client.stop_job(self.job_id)
            raise

    @contextmanager
    def _translate_request_errors(self) -> Iterator[None]:
        """Convert the errors of a request to the dashboard into `InputError` or `RunError`."""
        try:
            yield
        except AuthenticationError:
            raise make_authentication_error(self.address) from None
        except (requests.RequestException, ConnectionError, RuntimeError) as error:
            if not self.job_id:
                raise InputError(
                    f"{self.address} does not respond as a Ray dashboard: {error}"
                ) from None
            raise RunError(
                f"lost the connection to {self.address} ({error}); the job {self.job_id} "
                "may still be running, so check `offsweep status`"
            ) from None


@contextmanager
def _unset_env_vars(*names: str) -> Iterator[None]:
    """Remove the environment variables `names` for the duration of the block."""
    saved_values = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(saved_values)
