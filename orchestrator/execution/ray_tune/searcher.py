"""The Tune searcher that turns ready stages into trials, and handles each trial's result.

A trial runs one stage, or a population: several stages that are trained as one vectorised batch.
The variables `node` and `nodes` are stages in the plan's graph, not cluster machines.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from ray import tune

from offsweep.core.errors import StorageError
from offsweep.core.hardware import THREADS_PER_TRIAL
from offsweep.execution.messages import (
    SWEEP_STARTED_MESSAGE,
    DriverMessage,
    ExecutionRequest,
    GpuPlan,
    StageEvent,
)
from offsweep.execution.options import DEFAULT_GPU_POPULATION, MAX_TRIALS_PER_GPU
from offsweep.execution.ray_tune import resources
from offsweep.execution.ray_tune.trial_types import TrialConfig, TrialResult
from offsweep.execution.ready_queue import ReadyQueue
from offsweep.planning.stage_node import StageKind, StageNode
from offsweep.runners.attempt import StageAssignment
from offsweep.storage import checkpoints
from offsweep.storage.directory import StorageDirectory
from offsweep.storage.retry import SWEEP_RETRY_CAUSES, RetryPolicy
from offsweep.storage.store import Store

MAX_CONSECUTIVE_CRASHES = 5
"""A stage fails after this many worker crashes. A new checkpoint resets the count, so occasional
spot interruptions never fail a stage."""
RESOURCE_REFRESH_INTERVAL_SECONDS = 5
MIN_REPORT_INTERVAL_SECONDS = 2
MAX_REPORTS_PER_SECOND = 50  # over all trials, since a single driver processes every report
EXTRA_CLUSTER_TRIALS = 16
"""Pending trials beyond the known capacity, so that an autoscaler such as KubeRay's sees demand."""


class StageSearcher(tune.search.Searcher):
    """Suggests each stage once its parents are committed."""

    def __init__(
        self, request: ExecutionRequest, send_message: Callable[[DriverMessage], None]
    ) -> None:
        super().__init__()
        self._request = request
        self._send_message = send_message
        options = request.options
        self._autoscaler_resources = (
            resources.get_autoscaler_resources() if options.address else Counter[str]()
        )
        self._use_gpu = resources.should_use_gpu(options, request.nodes, self._autoscaler_resources)
        population_size = options.population or (DEFAULT_GPU_POPULATION if self._use_gpu else 1)
        self._queue = ReadyQueue(request.nodes, request.committed_attempts, population_size)
        retry_policy = RetryPolicy.from_environment(SWEEP_RETRY_CAUSES)
        self._store = Store(
            StorageDirectory.from_uri(request.preflight_check.store_uri, retry_policy)
        )
        # A trial is active while it is pending or running.
        self._active_trials: dict[str, Sequence[StageNode]] = {}  # by trial id
        self._active_trial_counts: Counter[str] = Counter()  # by resource name
        self._refresh_resources()
        # Each trial requests 1 / _trials_per_gpu of a GPU. Ray fills one GPU before it uses the
        # next, so the request is large enough to spread the trials over all GPUs.
        gpu_count = max(self._current_resources["GPU"], self._autoscaler_resources["GPU"], 1)
        trials_per_gpu_if_spread = math.ceil(self._queue.max_parallel_trials / gpu_count)
        self._trials_per_gpu = min(MAX_TRIALS_PER_GPU, trials_per_gpu_if_spread)
        self._collection_cpus = resources.count_collection_cpus(request.nodes, options)
        if self._use_gpu:
            send_message(GpuPlan(self._queue.list_training_populations(), gpu_count))
        self._crashes: dict[str, tuple[int, int]] = {}  # stage key → (checkpoint step, crash count)
        self._preflight_passed = False
        if not self._current_resources["CPU"]:
            send_message(f"{SWEEP_STARTED_MESSAGE}, and waits for the cluster to add a worker.")

    def __getstate__(self) -> dict[str, object]:
        """Pickle no state: Tune saves its searcher, but a sweep resumes from the store alone."""
        return {}

    def save(self, checkpoint_path: str) -> None:
        """Save nothing, since a sweep resumes from the store alone."""

    def suggest(self, trial_id: str) -> Any:
        """Return the next trial's config, None if no stage can start yet, or `FINISHED`."""
        nodes = self._queue.pop(self._has_capacity)
        if not nodes:
            # The stages of an active trial may still be requeued.
            return self.FINISHED if self._queue.is_empty and not self._active_trials else None
        self._active_trials[trial_id] = nodes
        self._active_trial_counts[self._get_resource_name(nodes[0].kind)] += 1
        return nodes[0].identity["settings"] | self._build_config(nodes)

    def _build_config(self, nodes: Sequence[StageNode]) -> TrialConfig:
        first_node = nodes[0]
        parent_keys = [key for node in nodes for key in node.parents.values()]
        parent_attempts = {key: self._queue.committed_attempts[key] for key in parent_keys}
        uses_gpu = self._get_resource_name(first_node.kind) == "GPU"
        device = "cuda" if uses_gpu else "cpu"
        cpu_count = self._collection_cpus if first_node.kind == "collect" else THREADS_PER_TRIAL
        title_suffix = f", and {len(nodes) - 1} more" if len(nodes) > 1 else ""
        return TrialConfig(
            stage=first_node.name,
            title=first_node.title + title_suffix,
            key=first_node.key,
            seed=first_node.seed,
            priority=self._queue.get_priority(first_node),
            gpus=1 / self._trials_per_gpu if uses_gpu else 0,
            report_seconds=max(
                MIN_REPORT_INTERVAL_SECONDS, len(self._active_trials) / MAX_REPORTS_PER_SECOND
            ),
            assignment=StageAssignment(
                nodes, parent_attempts, self._request.checkpoint_seconds, device, cpu_count
            ),
            preflight_check=self._request.preflight_check,
            fail_fast=not self._preflight_passed,
        )

    def on_trial_result(self, trial_id: str, result: Mapping[str, object]) -> None:
        # A trial reports progress only after its worker has passed the preflight check.
        if self._request.options.address and not self._preflight_passed:
            self._send_message(
                f"{SWEEP_STARTED_MESSAGE}: a worker has the same code, and can use the store."
            )
        self._preflight_passed = True
        fraction = cast(TrialResult, result)["fraction"]
        for node in self._active_trials[trial_id]:
            self._send_message(StageEvent(node.key, "running", fraction))

    def on_trial_complete(
        self, trial_id: str, result: Mapping[str, object] | None = None, error: bool = False
    ) -> None:
        nodes = self._active_trials.pop(trial_id)
        self._active_trial_counts[self._get_resource_name(nodes[0].kind)] -= 1
        try:
            self._handle_final_result(nodes, cast(TrialResult, result or {}))
        except StorageError as storage_error:
            self._send_message(storage_error)

    def _handle_final_result(self, nodes: Sequence[StageNode], result: TrialResult) -> None:
        """Mark `nodes` as committed, waiting or failed. See `TrialResult` for the keys.

        If `result` has none of the keys that are tested here, the worker crashed.
        """
        if "committed" in result:
            for key, attempt_id, status in result["committed"]:
                self._queue.mark_committed(key, attempt_id)
                self._send_message(StageEvent(key, status))
        elif "fatal_error" in result:
            self._send_message(result["fatal_error"])
        elif "corruption_message" in result:
            # These stages wait for the executor's next round, which recomputes the corrupt input.
            self._send_message(result["corruption_message"])
            for node in nodes:
                self._queue.remove_descendants(node.key)
                self._send_message(StageEvent(node.key, "waiting"))
        elif "reason" in result:
            self._handle_failure(nodes, result["reason"], result["traceback"])
        elif self._record_crash(nodes[0]) < MAX_CONSECUTIVE_CRASHES:
            self._requeue_nodes(nodes)
        else:
            reason = f"its process died {MAX_CONSECUTIVE_CRASHES} times in a row (out of memory?)"
            self._handle_failure(nodes, reason, traceback=reason)

    def _get_resource_name(self, kind: StageKind) -> str:
        return "GPU" if self._use_gpu and kind == "train" else "CPU"

    def _refresh_resources(self) -> None:
        self._current_resources = resources.get_current_resources()
        self._last_refresh_time = time.monotonic()

    def _has_capacity(self, kind: StageKind) -> bool:
        """Return whether another trial of `kind` may be created.

        The limit is 2 · slot_count, where slot_count trials can run at once. The surplus trials
        stay pending: each reuses the next idle Ray actor, or makes the autoscaler add a machine.
        """
        options = self._request.options
        # On a cluster, `cpus` is the maximum number of concurrent trials.
        if options.address and options.cpus and len(self._active_trials) >= options.cpus:
            return False
        if time.monotonic() - self._last_refresh_time > RESOURCE_REFRESH_INTERVAL_SECONDS:
            self._refresh_resources()
        resource = self._get_resource_name(kind)
        slot_count = max(self._current_resources[resource], self._autoscaler_resources[resource])
        if resource == "GPU":
            slot_count *= self._trials_per_gpu
        max_active_trials = 2 * slot_count + (EXTRA_CLUSTER_TRIALS if options.address else 0)
        return self._active_trial_counts[resource] < max_active_trials

    def _record_crash(self, node: StageNode) -> int:
        """Count a crash of `node`, and return the number of crashes since its latest checkpoint."""
        saved_checkpoints = checkpoints.list_checkpoints(
            self._store.directory / "stages" / node.key
        )
        latest_step = max((step for step, _ in saved_checkpoints), default=0)
        previous_step, previous_count = self._crashes.get(node.key, (0, 0))
        crash_count = 1 if latest_step > previous_step else previous_count + 1
        self._crashes[node.key] = max(latest_step, previous_step), crash_count
        return crash_count

    def _requeue_nodes(
        self, nodes: Sequence[StageNode], max_population_size: int | None = None
    ) -> None:
        self._queue.push(nodes, max_population_size)
        for node in nodes:
            self._send_message(StageEvent(node.key, "waiting"))

    def _handle_failure(self, nodes: Sequence[StageNode], reason: str, traceback: str) -> None:
        """Fail a single stage and block its descendants, or retry a population in two halves.

        A population may have failed because it is too large, or because of one member.
        """
        key = nodes[0].key
        print(f"Stage {key} failed.", traceback, sep="\n")
        if len(nodes) > 1:
            self._requeue_nodes(nodes, max_population_size=(len(nodes) + 1) // 2)
            return
        self._store.record_failure(key, reason)
        self._send_message(StageEvent(key, "failed", reason=reason))
        for blocked_key in self._queue.remove_descendants(key):
            self._send_message(StageEvent(blocked_key, "blocked"))
