"""Runs the driver, the process that calls Ray Tune, as a child process in a new POSIX session.

Ray is configured through environment variables that it reads on import, and its output is verbose.
A child process keeps those variables and that output out of the user's program. Killing the POSIX
session ends all Ray processes.
"""

import os
import secrets
import shlex
import site
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from offsweep.core import hardware
from offsweep.core.errors import InputError, RunError
from offsweep.core.import_paths import format_python_path
from offsweep.execution.cluster.address import (
    check_address,
    make_authentication_error,
    read_auth_token,
)
from offsweep.execution.messages import ExecutionRequest, GpuPlan, StageEvent, TokenRejected
from offsweep.execution.options import ExecutionOptions

# Names within a driver's temporary directory.
LOG_FILENAME = "ray.log"
WORKING_DIRECTORY = "working_directory"

CONNECT_TIMEOUT_SECONDS = 40
STARTUP_TIMEOUT_SECONDS = 300
KILL_TIMEOUT_SECONDS = 10
DRIVER_SCRIPT = (
    "import sys, pathlib; from offsweep.execution.ray_tune.driver import main; "
    "main(int(sys.argv[1]), int(sys.argv[2]), pathlib.Path(sys.argv[3]))"
)


def create_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    """Create a temporary directory for a driver's log, working directory and Ray's files.

    Ray creates Unix sockets in it, so its path must be short.
    """
    parent = os.environ.get("RAY_TMPDIR", "/tmp")
    return tempfile.TemporaryDirectory(prefix="offsweep-", dir=parent, ignore_cleanup_errors=True)


def run_driver(
    request: ExecutionRequest,
    temporary_directory: Path,
    on_message: Callable[[StageEvent | GpuPlan | str], None],
) -> None:
    """Compute `request.nodes` in a driver process, and pass its messages to `on_message`.

    An exception that the driver sends is raised here. No child process outlives this call.
    """
    with _connect_driver(request.options, temporary_directory) as (connection, _):
        connection.send(request)
        # A local Ray instance that cannot start a worker retries forever and reports nothing.
        if not request.options.address and not connection.poll(STARTUP_TIMEOUT_SECONDS):
            raise RunError(f"Ray started no worker in {STARTUP_TIMEOUT_SECONDS} s")
        while message := connection.recv():  # the driver sends None when it has finished
            if isinstance(message, Exception):
                raise message
            on_message(message)


def find_dashboard_url(address: str) -> str:
    """Connect to the cluster at `address` (`auto` or HOST:PORT), and return its dashboard's URL."""
    with (
        create_temporary_directory() as directory,
        _connect_driver(ExecutionOptions(address), Path(directory)) as (_, dashboard_address),
    ):
        if not dashboard_address:
            raise InputError(f"the cluster at {address} has no dashboard, which Ray Jobs needs")
        return f"http://{dashboard_address}"


@contextmanager
def _connect_driver(
    options: ExecutionOptions, temporary_directory: Path
) -> Iterator[tuple[Connection, str | None]]:
    """Start a driver, and wait until it has joined the cluster or started a local Ray instance.

    Yield the pipe to the driver, and the dashboard's HOST:PORT if there is one.
    """
    address = options.address
    if address:
        check_address(address)
        # Try without RAY_AUTH_MODE=token first: in that mode, a driver would reject the workers of
        # a cluster that has no authentication.
        env_var_candidates = [{}, {"RAY_AUTH_MODE": "token"}] if read_auth_token() else [{}]
        timeout = CONNECT_TIMEOUT_SECONDS
    else:
        env_var_candidates = [prepare_local_ray(temporary_directory)]
        timeout = max(STARTUP_TIMEOUT_SECONDS, 60)  # a test lowers the constant to 0
    for extra_env_vars in env_var_candidates:
        with _spawn_driver(temporary_directory, extra_env_vars) as connection:
            connection.send(options)
            if not connection.poll(timeout):
                if address:
                    raise InputError(
                        f"the server at {address} does not respond as a Ray head node "
                        f"within {timeout} s"
                    )
                raise RunError(f"Ray did not start in {STARTUP_TIMEOUT_SECONDS} s")
            reply = connection.recv()
            if isinstance(reply, TokenRejected):
                continue
            if isinstance(reply, PermissionError):
                raise InputError(f"Ray cannot start on this machine: {reply}")
            if isinstance(reply, Exception):
                raise reply
            yield connection, reply.dashboard_address
            return
    raise make_authentication_error(str(address))


@contextmanager
def _spawn_driver(
    temporary_directory: Path, extra_env_vars: Mapping[str, str]
) -> Iterator[Connection]:
    """Start the driver process, and yield the pipe to it. Kill its session on exit."""
    parent_connection, child_connection = Pipe()
    with parent_connection, (temporary_directory / LOG_FILENAME).open("ab") as log_file:
        with child_connection:
            python = _get_shell_safe_python(temporary_directory)
            arguments = [child_connection.fileno(), os.getpid(), temporary_directory]
            process = subprocess.Popen(
                [python, "-P", "-c", DRIVER_SCRIPT, *map(str, arguments)],
                env=get_driver_environment() | dict(extra_env_vars),
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                pass_fds=[child_connection.fileno()],
                start_new_session=True,
            )
        try:
            yield parent_connection
        except (EOFError, ConnectionError):
            raise RunError("the Ray driver process exited unexpectedly") from None
        finally:
            kill_session(process.pid)
            process.wait()


def _get_shell_safe_python(temporary_directory: Path) -> str:
    """Return a path to this interpreter that is safe for Ray to pass to a shell unquoted."""
    if shlex.quote(sys.executable) == sys.executable:
        return sys.executable
    bin_directory = Path(sys.executable).parent
    link = temporary_directory / "python"
    with suppress(FileExistsError):
        link.symlink_to(bin_directory.parent)  # the whole prefix, so that Python finds its venv
    return str(link / bin_directory.name / Path(sys.executable).name)


def get_driver_environment() -> dict[str, str]:
    """Return the environment variables of a driver process, local or on a cluster."""
    return {
        **os.environ,
        **hardware.WORKER_ENVIRONMENT_VARIABLES,
        "PYTHONPATH": format_python_path(),
        "PYTHONUNBUFFERED": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        # Without this, Ray raises an error if the job and the driver set the same variable.
        "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",
        "RAY_CHDIR_TO_TRIAL_DIR": "0",  # user code may open relative paths
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
        "TUNE_GLOBAL_CHECKPOINT_S": str(10**9),  # no periodic saves: sweeps resume from the store
    }


def prepare_local_ray(home_directory: Path) -> dict[str, str]:
    """Make `home_directory` Ray's HOME, and return the variables for a loopback-only instance."""
    # Without this file, Ray queries the cloud metadata addresses to detect its provider.
    (home_directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home_directory),
        "OFFSWEEP_HOME": str(Path.home()),  # the driver and the trials restore HOME from this
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ADDRESS": "",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite the name, also on Linux: loopback only
        "RAY_AUTH_MODE": "token",  # other users of this machine can reach loopback too
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_enable_metrics_collection": "0",  # the metrics are unused, and cost CPU time
    }


def kill_session(session_id: int) -> None:
    """Kill every process in the POSIX session `session_id`, except the caller.

    No graceful shutdown is needed: the store stays consistent if a writer is killed at any point.
    """
    deadline = time.monotonic() + KILL_TIMEOUT_SECONDS
    while (processes := _list_session_processes(session_id)) and time.monotonic() < deadline:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)


def _list_session_processes(session_id: int) -> list[psutil.Process]:
    """Return the session's processes, other than zombies and the caller."""
    processes = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            if os.getsid(pid) == session_id and pid != os.getpid():
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    processes.append(process)
    return processes
