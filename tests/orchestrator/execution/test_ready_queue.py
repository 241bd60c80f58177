"""Stage scheduling. A population is a group of stages that one trial trains as a batch."""

from dataclasses import replace
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st

from offsweep.execution.messages import GpuPlan, StageEvent
from offsweep.execution.progress_display import ProgressTracker
from offsweep.execution.ready_queue import ReadyQueue
from offsweep.planning.planner import make_plan
from offsweep.planning.stage_node import CodeVersion, StageNode
from tests.support import tiny


def make_node(name, *parents, cost=1):
    parent_keys = {parent.name: parent.key for parent in parents}
    return StageNode("train", name, CodeVersion("x:y", 1), {}, parent_keys, estimated_seconds=cost)


@given(st.randoms(), st.sampled_from([1, 4]))
def test_every_stage_runs_once_after_its_parents_unless_an_ancestor_failed(rng, population_size):
    nodes = []
    for index in range(15):
        parent_count = min(index, rng.randint(0, 3))
        parents = {parent.key: parent.key for parent in rng.sample(nodes, parent_count)}
        nodes.append(replace(make_node("stage", cost=rng.random()), parents=parents, seed=index))
    failing_keys = {node.key for node in rng.sample(nodes, 2)}
    expected_blocked = set()
    for node in nodes:
        if (failing_keys | expected_blocked) & set(node.parents.values()):
            expected_blocked.add(node.key)

    queue = ReadyQueue(nodes, committed_attempts={}, max_population_size=population_size)
    running, started, blocked = [], [], []
    while running or not queue.is_empty:
        ready_populations = iter(queue.pop, [])  # pops until the result is []
        for node in chain(*ready_populations):
            assert set(node.parents.values()) <= queue.committed_attempts.keys()
            running.append(node.key)
            started.append(node.key)
        key = running.pop(rng.randrange(len(running)))
        if key in failing_keys:
            blocked += queue.remove_descendants(key)
        else:
            queue.mark_committed(key, "attempt")
    assert sorted(blocked) == sorted(expected_blocked)
    assert sorted(started + blocked) == sorted(node.key for node in nodes)


def test_the_stage_with_the_longest_critical_path_starts_first():
    independent, parent = make_node("independent", cost=5), make_node("parent")
    child = make_node("child", parent, cost=9)
    assert ReadyQueue([independent, parent, child], committed_attempts={}).pop() == [parent]


def test_the_remaining_time_is_estimated_from_the_measured_throughput():
    first, second = make_node("first", cost=100), make_node("second", cost=50)
    tracker = ProgressTracker([first, second], stored_count=3)
    tracker.record_event(StageEvent(first.key, "running"), now=0)
    assert str(tracker) == "Stages: 3 done, 1 running, 1 waiting"
    # The time until the first progress report (60 s) is ignored, since it includes compilation.
    tracker.record_event(StageEvent(first.key, "running", fraction=0.05), now=60)
    tracker.record_event(StageEvent(first.key, "running", fraction=0.25), now=68)
    # 20% of the first stage's cost of 100 took 8 s, so the remaining cost of 75 + 50 takes 50 s.
    assert tracker.estimate_remaining_seconds() == pytest.approx(50)
    assert str(tracker).endswith("about 0:00:50 left")


def test_the_time_left_on_a_gpu_is_predicted_at_once_and_then_measured():
    members = [replace(make_node("member", cost=6000), seed=seed) for seed in range(20)]
    collection = replace(make_node("collection", cost=50), kind="collect")
    tracker = ProgressTracker([collection, *members], stored_count=0)
    tracker.apply_gpu_plan(GpuPlan([[member.key for member in members]], gpu_count=1))
    for now, fraction in (0, 0), (5, 0.1), (10, 0.2):
        tracker.record_event(StageEvent(collection.key, "running", fraction), now)
    # The collection's throughput, that of one core, would give 120,000 s.
    assert tracker.estimate_remaining_seconds() == pytest.approx(20 * 6000 / 300)

    tracker.record_event(StageEvent(collection.key, "done"), now=50)
    for second in range(0, 202, 2):  # this GPU needs 1,000 s
        for member in members:
            tracker.record_event(StageEvent(member.key, "running", second / 1000), 100 + second)
    assert tracker.estimate_remaining_seconds() == pytest.approx(800, rel=0.1)


@pytest.mark.parametrize("does_prefix_fail", [False, True])
def test_a_longer_stage_waits_for_a_shorter_one_but_does_not_fail_with_it(does_prefix_fail):
    plan = make_plan(tiny(algorithms={"bc": {"steps": [40, 20]}}))
    longer, shorter = [node for node in plan.nodes.values() if node.kind == "train"]
    queue = ReadyQueue([longer, shorter], {longer.parents["dataset"]: "attempt"})
    assert list(iter(queue.pop, [])) == [[shorter]]
    if does_prefix_fail:
        assert queue.remove_descendants(shorter.key) == []
    else:
        queue.mark_committed(shorter.key, "attempt")
    assert list(iter(queue.pop, [])) == [[longer]]


def test_a_population_contains_only_stages_with_equal_tensor_shapes():
    algorithm = {"use": "td3_bc", "alpha": [1.0, 2.0], "batch_size": [32, 64]}
    datasets = ["det:hopper-medium", "det:hopper-expert", "det:walker2d-medium"]
    plan = make_plan(tiny(datasets=datasets, seeds=2, algorithms={"td3_bc": algorithm}))
    committed = {key: "attempt" for key, node in plan.nodes.items() if node.kind == "collect"}
    missing_nodes = [node for node in plan.nodes.values() if node.key not in committed]
    queue = ReadyQueue(missing_nodes, committed, max_population_size=6)
    populations = list(iter(queue.pop, []))
    # Each dataset has 4 stages per batch size (2 alphas × 2 seeds). The two Hopper datasets' 8 are
    # split in two, and Walker2d's 4 form one population: 3 populations per batch size.
    assert sorted(map(len, populations)) == 6 * [4] and queue.max_parallel_trials == 6
    for population in populations:
        shapes = {(node.settings["batch_size"], *node.details.dimensions) for node in population}
        assert len(shapes) == 1

    queue.push(max(populations, key=len), max_size=3)
    assert list(map(len, iter(queue.pop, []))) == [2, 2]


def test_a_population_waits_for_all_of_its_members():
    first, second = make_node("first"), make_node("second")
    children = [make_node("child", first), make_node("child", second)]
    queue = ReadyQueue([first, second, *children], committed_attempts={}, max_population_size=8)
    assert list(iter(queue.pop, [])) == [[first], [second]]
    queue.mark_committed(first.key, "attempt")
    assert queue.pop() == []
    queue.mark_committed(second.key, "attempt")
    assert queue.pop() == children


def test_a_stage_kind_without_capacity_does_not_block_other_kinds():
    training = make_node("train", cost=9)
    evaluation = replace(make_node("evaluate"), kind="evaluate")
    queue = ReadyQueue([training, evaluation], committed_attempts={})
    assert queue.pop(lambda kind: kind != "train") == [evaluation]
    assert queue.pop(lambda kind: kind != "train") == []
    assert queue.pop() == [training]
