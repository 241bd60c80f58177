"""Running stages without Ray: their outputs, determinism, checkpoints and memory use.

`clone` is the stage that trains the BC policy. A commit record's `facts` are the stage's metadata.
"""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import safetensors.torch
import torch

import offsweep
from offsweep.algorithms import networks
from offsweep.algorithms.registry import TD3BC
from offsweep.algorithms.trainer import Trainer, unflatten_state
from offsweep.compilation import inductor
from offsweep.core.progress import run_to_completion
from offsweep.planning.planner import make_plan
from offsweep.policy import Policy
from offsweep.runners import preprocessing
from offsweep.runners.context import StageContext
from offsweep.runners.dataset_cache import load_shared_columns
from offsweep.runners.update_cache import UpdateCache, get_update_cache
from offsweep.storage import parquet_logs
from offsweep.storage.artifact_names import EPISODES_FILENAME, TRAINING_LOG_FILENAME
from offsweep.storage.checkpoints import CheckpointManager
from tests.support import (
    SMALL_TRAINING_SETTINGS,
    create_attempt,
    read_commit_records,
    read_committed_files,
    record_pendulum_table,
    run_in_process,
    tiny,
)

ALGORITHMS = {"bc": {}, "td3_bc": {}, "phased_gp": {}}


def read_stage_files(store, plan, name):
    [key] = [key for key, node in plan.nodes.items() if node.name == name]
    return read_committed_files(store)[key]


def run_until_stage(name, spec, out="store"):
    """Compute the stages before `name`, and return the store and that stage's node."""
    store, plan = run_in_process(spec, out, stop_before=lambda node: node.name == name)
    return store, next(node for node in plan.nodes.values() if node.name == name)


def test_a_stages_output_depends_on_its_seed_but_not_on_other_stages():
    single_run_files = read_committed_files(
        run_in_process(tiny(algorithms={"phased_gp": {}}), "a")[0]
    )
    store, plan = run_in_process(tiny(seeds=[1, 0], algorithms=ALGORITHMS), "b")
    sweep_files = read_committed_files(store)
    assert {key: sweep_files[key] for key in single_run_files} == single_run_files
    results = [
        files.get("weights.safetensors") or files[EPISODES_FILENAME]
        for key, files in sweep_files.items()
        if plan.nodes[key].parents  # every stage except the dataset
    ]
    # Each seed trains clone, td3_bc, critic and actor, and evaluates the 3 algorithms.
    assert len(set(results)) == len(results) == 2 * (4 + 3)


def test_the_critic_bootstraps_through_a_timeout():
    row_indices = np.arange(400)
    data = {
        "obs": np.sin(row_indices % 4),
        "action": 0 * row_indices,
        "reward": 1 + 0 * row_indices,
        "episode": row_indices // 4,  # with no terminal column, every episode ends in a timeout
    }
    settings = {
        "gamma": 0.9,
        "tau": 0.2,
        "critic_lr": 0.01,
        "clone_steps": 100,
        "critic_steps": 1000,
    }
    spec = tiny(
        datasets=[{"data": data, "action_bounds": [-1, 1]}], algorithms={"phased": settings}
    )
    files = read_stage_files(*run_in_process(spec), "critic")
    q_values = parquet_logs.decode_table(files[TRAINING_LOG_FILENAME])["q"]
    # Without terminals, Q = reward / (1 − gamma) = 10.
    assert q_values[-1].as_py() == pytest.approx(10, abs=0.5)


def test_scaling_the_actions_and_bounds_scales_the_policys_actions_exactly():
    def compute_actions(scale):
        table = record_pendulum_table(2).assign(action=lambda rows: scale * rows["action"])
        dataset = offsweep.data.load({"data": table, "action_bounds": [-2 * scale, 3 * scale]})
        columns, normalizer = preprocessing.preprocess_dataset(
            dataset, normalise=True, std_epsilon=1e-3
        )
        stage = TD3BC(**SMALL_TRAINING_SETTINGS).stages()
        learner, batch_rng = preprocessing.create_learner(
            stage.learner, columns, stage.settings, parents={}, rng_seed=5
        )
        trainer = Trainer(learner, stage.settings)
        trainer.run_steps(50, batch_rng)
        policy = Policy([param.numpy() for param in trainer.state["actor"]], normalizer)
        return policy(dataset.observations)

    # A power of two, so that scaling adds no rounding error.
    assert np.array_equal(compute_actions(128), 128 * compute_actions(1))


def test_a_saved_policy_takes_raw_observations_and_acts_within_asymmetric_action_bounds():
    table = record_pendulum_table(2).assign(obs_2=lambda rows: 500 + 40 * rows["obs_2"])
    spec = tiny(datasets=[{"data": table, "action_bounds": [-2, 6]}])
    files = read_stage_files(*run_in_process(spec), "clone")
    observations = offsweep.data.load({"data": table}).observations.astype(np.float64)
    mean, std = observations.mean(0), observations.std(0) + 1e-3  # the default std_epsilon
    normalised = torch.tensor((observations - mean) / std, dtype=torch.float32)
    actor = unflatten_state(safetensors.torch.load(files["weights.safetensors"]))["actor"]
    midpoint, half_range = 2, 4  # of the action bounds
    expected = midpoint + half_range * networks.act(actor, normalised).numpy()
    np.testing.assert_allclose(
        Policy.from_bytes(files["policy.safetensors"])(observations), expected, atol=1e-5
    )


def test_the_log_keeps_a_metric_that_is_absent_from_its_first_row():
    spec = tiny(steps=250, snapshots=0, algorithms={"td3_bc": {"target_every": 150}})
    log = parquet_logs.decode_table(
        read_stage_files(*run_in_process(spec), "td3_bc")[TRAINING_LOG_FILENAME]
    )
    assert log.column_names == ["step", "td_loss", "q", "actor_loss", "bc_loss"]
    assert log["step"].to_pylist() == [100, 200, 250]
    # With target_every=150, the only actor update is between the log steps 100 and 200.
    assert log["actor_loss"].is_valid().to_pylist() == [False, True, False]


def test_snapshots_are_evenly_spaced_and_the_last_is_the_policy():
    files = read_stage_files(*run_in_process(tiny(steps=10, snapshots=4)), "clone")
    assert {name for name in files if "snapshot" in name} == {
        f"snapshot-{step}.safetensors" for step in (3, 5, 8, 10)
    }
    assert files["snapshot-10.safetensors"] == files["policy.safetensors"]
    assert files["snapshot-8.safetensors"] != files["policy.safetensors"]


@pytest.mark.parametrize("name", ["clone", "td3_bc", "critic", "actor"])
def test_an_interrupted_attempt_resumes_from_the_latest_intact_checkpoint(name, tmp_path):
    spec = tiny(steps=400, actor_steps=400, algorithms=ALGORITHMS)
    store, node = run_until_stage(name, spec)
    # An attempt yields every 100 steps. The first stops at step 200, and the second at step 300.
    for yield_count in (2, 1):
        generator = create_attempt(store, [node], tmp_path, checkpoint_seconds=0)
        for _ in range(yield_count):
            next(generator)
    [latest_checkpoint] = Path("store").glob("stages/*/*/checkpoint-300-*")
    latest_checkpoint.write_bytes(latest_checkpoint.read_bytes()[:-100])

    [record] = run_to_completion(create_attempt(store, [node], tmp_path, checkpoint_seconds=0))
    assert record.facts["resumed_from"] == 200
    assert read_committed_files(store)[node.key] == read_stage_files(
        *run_in_process(spec, "uninterrupted"), name
    )
    assert not list(Path("store").glob(f"stages/*/{record.attempt}/checkpoint-*"))


def test_divergence_is_committed_and_propagates_to_child_stages():
    store, plan = run_in_process(tiny(algorithms={"phased": {"critic_lr": 1e30}}))
    statuses = {
        plan.nodes[key].name: record.status for key, record in read_commit_records(store).items()
    }
    diverged_stages = {name for name, status in statuses.items() if status == "diverged"}
    assert diverged_stages == {"critic", "actor", "evaluation"}


def test_a_stage_receives_only_the_settings_that_it_declares():
    nodes = make_plan(tiny(algorithms={"phased_gp": {}})).nodes.values()
    settings = {node.name: node.settings for node in nodes}
    assert not {"alpha", "beta", "gamma"} & settings["clone"].keys()
    assert "alpha" not in settings["critic"]
    assert "beta" not in settings["actor"]


def test_code_that_changes_between_planning_and_running_is_rejected(tmp_path):
    store, node = run_until_stage("clone", tiny())
    stale_node = replace(node, code=replace(node.code, fingerprint="outdated"))
    with pytest.raises(RuntimeError, match="edited after the sweep was planned"):
        run_to_completion(create_attempt(store, [stale_node], tmp_path))


def test_trials_on_a_machine_share_one_copy_on_write_mapping_of_the_dataset(tmp_path):
    store, node = run_until_stage("clone", tiny())
    parents = {"dataset": read_commit_records(store)[node.parents["dataset"]]}
    context = StageContext(
        node,
        store,
        parents,
        CheckpointManager(store, node.key, attempt_id="x", interval_seconds=60),
        cache_directory=tmp_path,
        log_metrics=print,
    )
    first_columns, _ = load_shared_columns(context)
    original_obs = first_columns["obs"].copy()
    first_columns["obs"][:] = 0
    next(Path("store").glob("stages/*/*/dataset.hdf5")).unlink()  # so it cannot be fetched again
    second_columns, _ = load_shared_columns(context)
    assert second_columns["obs"].filename == first_columns["obs"].filename
    assert np.array_equal(second_columns["obs"], original_obs)


def test_a_worker_traces_an_update_once_for_stages_that_differ_in_seed_and_learning_rate(
    monkeypatch,
):
    spec = tiny(seeds=2, compile="always", algorithms={"bc": {"actor_lr": [0.01, 0.001]}})
    trace_update = mock.Mock(wraps=inductor._trace_and_compile)
    monkeypatch.setattr(inductor, "_trace_and_compile", trace_update)
    get_update_cache.cache_clear()
    files = read_committed_files(run_in_process(spec)[0])
    assert trace_update.call_count == 1

    monkeypatch.setattr(UpdateCache, "share_updates", lambda cache, trainer: None)
    assert read_committed_files(run_in_process(spec, "uncached")[0]) == files
    assert trace_update.call_count == 1 + 4


def test_memory_use_is_constant_over_a_long_compiled_run(tmp_path):
    spec = tiny(steps=30_000, compile=True, checkpoint_seconds=1, algorithms={"td3_bc": {}})
    store, node = run_until_stage("td3_bc", spec)
    process = psutil.Process()
    rss_samples = [
        process.memory_info().rss
        for _ in create_attempt(store, [node], tmp_path, checkpoint_seconds=1)
    ]
    assert len(rss_samples) == 300  # one per 100 steps
    # The first 50 samples are warm-up. One leaked scalar tensor per update would exceed 4 MiB.
    assert rss_samples[-1] - rss_samples[50] < 4 * 2**20


@pytest.mark.parametrize("name", ["collection", "evaluation"])
def test_collection_and_evaluation_resume_from_checkpoints(name, tmp_path):
    dataset = {"ref": "det:hopper-medium", "transitions": 6000, "noise": 0.3}
    spec = tiny(datasets=[dataset], evaluation={"episodes": 14, "curve_episodes": 2})
    expected = read_stage_files(*run_in_process(spec, "uninterrupted"), name)
    store, node = run_until_stage(name, spec)
    generator = create_attempt(store, [node], tmp_path, checkpoint_seconds=0)
    progress_at_interruption = [next(generator) for _ in range(7)][-1]
    resumed_generator = create_attempt(store, [node], tmp_path)
    assert next(resumed_generator) > progress_at_interruption
    run_to_completion(resumed_generator)
    assert read_committed_files(store)[node.key] == expected
