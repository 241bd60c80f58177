"""The entry point of a Ray job. It runs on the head node, in the uploaded working directory."""

import json
import pickle
import sys
from pathlib import Path

from offsweep.core.errors import InputError, RunError
from offsweep.execution.cluster.job_protocol import (
    ERROR_MARKER,
    PAYLOAD_FILENAME,
    PREFLIGHT_CHECK_FILENAME,
    PREFLIGHT_PASSED_MARKER,
)
from offsweep.execution.preflight import PreflightCheck
from offsweep.storage.heartbeat import HeartbeatWriter


def main() -> None:
    check_fields = json.loads(Path(PREFLIGHT_CHECK_FILENAME).read_text())
    preflight_check = PreflightCheck(**check_fields)
    store = preflight_check.run(fail_fast=True)
    print(PREFLIGHT_PASSED_MARKER, flush=True)
    # Imported after the preflight check, which reports a missing or mismatched library clearly.
    from offsweep.api.report import report
    from offsweep.execution.executor import Executor

    # Unpickling needs the client's versions of offsweep and Python, which the preflight check has
    # verified. The pickle arrived through Ray, so it is as trusted as any Ray task.
    workflow, plan, options, pickled_callbacks = pickle.loads(Path(PAYLOAD_FILENAME).read_bytes())
    # `tune` and `ope` execute several plans in turn. This heartbeat makes `status` show the sweep
    # as running in the gaps between them, and records any error.
    with HeartbeatWriter(store, plan.manifest.name):
        executor = Executor(store, options, pickled_callbacks, quiet=False, is_job=True)
        workflow(executor, plan)
        report(store, sweep=plan.manifest.name)


if __name__ == "__main__":
    try:
        main()
    except (InputError, RunError, OSError) as error:
        print(f"{ERROR_MARKER}{error}", flush=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
