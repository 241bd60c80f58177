"""Displays a sweep's progress: live bars on a terminal, and periodic summary lines otherwise."""

import time
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from offsweep.execution.messages import GpuPlan, StageEvent, StageState
from offsweep.execution.time_estimates import CpuTimeEstimate, GpuTimeEstimate
from offsweep.planning.stage_node import StageNode

MAX_PROGRESS_BARS = 12
PRINT_INTERVAL_SECONDS = 30


class ProgressTracker:
    """Tracks the state of each stage, and estimates the remaining time."""

    def __init__(self, nodes: Sequence[StageNode], stored_count: int) -> None:
        self.nodes = {node.key: node for node in nodes}
        self.running_fractions: dict[str, float] = {}  # other threads must iterate over a copy
        self.failed_keys: set[str] = set()
        self.counts: Counter[StageState] = Counter({"waiting": len(nodes), "done": stored_count})
        self._completed_fractions: dict[str, float] = {}
        self.apply_gpu_plan(GpuPlan(populations=[], gpu_count=0))

    def apply_gpu_plan(self, plan: GpuPlan) -> None:
        """Divide the stages between GPUs and CPUs. Call it before `record_event`."""
        self._gpu_estimate = GpuTimeEstimate(plan, self.nodes)
        cpu_keys = self.nodes.keys() - self._gpu_estimate.costs.keys()
        cpu_costs = {key: self.nodes[key].estimated_seconds for key in cpu_keys}
        self._cpu_estimate = CpuTimeEstimate(cpu_costs)

    def record_event(self, event: StageEvent, now: float) -> None:
        """Apply `event`, which was received at the monotonic time `now`, in seconds."""
        key, is_running = event.key, event.state == "running"
        previous_state: StageState = "running" if key in self.running_fractions else "waiting"
        self.counts[previous_state] -= 1
        self.counts[event.state] += 1
        if event.state == "failed":
            self.failed_keys.add(key)

        previous_fraction = self._completed_fractions.get(key, 0)
        is_unfinished = is_running or event.state == "waiting"
        fraction = max(previous_fraction, event.fraction) if is_unfinished else 1
        self._completed_fractions[key] = fraction
        # The time up to a stage's first progress is not measured, since it may include compilation.
        is_measurable = event.state == "done" or (is_running and previous_fraction > 0)
        estimate = self._cpu_estimate if key in self._cpu_estimate.costs else self._gpu_estimate
        estimate.record_progress(key, fraction - previous_fraction, is_running, is_measurable, now)

        if is_running:
            self.running_fractions[key] = fraction
        else:
            self.running_fractions.pop(key, None)

    def estimate_remaining_seconds(self) -> float | None:
        """Return the time of the CPUs or of the GPUs, whichever is longer; None if unknown."""
        cpu_seconds = self._cpu_estimate.estimate_remaining_seconds()
        if not self._gpu_estimate.costs:
            return cpu_seconds
        return max(cpu_seconds or 0, self._gpu_estimate.estimate_remaining_seconds())

    def get_progress(self) -> tuple[dict[str, float], float | None]:
        """Return each running stage's completed fraction, by key, and the sweep's seconds left."""
        return self.running_fractions.copy(), self.estimate_remaining_seconds()

    def __str__(self) -> str:
        normal_states: list[StageState] = ["done", "running", "waiting"]
        error_states: list[StageState] = ["diverged", "failed", "blocked"]
        states = normal_states + [state for state in error_states if self.counts[state]]
        line = "Stages: " + ", ".join(f"{self.counts[state]:,} {state}" for state in states)
        remaining_seconds = self.estimate_remaining_seconds()
        if remaining_seconds is None or not (self.running_fractions or self.counts["waiting"]):
            return line
        return f"{line}; about {timedelta(seconds=round(remaining_seconds))} left"


class ProgressDisplay:
    """A context manager that renders a `ProgressTracker`, and prints the driver's messages."""

    def __init__(self, tracker: ProgressTracker, console: Console) -> None:
        self._tracker = tracker
        self._console = console
        self._live = Live(
            console=console,
            get_renderable=self._render_progress,
            transient=True,
            refresh_per_second=1,
        )
        self._last_print_time = time.monotonic()

    def __enter__(self) -> Self:
        if self._console.file.isatty():  # in a notebook, is_terminal is true but redrawing fails
            self._live.start(refresh=True)
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._live.stop()

    def handle_message(self, message: StageEvent | GpuPlan | str) -> None:
        if isinstance(message, GpuPlan):
            self._tracker.apply_gpu_plan(message)
            return
        if isinstance(message, str):
            self._console.print(Text(message))
            return
        now = time.monotonic()
        self._tracker.record_event(message, now)
        if message.state == "failed":
            title = self._tracker.nodes[message.key].title
            self._console.print(Text(f"Failed: {title}: {message.reason}", "red"))
        if not self._live.is_started and now - self._last_print_time >= PRINT_INTERVAL_SECONDS:
            self._console.print(Text(str(self._tracker)))
            self._last_print_time = now

    def _render_progress(self) -> Group:
        table = Table.grid(padding=(0, 1))
        running_fractions = self._tracker.running_fractions.copy()
        for key, fraction in list(running_fractions.items())[:MAX_PROGRESS_BARS]:
            title = Text(self._tracker.nodes[key].title, no_wrap=True, overflow="ellipsis")
            progress_bar = ProgressBar(total=1, completed=fraction, width=16)
            table.add_row(progress_bar, f"{fraction:4.0%}", title)
        return Group(Text(str(self._tracker), "bold"), table)
