"""The Tune trainable that runs one attempt at a stage. Its Ray actor (process) is reused."""

import errno
import os
import socket
import time
import traceback
from collections.abc import Generator, Mapping
from functools import cache
from pathlib import Path
from typing import cast

import ray
from ray import tune

from offsweep.core.errors import InputError, StorageError
from offsweep.core.progress import ProgressIterator
from offsweep.execution.preflight import PreflightCheck
from offsweep.execution.ray_tune.tensorboard_writer import TensorBoardWriter
from offsweep.execution.ray_tune.trial_types import TrialConfig, TrialResult
from offsweep.planning.stage_node import StageNode
from offsweep.runners.attempt import run_attempt
from offsweep.storage.store import CorruptArtifactError, Store


class StageTrainable(tune.Trainable):
    """Runs one attempt. Each `step` advances it by a few seconds, and reports its progress.

    An error is returned in the result rather than raised, so that the Ray actor can be reused, and
    the searcher decides whether to retry.
    """

    @classmethod
    def default_resource_request(cls, config: Mapping[str, object]) -> tune.PlacementGroupFactory:
        trial_config = cast(TrialConfig, config)
        resources = {"CPU": trial_config["assignment"].cpu_count, "GPU": trial_config["gpus"]}
        return tune.PlacementGroupFactory([resources])

    def setup(self, config: Mapping[str, object]) -> None:
        if user_home := os.environ.get("OFFSWEEP_HOME"):
            os.environ["HOME"] = user_home  # a local Ray instance runs with a temporary HOME
        self._store: Store | None = None
        self.reset_config(config)

    def reset_config(self, new_config: Mapping[str, object]) -> bool:
        self._tensorboard_writers: dict[str, TensorBoardWriter] = {}  # by stage key
        self._latest_metrics: dict[str, float] = {}
        self._result_generator = self._run_attempt(cast(TrialConfig, new_config))
        return True

    def step(self) -> dict[str, object]:
        result = self._get_next_result()
        for writer in self._tensorboard_writers.values():
            if "done" in result:
                writer.close()
            else:
                writer.flush()
        return {**self._latest_metrics, **result}

    def _get_next_result(self) -> TrialResult:
        """Advance the attempt, and convert an exception into a final result."""
        try:
            return next(self._result_generator)
        except (InputError, StorageError) as error:
            return TrialResult(done=True, fatal_error=error)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".partition("\n")[0]
            result = TrialResult(done=True, reason=reason, traceback=traceback.format_exc())
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                result["fatal_error"] = StorageError(
                    f"a disk of {socket.gethostname()} is full: {error}"
                )
            return result

    def _run_attempt(self, config: TrialConfig) -> Generator[TrialResult, None, None]:
        """Yield a progress report every `report_seconds`, and then the final result."""
        if not self._store:  # the first trial of this Ray actor
            preflight_check: PreflightCheck = config["preflight_check"]
            self._store = preflight_check.run(fail_fast=config["fail_fast"])
            yield TrialResult(fraction=0)  # tells the searcher that the check has passed
        fractions = ProgressIterator(
            run_attempt(
                config["assignment"], self._store, _get_machine_cache_directory(), self._log_metrics
            )
        )
        try:
            deadline = time.monotonic() + config["report_seconds"]
            for fraction in fractions:
                # A fraction of 1 is not reported, since the final result follows it.
                if fraction < 1 and time.monotonic() >= deadline:
                    yield TrialResult(fraction=fraction)
                    deadline = time.monotonic() + config["report_seconds"]
            committed = [(record.key, record.attempt, record.status) for record in fractions.result]
            yield TrialResult(done=True, committed=committed)
        except CorruptArtifactError as error:
            self._store.mark_corrupt(*error.attempt_ref)
            yield TrialResult(done=True, corruption_message=error.recomputation_message)

    def _log_metrics(self, node: StageNode, step: int, metrics: Mapping[str, float]) -> None:
        assert self._store
        if node.key not in self._tensorboard_writers:
            self._tensorboard_writers[node.key] = TensorBoardWriter(self._store.directory, node)
        self._tensorboard_writers[node.key].add_scalars(step, metrics)
        # Tune gets the metrics of the trial's first stage only, which its config describes.
        if node.key == next(iter(self._tensorboard_writers)):
            self._latest_metrics["step"] = step
            self._latest_metrics |= {f"metrics/{name}": value for name, value in metrics.items()}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Do nothing: a stage writes its checkpoints to the store."""

    def load_checkpoint(self, checkpoint: Mapping[str, object] | None) -> None:
        """Do nothing: a new attempt reads its checkpoint from the store."""


@cache
def _get_machine_cache_directory() -> Path:
    """Return a directory on this machine's local disk that all of its trials share.

    It is inside Ray's session directory, so it lasts as long as the Ray instance.
    """
    ray_node_id = ray.get_runtime_context().get_node_id()
    [socket_path] = [
        ray_node["RayletSocketName"]
        for ray_node in ray.nodes()
        if ray_node["NodeID"] == ray_node_id
    ]
    directory = Path(socket_path).parent.with_name("offsweep")
    directory.mkdir(mode=0o700, exist_ok=True)
    return directory
