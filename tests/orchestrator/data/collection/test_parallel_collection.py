"""Collecting in several processes gives the dataset of one process."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from ray import tune

import offsweep
from offsweep.core.progress import run_to_completion
from offsweep.data.collection.rollout import RolloutBuffer, collect_transitions
from offsweep.data.sources import resolve_source
from tests.support import read_committed_files, run_in_process, tiny

ENDLESS_COLLECTION = """
from offsweep.data.collection.rollout import collect_transitions
from offsweep.data.sources import resolve_source

config = resolve_source({"ref": "det:hopper-medium"}).rollout_config
for fraction in collect_transitions(config, max_process_count=3):
    print(fraction, flush=True)
"""


@pytest.mark.parametrize("resumed_episode_count", [0, 13])
def test_the_dataset_does_not_depend_on_the_process_count(resumed_episode_count, monkeypatch):
    monkeypatch.setattr("offsweep.data.collection.rollout.MIN_TRANSITIONS_PER_PROCESS", 1)
    entry = {"ref": "det:hopper-medium", "transitions": 5000, "noise": 1.0}  # episodes are short
    config = resolve_source(entry).rollout_config
    expected = run_to_completion(collect_transitions(config))
    assert len(expected.returns) > 30

    buffer = RolloutBuffer(config)
    interrupted_collection = collect_transitions(config, buffer)
    for _ in range(resumed_episode_count):
        next(interrupted_collection)
    dataset = run_to_completion(collect_transitions(config, buffer, max_process_count=3))
    assert dataset.content_hash() == expected.content_hash()


def test_no_process_outlives_a_killed_collection():
    with subprocess.Popen(
        [sys.executable, "-c", ENDLESS_COLLECTION], stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        children = psutil.Process(process.pid).children()
        os.kill(process.pid, signal.SIGKILL)
    assert len(children) == 3

    def is_running(child):
        try:
            return child.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(is_running, children)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_sweep_with_one_dataset_reserves_every_core_for_its_collection(monkeypatch):
    monkeypatch.setattr("offsweep.planning.dataset_nodes.SECONDS_PER_TRANSITION", 1)  # long enough

    class CpuRecorder(tune.Callback):
        def on_trial_start(self, iteration, trials, trial, **info):
            cpus = trial.placement_group_factory.required_resources["CPU"]
            with log_path.open("a") as log:
                print(trial.config["stage"], int(cpus), file=log)

    log_path = Path("cpus.txt").absolute()
    spec = tiny(datasets=[{"ref": "det:halfcheetah-medium", "transitions": 30_000}])
    offsweep.sweep(spec, "store", cpus=2, callbacks=[CpuRecorder()], quiet=True)
    assert log_path.read_text().splitlines() == ["collection 2", "clone 1", "evaluation 1"]
    assert read_committed_files("store") == read_committed_files(run_in_process(spec, "serial")[0])
