"""The queue that decides which stages run next."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from graphlib import TopologicalSorter

from offsweep.planning.continuation import find_planned_prefixes
from offsweep.planning.stage_node import StageKind, StageNode

Priority = tuple[float, int, str]
"""(−critical path cost, index in the plan, stage key). The lowest runs first.

A stage's critical path cost is the largest sum of `estimated_seconds` over any chain of stages from
it to one of its descendants.
"""


class ReadyQueue:
    """A priority queue of the stages whose parents are committed, longest critical path first.

    A population is a group of stages with the same `population_key` that one trial trains as a
    vectorised batch (not Population Based Training). A stage that runs alone is a population of 1.

    Populations are formed in advance, and each waits until all of its members are ready. Grouping
    whichever stages are ready would give small populations of many sizes, and the training step is
    compiled again for each size.
    """

    def __init__(
        self,
        nodes: Sequence[StageNode],
        committed_attempts: Mapping[str, str],
        max_population_size: int = 1,
    ) -> None:
        """`nodes` is in topological order. `committed_attempts` maps stage key → attempt id."""
        self.committed_attempts = dict(committed_attempts)
        self._pending_populations: dict[str, list[StageNode]] = {}  # by the key of each member
        self._ready_heaps: dict[StageKind, list[Priority]] = defaultdict(list)
        self._children: dict[str, list[StageNode]] = defaultdict(list)
        # A stage also waits for a shorter stage from which it can continue, unless that one fails.
        self._prefix_keys = find_planned_prefixes(nodes)
        self._dependencies = {node.key: set(node.parents.values()) for node in nodes}
        for key, prefix_key in self._prefix_keys.items():
            self._dependencies[key].add(prefix_key)
        indexed_nodes = {node.key: (index, node) for index, node in enumerate(nodes)}
        sorted_keys = TopologicalSorter(self._dependencies).static_order()
        sorted_nodes = [indexed_nodes[key] for key in sorted_keys if key in indexed_nodes]

        self._priorities: dict[str, Priority] = {}
        for index, node in reversed(sorted_nodes):
            children = self._children[node.key]
            child_path_cost = max((-self.get_priority(child)[0] for child in children), default=0)
            self._priorities[node.key] = (
                -(child_path_cost + node.estimated_seconds),
                index,
                node.key,
            )
            for dependency_key in self._dependencies[node.key]:
                self._children[dependency_key].append(node)

        # Stages at equal depth cannot depend on each other, so grouping them cannot deadlock.
        depths: dict[str, int] = {}
        for _, node in sorted_nodes:
            dependency_depths = (depths.get(key, 0) for key in self._dependencies[node.key])
            depths[node.key] = max(dependency_depths, default=0) + 1
        groups: dict[Hashable, list[StageNode]] = defaultdict(list)
        for node in nodes:
            runs_alone = node.kind != "train" or max_population_size == 1
            group_key = node.key if runs_alone else (node.population_key, depths[node.key])
            groups[group_key].append(node)
        trial_counts_by_depth: Counter[int] = Counter()
        for group in groups.values():
            self.push(group, max_population_size)
            if group[0].kind == "train":
                trial_counts_by_depth[depths[group[0].key]] += math.ceil(
                    len(group) / max_population_size
                )
        self.max_parallel_trials = max(trial_counts_by_depth.values(), default=1)
        """The largest number of training trials at any one depth of the stage graph."""

    @property
    def is_empty(self) -> bool:
        """Whether no stage is left, either ready or waiting for a parent."""
        return not self._pending_populations

    def list_training_populations(self) -> list[list[str]]:
        """Return the stage keys of each population of training stages that has not been popped."""
        return [
            [member.key for member in members]
            for key, members in self._pending_populations.items()
            if members[0].key == key and members[0].kind == "train"
        ]

    def get_priority(self, node: StageNode) -> Priority:
        return self._priorities[node.key]

    def pop(self, has_capacity: Callable[[StageKind], bool] = lambda kind: True) -> list[StageNode]:
        """Remove and return the next ready population whose `kind` has capacity, or else []."""
        heaps = [heap for kind, heap in self._ready_heaps.items() if heap and has_capacity(kind)]
        if not heaps:
            return []
        first_heap = min(heaps, key=lambda heap: heap[0])
        _, _, key = heapq.heappop(first_heap)
        members = self._pending_populations[key]
        for member in members:
            del self._pending_populations[member.key]
        return members

    def push(self, nodes: Sequence[StageNode], max_size: int | None = None) -> None:
        """Add stages with one `population_key`, split evenly into populations of ≤ `max_size`."""
        population_count = math.ceil(len(nodes) / (max_size or len(nodes)))
        for index in range(population_count):
            start = index * len(nodes) // population_count
            stop = (index + 1) * len(nodes) // population_count
            members = list(nodes[start:stop])
            self._pending_populations |= {member.key: members for member in members}
            self._enqueue_if_ready(members)

    def mark_committed(self, key: str, attempt_id: str) -> None:
        """Record the commit of the stage `key`, and enqueue the populations that become ready."""
        self.committed_attempts[key] = attempt_id
        # Keyed by id(members), since several children may share one population.
        child_populations: dict[int, list[StageNode]] = {}
        for child in self._children[key]:
            if members := self._pending_populations.get(child.key):
                child_populations[id(members)] = members
        for members in child_populations.values():
            self._enqueue_if_ready(members)

    def remove_descendants(self, key: str) -> list[str]:
        """Remove the pending descendants of the stage `key`, and return their keys."""
        removed_keys = []
        for child in self._children[key]:
            if self._prefix_keys.get(child.key) == key:
                del self._prefix_keys[child.key]
                self._dependencies[child.key].remove(key)
                self._enqueue_if_ready(self._pending_populations.get(child.key, []))
            elif key in child.parents.values() and child.key in self._pending_populations:
                members = self._pending_populations.pop(child.key)
                members.remove(child)  # the other members may have waited only for this one
                self._enqueue_if_ready(members)
                removed_keys += [child.key, *self.remove_descendants(child.key)]
        return removed_keys

    def _enqueue_if_ready(self, members: Sequence[StageNode]) -> None:
        parent_keys = (key for member in members for key in self._dependencies[member.key])
        if members and all(key in self.committed_attempts for key in parent_keys):
            priority = min(map(self.get_priority, members))
            heapq.heappush(self._ready_heaps[members[0].kind], priority)
