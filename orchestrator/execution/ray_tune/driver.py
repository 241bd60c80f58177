"""The driver process's entry point: it joins a cluster or starts Ray locally, and runs Tune."""

import os
import shutil
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from offsweep.core import hardware
from offsweep.core.errors import InputError, StorageError
from offsweep.execution.driver_process import WORKING_DIRECTORY, kill_session
from offsweep.execution.messages import Connected, DriverMessage, TokenRejected
from offsweep.execution.options import ExecutionOptions
from offsweep.storage.retry import RETRY_TIMEOUT_ENV_VAR

OBJECT_STORE_BYTES = 100 * 2**20  # small, since no stage data goes through Ray's object store

_parent_connection: Connection


def main(pipe_descriptor: int, parent_pid: int, temporary_directory: Path) -> None:
    """Serve the parent process over the pipe `pipe_descriptor`.

    The driver receives `ExecutionOptions`, and replies `Connected` or `TokenRejected`. It then
    receives an `ExecutionRequest`, and sends `DriverMessage`s, followed by None. On an
    input, storage or permission error, it sends the exception instead.
    """
    global _parent_connection
    _parent_connection = Connection(pipe_descriptor)
    # A non-daemon thread keeps this process alive after `main` returns, until the parent kills it.
    # If the parent dies first, the thread kills Ray's processes.
    threading.Thread(target=_exit_with_parent, args=[parent_pid, temporary_directory]).start()
    try:
        options: ExecutionOptions = _parent_connection.recv()
        if options.address:
            reply = _join_cluster(options.address, temporary_directory)
        else:
            reply = _start_local_ray(options, temporary_directory)
        _parent_connection.send(reply)
        from offsweep.execution.ray_tune.tuner import run_trials

        request = _parent_connection.recv()
        run_trials(request, temporary_directory, _send_message)
        _parent_connection.send(None)
    except (InputError, StorageError, PermissionError) as error:
        _parent_connection.send(error)
    except BaseException:
        traceback.print_exc()
    finally:
        _parent_connection.close()


def _start_local_ray(options: ExecutionOptions, temporary_directory: Path) -> Connected:
    import ray

    ray.init(
        address="local",
        num_cpus=options.cpus,
        num_gpus=0 if options.device == "cpu" else None,
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
        _temp_dir=str(temporary_directory),
    )
    # The parent set HOME to a temporary directory, which Ray's processes have now inherited.
    # Restore the user's HOME, where callbacks look for their credentials.
    os.environ["HOME"] = os.environ["OFFSWEEP_HOME"]
    return Connected(dashboard_address=None)


def _join_cluster(address: str, temporary_directory: Path) -> Connected | TokenRejected:
    import ray

    # Credentials are not forwarded: Ray shows a job's variables in its logs and dashboard.
    forwarded_env_vars = {
        name: os.environ[name]
        for name in (RETRY_TIMEOUT_ENV_VAR, "RAY_CHDIR_TO_TRIAL_DIR")
        if name in os.environ
    }
    runtime_env: dict[str, object] = {
        "env_vars": hardware.WORKER_ENVIRONMENT_VARIABLES | forwarded_env_vars
    }
    working_directory = temporary_directory / WORKING_DIRECTORY
    if working_directory.exists():
        runtime_env["working_dir"] = str(working_directory)
    try:
        context = ray.init(address, runtime_env=runtime_env)
        return Connected(context.dashboard_url)
    except ray.exceptions.AuthenticationError:
        return TokenRejected()
    except (ConnectionError, RuntimeError) as error:
        raise InputError(f"cannot join the cluster at {address}: {error}") from None


def _send_message(message: DriverMessage) -> None:
    # A module-level function, since Tune pickles the searcher and callbacks that refer to it.
    _parent_connection.send(message)


def _exit_with_parent(parent_pid: int, temporary_directory: Path) -> None:
    """Wait until the parent process dies, then kill Ray, delete the temporary files and exit."""
    while os.getppid() == parent_pid:
        time.sleep(0.2)
    kill_session(os.getpid())
    shutil.rmtree(temporary_directory, ignore_errors=True)
    os._exit(1)
