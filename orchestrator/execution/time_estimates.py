"""Estimating the time that a sweep's stages still need, on CPUs and on GPUs.

A stage's cost is its predicted duration in seconds. The measured progress corrects that prediction.
"""

from collections import deque
from collections.abc import Mapping

from offsweep.execution.messages import GpuPlan
from offsweep.planning.stage_node import StageNode

MAX_CPU_SAMPLES = 300  # the throughput is measured over this many recent events

# How many times faster than one core a data-centre GPU trains a stage: as a member of a large
# population, and alone.
GPU_POPULATION_SPEEDUP, GPU_SINGLE_SPEEDUP = 300, 30
GPU_WINDOW_SECONDS = 120
GPU_PREDICTION_WEIGHT_SECONDS = 3  # the prediction counts as a measurement of this duration


class CpuTimeEstimate:
    """Each running stage has its own cores, so throughput is measured per stage."""

    def __init__(self, costs: Mapping[str, float]) -> None:
        self.costs = costs
        self._remaining_cost = sum(costs.values())
        self._running_keys: set[str] = set()
        self._peak_concurrency = 1
        self._last_event_times: dict[str, float] = {}
        # Pairs of (elapsed seconds, cost completed in that time).
        self._samples: deque[tuple[float, float]] = deque(maxlen=MAX_CPU_SAMPLES)

    def record_progress(
        self, key: str, fraction_gain: float, is_running: bool, is_measurable: bool, now: float
    ) -> None:
        """`is_measurable` is false if `fraction_gain` may have included compilation."""
        cost = fraction_gain * self.costs[key]
        self._remaining_cost -= cost
        if is_measurable:
            self._samples.append((now - self._last_event_times.get(key, now), cost))
        self._last_event_times[key] = now
        if is_running:
            self._running_keys.add(key)
        else:
            self._running_keys.discard(key)
        self._peak_concurrency = max(self._peak_concurrency, len(self._running_keys))

    def estimate_remaining_seconds(self) -> float | None:
        """Return None if no progress has been measured yet."""
        samples = self._samples.copy()  # another thread may append
        sampled_cost = sum(cost for _, cost in samples)
        if not sampled_cost:
            return None
        seconds_per_cost = sum(seconds for seconds, _ in samples) / sampled_cost
        return max(0, self._remaining_cost) * seconds_per_cost / self._peak_concurrency


class GpuTimeEstimate:
    """Running stages share a GPU, so throughput is measured over all of them together."""

    def __init__(self, plan: GpuPlan, nodes: Mapping[str, StageNode]) -> None:
        self.costs = {
            key: nodes[key].estimated_seconds
            / min(GPU_POPULATION_SPEEDUP, GPU_SINGLE_SPEEDUP * len(population))
            for population in plan.populations
            for key in population
        }
        self._remaining_cost = sum(self.costs.values())
        self._gpu_count = min(plan.gpu_count, len(plan.populations))
        self._seconds_per_cost = 1 / max(1, self._gpu_count)
        self._measured_cost = 0.0
        self._samples: deque[tuple[float, float]] = deque()  # (time, measured cost until then)

    def record_progress(
        self, key: str, fraction_gain: float, is_running: bool, is_measurable: bool, now: float
    ) -> None:
        cost = fraction_gain * self.costs[key]
        self._remaining_cost -= cost
        if not is_measurable:
            return
        self._measured_cost += cost
        self._samples.append((now, self._measured_cost))
        while now - self._samples[0][0] > GPU_WINDOW_SECONDS:
            self._samples.popleft()
        start_time, start_cost = self._samples[0]
        seconds = GPU_PREDICTION_WEIGHT_SECONDS + now - start_time
        predicted_cost = GPU_PREDICTION_WEIGHT_SECONDS * self._gpu_count
        self._seconds_per_cost = seconds / (predicted_cost + self._measured_cost - start_cost)

    def estimate_remaining_seconds(self) -> float:
        return max(0, self._remaining_cost) * self._seconds_per_cost
