"""A sweep on three nodes and S3, with injected faults, is bit-identical to a fault-free one."""

import os
import random
import signal
import time
from contextlib import suppress

import pytest

from tests.cluster import project
from tests.cluster.hosts import wait_until
from tests.cluster.manual_cluster import (
    HEAD_ADDRESS,
    NODE_FAILURE_DETECTION_SECONDS,
    TOKEN,
    start_cluster,
    start_ray,
)
from tests.support import read_commit_records

STORE_URI = "s3://bucket/runs"


class FaultInjector:
    """Runs a sweep and injects faults. Only `kill_driver` restarts the sweep."""

    def __init__(self, network, seed):
        self._network = network
        self._rng = random.Random(seed)
        self._start_sweep()

    def inject_fault(self, method_name):
        """Call the method `method_name` at a random time while the sweep is running."""
        wait_until(
            lambda: any(map(project.list_trial_pids, self._network.nodes)),
            "a trial to start",
            timeout_seconds=120,
        )
        time.sleep(self._rng.uniform(1, 6))
        assert self.sweep_process.poll() is None, self.sweep_output
        getattr(self, method_name)()

    @property
    def sweep_output(self):
        return (self._network.head.tmp_directory / "sweep.log").read_text()

    def kill_trial(self):
        def list_all_trial_pids():
            return [pid for node in self._network.nodes for pid in project.list_trial_pids(node)]

        trial_pids = wait_until(list_all_trial_pids, "a trial to start", timeout_seconds=60)
        with suppress(ProcessLookupError):
            os.kill(self._rng.choice(trial_pids), signal.SIGKILL)

    def kill_node(self):
        self._reboot_worker(self._choose_busy_worker())

    def kill_driver(self):
        os.killpg(self.sweep_process.pid, signal.SIGKILL)
        self.sweep_process.wait()
        self._start_sweep()

    def kill_s3_server(self):
        self._network.s3.kill()
        time.sleep(self._rng.uniform(0, 3))
        self._network.s3.start()

    def suspend_node(self):
        """Suspend a worker until Ray has declared it dead and its stage has moved elsewhere."""
        worker = self._choose_busy_worker()
        worker.suspend_processes()
        time.sleep(NODE_FAILURE_DETECTION_SECONDS + 5)
        worker.resume_processes()
        wait_until(
            lambda: not project.list_trial_pids(worker),
            "the stale trial to exit",
            timeout_seconds=60,
        )
        self._reboot_worker(worker)

    def fill_disk(self):
        storage = self._network.storage
        filler_path = self._network.s3.directory / "data" / "filler"
        assert "No space" in storage.run_command("cp", "/dev/zero", filler_path, check=False).stderr
        time.sleep(10)
        storage.run_command("rm", filler_path)

    def _choose_busy_worker(self):
        def list_busy_workers():
            return [worker for worker in self._network.workers if project.list_trial_pids(worker)]

        return self._rng.choice(wait_until(list_busy_workers, "a busy worker", timeout_seconds=120))

    def _reboot_worker(self, worker):
        worker.power_off()
        worker.power_on()
        start_ray(worker)

    def _start_sweep(self):
        command = "offsweep", "sweep", "spec.yaml", "--out", STORE_URI, "--address", HEAD_ADDRESS
        self.sweep_process = self._network.head.start_command(*command, log_name="sweep.log")


def assert_sweep_survives_faults(faults, seed_count, directory):
    with start_cluster(directory / "hosts") as network:
        project.write_project(network.head.home, seeds=seed_count)
        project.enable_throttling(network.nodes)
        injector = FaultInjector(network, seed=0)
        for fault in faults:
            injector.inject_fault(fault)
        project.disable_throttling(network.nodes)
        assert injector.sweep_process.wait(timeout=400) == 0, injector.sweep_output

        store = project.download_store(network.laptop, STORE_URI)
        # At least one stage resumed from a checkpoint.
        assert any(
            record.facts.get("resumed_from") for record in read_commit_records(store).values()
        )
        assert list(store.glob("stages/*/*/checkpoint-*"))

        def clean_removes_every_checkpoint():
            network.laptop.run_command("offsweep", "clean", STORE_URI, "--older-than", 0)
            cleaned_store = project.download_store(network.laptop, STORE_URI)
            return not list(cleaned_store.glob("stages/*/*/checkpoint-*"))

        # A killed driver's heartbeat protects its stages until it expires.
        wait_until(clean_removes_every_checkpoint, "clean to succeed", timeout_seconds=180)
        store = project.download_store(network.laptop, STORE_URI)
        project.assert_matches_local_run(store, network.head.home, directory)
        project.assert_contains_no_secrets(store, TOKEN)


@pytest.mark.durability
def test_a_sweep_survives_killing_a_trial_a_node_the_s3_server_and_the_driver(tmp_path):
    faults = ["kill_trial", "kill_node", "kill_s3_server", "kill_driver", "kill_trial"]
    assert_sweep_survives_faults(faults, seed_count=6, directory=tmp_path)


@pytest.mark.cluster
def test_a_sweep_survives_twenty_kills_a_suspended_node_and_a_full_disk(tmp_path):
    faults = 11 * ["kill_trial"] + 4 * ["kill_node"] + 3 * ["kill_driver"] + 2 * ["kill_s3_server"]
    faults += ["suspend_node", "fill_disk"]
    random.Random(0).shuffle(faults)
    assert_sweep_survives_faults(faults, seed_count=12, directory=tmp_path)
