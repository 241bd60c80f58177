"""End-to-end sweeps from the command line, on a real local Ray instance."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path

import pandas as pd
import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import offsweep
from tests.support import (
    OFFSWEEP_COMMAND,
    disable_ray,
    read_commit_records,
    read_committed_files,
    require_shared_file,
    run_cli,
    run_in_process,
    save_spec,
    tiny,
)

# A user's algorithm: BC, with the fault that its `fault` setting selects.
FAULTY_ALGORITHM_SOURCE = """
import os, pathlib, time
from offsweep.algorithms.stages import Algorithm

class Faulty(Algorithm):
    fault: str
    actor_lr: float = 3e-4

    def stages(self):
        uses = ["fault", "actor_lr"]
        return self.stage("faulty", "faulty:build_learner", uses=uses, metrics=["clone_loss"])

def build_learner(task):
    from offsweep.algorithms import phased
    from offsweep.storage.directory import StorageDirectory

    fault = task.settings["fault"]
    marker = pathlib.Path(__file__).with_name("fault_injected")
    if fault == "raises":
        raise ValueError(f"injected error in {pathlib.Path.home()}")
    is_worker = len(task.ends) == 600  # the check before a sweep uses other data
    if fault == "dies" or (fault == "dies once" and is_worker and not marker.exists()):
        if fault == "dies once":
            marker.touch()
        os._exit(1)
    if fault == "stalls" and "MID_WRITE_MARKER" in os.environ:
        def stall_once(marker_variable):
            marker = pathlib.Path(os.environ[marker_variable])
            if not marker.exists():
                marker.touch()
                time.sleep(600)

        def write_and_stall(directory, name, data, original_write=StorageDirectory.write):
            if "checkpoint-500-" in name:
                original_write(directory, name, data[: len(data) // 2])
                stall_once("MID_WRITE_MARKER")
            original_write(directory, name, data)
            if "checkpoint-900-" in name:
                stall_once("POST_WRITE_MARKER")
        StorageDirectory.write = write_and_stall
    return phased.build_bc_learner(task)
"""


def write_faulty_algorithm(fault):
    """Write the algorithm's module, and return its entry for a spec."""
    Path("faulty.py").write_text(FAULTY_ALGORITHM_SOURCE)
    return {"use": "faulty.py:Faulty", "fault": fault}


@contextmanager
def start_command(*args, subcommand="sweep", **env_vars):
    """Run offsweep in the background, and kill its process tree on exit."""
    command = [*OFFSWEEP_COMMAND, subcommand, *args]
    # A shell's background jobs ignore SIGINT, and their children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process = psutil.Popen(command, env=os.environ | env_vars, stderr=subprocess.PIPE, text=True)
    try:
        yield process
    finally:
        kill_process_tree(process)


def list_process_tree(root):
    with suppress(psutil.NoSuchProcess):
        return [root, *root.children(recursive=True)]
    return []


def kill_process_tree(root):
    processes = list_process_tree(root)
    # Suspend all of them first, so that no process can react to another's death.
    for send_signal in psutil.Process.suspend, psutil.Process.kill:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                send_signal(process)
    root.wait()


def wait_until(condition, timeout_seconds=300):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def store_contains(pattern):
    return any(Path("store").glob(pattern))


def count_commit_records():
    return sum(path.suffix != ".part" for path in Path("store").glob("done/*"))


def read_scalars(tag):
    """Return the store's scalar events for `tag`, as TensorBoard reads them."""
    events = []
    for run_directory in Path("store").glob("tensorboard/*"):
        accumulator = EventAccumulator(str(run_directory)).Reload()
        if tag in accumulator.Tags()["scalars"]:
            events += accumulator.Scalars(tag)
    return events


def read_training_metadata():
    """Return each training stage's `facts`. Only those have a "mode": "eager" or "compiled"."""
    return [
        record.facts for record in read_commit_records("store").values() if "mode" in record.facts
    ]


def get_imported_modules(*args):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "offsweep", *args],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.slow
def test_without_a_compiler_a_sweep_runs_eagerly_warns_once_and_is_not_recomputed():
    spec = tiny(seeds=2, compile="always", algorithms={"bc": {}, "phased_gp": {"beta": [0, 1]}})
    result = run_cli("sweep", save_spec(spec), "--out", "store", env=os.environ | {"CXX": "absent"})
    assert result.returncode == 0
    assert (result.stdout + result.stderr).count("training runs eager") == 1
    assert "phased_gp(beta=1.0)" in result.stdout
    assert "Ray" not in result.stderr
    assert "Started a local Ray" in next(Path("store/logs").iterdir()).read_text()
    modes_and_threads = [(facts["mode"], facts["threads"]) for facts in read_training_metadata()]
    # Each of the 2 seeds has one BC stage, and a critic and an actor stage for each β.
    assert modes_and_threads == [("eager", 1)] * 10
    assert list(pd.read_parquet("store/reports/spec/runs.parquet")["status"]) == ["done"] * 6

    expected_records = read_commit_records("store")
    sweep_command = "sweep", "spec.yaml", "--out", "store"
    for command in (
        sweep_command,
        (*sweep_command, "--dry-run"),
        ("report", "store"),
        ("status", "store"),
        ["--help"],
    ):
        modules = get_imported_modules(*command)
        # offsweep.core.errors is always imported, so it shows that the import log was parsed.
        assert {"ray", "torch", "offsweep.core.errors"} & modules == {"offsweep.core.errors"}
    assert read_commit_records("store") == expected_records
    assert len(list(Path("store/logs").iterdir())) == 1


def test_a_failed_run_is_reported_and_does_not_stop_other_runs(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    algorithms = {fault: write_faulty_algorithm(fault) for fault in ("raises", "dies", "dies once")}
    algorithms |= {"divergent": {"use": "phased", "critic_lr": 1e30}, "bc": {}}
    result = run_cli(
        "sweep",
        save_spec(tiny(algorithms=algorithms)),
        "--out",
        "store",
        env=os.environ | {"HOME": str(home)},
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert 'faulty.py", line' in next(Path("store/logs").iterdir()).read_text()

    runs = pd.read_parquet("store/reports/spec/runs.parquet")
    assert list(runs["status"]) == ["failed", "failed", "done", "diverged", "done"]
    # The trial sees the user's HOME, not Ray's temporary one.
    assert runs["reason"][0] == f"the faulty stage: ValueError: injected error in {home}"
    assert (
        "dies on det:hopper-medium, seed 0: failed: the faulty stage: its process died"
        in result.stdout
    )
    assert not list(home.glob("*ray*"))
    status = offsweep.status("store").runs
    assert status[["run", "status"]].equals(runs[["run", "status"]])
    assert status["detail"][0] == runs["reason"][0]


def test_ray_tune_callbacks_and_tensorboard_receive_a_stages_settings_and_metrics(tmp_path):
    from ray.tune import Callback

    class RecordingCallback(Callback):
        def on_trial_complete(self, iteration, trials, trial, **info):
            fields = trial.config["stage"], trial.config.get("steps"), trial.last_result.get("step")
            with (tmp_path / "trials.txt").open("a") as file:
                print(*fields, "metrics/clone_loss" in trial.last_result, Path.home(), file=file)

    Path("hooks.py").write_text(
        "from ray.tune import Callback\n"
        "class EndCallback(Callback):\n"
        "    def on_experiment_end(self, trials, **info): open('end', 'w').write(str(trials[1]))"
    )
    report = offsweep.sweep(
        tiny(steps=250),
        "store",
        callbacks=[RecordingCallback(), "hooks.py:EndCallback"],
        quiet=True,
    )
    # The BC stage is named "clone". Trial 0 collects the dataset.
    assert Path("trials.txt").read_text().splitlines()[1] == f"clone 250 250 True {Path.home()}"
    assert Path("end").read_text() == "clone for bc, det:hopper-medium, seed 0"
    # Metrics are logged every 100 steps, and at the two snapshots (steps 125 and 250).
    assert [event.step for event in read_scalars("clone/clone_loss")] == [100, 125, 200, 250]
    assert read_scalars("evaluation/return")[0].value == pytest.approx(report.runs["return"][0])


@pytest.mark.durability
def test_a_search_that_is_killed_midway_gives_the_same_proposals_and_verdict():
    beta = {"low": 0.01, "high": 100, "log": True}
    tune_settings = {"budget": 4, "round_size": 2, "confirmation_seeds": 6}
    spec = tiny(algorithms={"phased_gp": {"beta": beta, "critic_lr": 0.01}}, tune=tune_settings)
    command = save_spec(spec), "--out", "store"
    with start_command(*command, subcommand="tune") as search:
        # `done/` has one commit record per stage, and the 12th is in the search's second round.
        wait_until(lambda: count_commit_records() >= 12)
        assert search.poll() is None
    assert "There is no verdict yet" in offsweep.report("store").conclusion[0]
    result = run_cli("tune", *command)
    assert result.returncode == 0

    with disable_ray():
        uninterrupted = offsweep.tune("spec.yaml", "uninterrupted", quiet=True)
    assert uninterrupted.conclusion[0] in result.stdout
    assert offsweep.report("store").runs.equals(uninterrupted.runs)
    assert read_committed_files("store") == read_committed_files("uninterrupted")


@pytest.mark.durability
def test_a_sweep_killed_at_several_points_gives_bit_identical_results():
    algorithms = {"stalls": write_faulty_algorithm("stalls"), "td3_bc": {}, "phased_gp": {}}
    spec = tiny(steps=1500, compile="always", checkpoint_seconds=0, algorithms=algorithms)
    command = save_spec(spec), "--out", "store"
    # A file that the algorithm's source names is part of its stage key, so the paths of the
    # marker files are passed in environment variables.
    markers = {
        name: Path(name.lower()).absolute() for name in ("MID_WRITE_MARKER", "POST_WRITE_MARKER")
    }
    kill_conditions = [
        lambda: store_contains("logs/*"),  # as Ray starts
        markers["MID_WRITE_MARKER"].exists,  # half-way through writing a checkpoint
        markers["POST_WRITE_MARKER"].exists,  # before the previous checkpoint is deleted
        lambda: count_commit_records() > initial_commit_count,  # just after a stage commits
    ]
    for kill_condition in kill_conditions:
        initial_commit_count = count_commit_records()
        with start_command(*command, **markers) as sweep:
            wait_until(kill_condition)
            assert sweep.poll() is None
    assert run_cli("sweep", *command).returncode == 0

    training_metadata = read_training_metadata()
    assert {metadata["mode"] for metadata in training_metadata} == {"compiled"}
    assert any(metadata["resumed_from"] >= 900 for metadata in training_metadata)
    uninterrupted_store, _ = run_in_process(spec, "uninterrupted")
    assert read_committed_files("store") == read_committed_files(uninterrupted_store)


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.durability)]
)
def test_ray_uses_only_loopback_and_exits_on_a_signal_and_status_tracks_the_sweep(signal_number):
    with start_command(
        save_spec(tiny(steps=10**7, checkpoint_seconds=0)), "--out", "store"
    ) as sweep:
        wait_until(lambda: store_contains("stages/*/*/checkpoint-*"))
        processes = list_process_tree(sweep)
        addresses = []
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                connections = process.net_connections()
                addresses += [ip_address(connection.laddr.ip) for connection in connections]
        temporary_home = Path(processes[1].environ()["HOME"])  # of the Ray driver process
        assert len(addresses) > 5  # Ray's sockets were found
        for address in addresses:
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback

        # The BC stage is named "clone".
        wait_until(lambda: list(offsweep.status("store").runs["detail"]) == ["clone 0%"])
        wait_until(lambda: offsweep.status("store").seconds_left["spec"])
        assert re.search(
            r"running +clone 0%\n.*1 running; about .* left", run_cli("status", "store").stdout
        )
        wait_until(lambda: len(read_scalars("clone/clone_loss")) > 1, timeout_seconds=60)

        sweep.send_signal(signal_number)
        _, stderr = sweep.communicate(timeout=30)
        if signal_number == signal.SIGINT:
            assert sweep.returncode == 130
            assert stderr.endswith("to resume, run:\n  offsweep sweep spec.yaml --out store\n")
            assert not any(map(is_alive, processes))
        assert "1 waiting; it is not running" in run_cli("status", "store").stdout
        wait_until(
            lambda: not any(map(is_alive, processes)) and not temporary_home.exists(),
            timeout_seconds=20,
        )


@pytest.mark.slow
def test_four_seeds_on_two_workers_compile_their_graph_only_once(tmp_path):
    env_vars = {
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
        "TORCH_LOGS": "+torch._inductor.codecache",
        "RAY_DEDUP_LOGS": "0",
    }
    spec = save_spec(tiny(seeds=4, compile="always"))
    assert (
        run_cli("sweep", spec, "--out", "store", "--cpus", 2, env=os.environ | env_vars).returncode
        == 0
    )
    log = next(Path("store/logs").iterdir()).read_text()
    assert log.count("fx graph cache miss") == 1
    assert (
        log.count("fx graph cache hit") <= 1
    )  # the other worker loads it once, if it gets a stage


@pytest.mark.slow
def test_a_sweep_runs_from_a_python_whose_path_has_a_space(tmp_path):
    (tmp_path / "my env").symlink_to(sys.prefix)
    python_executable = tmp_path / "my env" / Path(sys.executable).relative_to(sys.prefix)
    command = [
        python_executable,
        "-m",
        "offsweep",
        "sweep",
        save_spec(tiny(compile="always")),
        "--out",
        "my runs",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0
    assert "path has a space or a quote, so training runs eager" in result.stderr


@pytest.mark.slow
def test_a_worker_startup_timeout_raises_an_error(monkeypatch):
    monkeypatch.setattr("offsweep.execution.driver_process.STARTUP_TIMEOUT_SECONDS", 0)
    with pytest.raises(offsweep.RunError, match="Ray started no worker"):
        offsweep.sweep(tiny(), "store", quiet=True)


def test_bad_input_exits_with_2_before_ray_starts():
    result = run_cli(
        "sweep", "quickstart", "--out", "store", "--set", "algorithms.phased_gp.beta=-1"
    )
    assert result.returncode == 2
    assert result.stderr == (
        "Error: quickstart: algorithms.phased_gp.beta is -1, "
        "but should be greater than or equal to 0\n"
    )
    assert not Path("store").exists()


@pytest.mark.slow
def test_every_algorithm_scores_at_least_60_on_walker2d():
    policy = require_shared_file("policies/sac-Walker2d-v3.zip")
    run_cli(
        "data",
        "collect",
        "--env",
        "Walker2d-v4",
        "--policy",
        policy,
        "--steps",
        100_000,
        "--out",
        "w.hdf5",
        check=True,
    )
    spec = {
        "datasets": [{"path": "w.hdf5", "env": "Walker2d-v4"}],
        "seeds": 3,
        "steps": 20_000,
        "evaluation": {"curve_episodes": 0},
        "algorithms": {"bc": {}, "td3_bc": {}, "phased": {}, "phased_gp": {}},
    }
    subprocess.run([*OFFSWEEP_COMMAND, "sweep", save_spec(spec), "--out", "store"], check=True)
    runs = pd.read_parquet("store/reports/spec/runs.parquet")
    mean_scores = runs.groupby("algorithm")["score"].mean()
    assert len(mean_scores) == 4
    assert mean_scores.min() >= 60
