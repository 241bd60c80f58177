"""Populations: stages that one trial trains as a vectorised batch, and commits separately.

`clone` is the stage that trains the BC policy, and a commit record's `facts` are its metadata.
"""

from pathlib import Path

import pytest
import safetensors.torch
import torch

import offsweep
from offsweep.algorithms.sampling import DeviceSampler
from offsweep.core.progress import run_to_completion
from tests.devices import DEVICES, needs_gpu
from tests.support import (
    create_attempt,
    read_commit_records,
    read_committed_files,
    run_in_process,
    tiny,
)


def load_weights(store):
    return {
        key: safetensors.torch.load(files["weights.safetensors"])
        for key, files in read_committed_files(store).items()
        if "weights.safetensors" in files
    }


@pytest.mark.parametrize(
    "options", [{"population": 8, "device": "cpu"}, pytest.param({}, marks=needs_gpu)]
)
def test_vectorised_training_gives_the_same_weights_as_separate_training(options):
    # critic_lr=1e30 makes two of the four td3_bc runs diverge.
    algorithms = {"phased_gp": {"beta": [0.5, 2.0]}, "td3_bc": {"critic_lr": [1e-3, 1e30]}}
    spec = tiny(seeds=2, steps=10, algorithms=algorithms)
    runs = offsweep.sweep(spec, "store", quiet=True, **options).runs
    assert list(runs["status"]) == 6 * ["done"] + 2 * ["diverged"]
    population_sizes = {
        record.identity["name"]: record.facts.get("population")
        for record in read_commit_records("store").values()
    }
    # Two seeds, times two values of beta or critic_lr. `clone` depends on neither setting.
    assert population_sizes == {
        "collection": None,
        "clone": 2,
        "critic": 4,
        "actor": 4,
        "td3_bc": 4,
        "evaluation": None,
    }
    if options:  # a GPU draws other random numbers
        reference_store, _ = run_in_process(spec, "reference")
        torch.testing.assert_close(
            load_weights("store"), load_weights(reference_store), atol=1e-5, rtol=1e-4
        )


def test_population_members_resume_from_checkpoints_at_different_steps(tmp_path):
    spec = tiny(seeds=3, steps=300, snapshots=1, actor_lr=1e-5)
    store, plan = run_in_process(spec, stop_before=lambda node: node.name == "clone")
    bc_nodes = [node for node in plan.nodes.values() if node.name == "clone"]
    # Each `next` trains LOG_EVERY = 100 more steps, saves a checkpoint, and abandons the attempt.
    # So the first seed reaches step 200, the second 100, and the third is not started.
    next(create_attempt(store, bc_nodes[:2], tmp_path, checkpoint_seconds=0))
    next(create_attempt(store, bc_nodes[:1], tmp_path, checkpoint_seconds=0))
    assert len(list(Path("store").rglob("checkpoint-*"))) == 3

    commit_records = run_to_completion(create_attempt(store, bc_nodes, tmp_path))
    assert [record.facts["resumed_from"] for record in commit_records] == [200, 100, 0]
    reference_store, _ = run_in_process(spec, "reference")
    torch.testing.assert_close(
        load_weights(store), load_weights(reference_store), atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize("device", [*DEVICES, "cpu, as on a GPU"])
def test_a_population_resumes_with_bit_identical_results(device, tmp_path, monkeypatch):
    if device == "cpu, as on a GPU":  # with its sampler, its lookahead and its checkpoint thread
        monkeypatch.setattr("offsweep.runners.training_loop.HostSampler", DeviceSampler)
        device = "cpu"
    compile_mode = device == "cuda" and "always"
    spec = tiny(seeds=3, steps=330, snapshots=6, compile=compile_mode)

    def train_population(store_path, is_interrupted):
        store, plan = run_in_process(
            spec, store_path, stop_before=lambda node: node.kind == "train"
        )
        nodes = [node for node in plan.nodes.values() if node.kind == "train"]
        if is_interrupted:
            attempt = create_attempt(store, nodes, tmp_path, checkpoint_seconds=0, device=device)
            next(attempt)
            attempt.close()
        commit_records = run_to_completion(create_attempt(store, nodes, tmp_path, device=device))
        resume_step = 55 if is_interrupted else 0  # the first snapshot's step
        assert [record.facts["resumed_from"] for record in commit_records] == 3 * [resume_step]
        return read_committed_files(store)

    expected = train_population("uninterrupted", is_interrupted=False)
    assert train_population("resumed", is_interrupted=True) == expected


LIMITED_LR_SOURCE = """
from offsweep.algorithms.stages import Algorithm

class LimitedLR(Algorithm):
    actor_lr: float

    def stages(self):
        learner = "limited:build_learner"
        return self.stage("limited", learner, uses=["actor_lr"], metrics=["clone_loss"])

def build_learner(task):
    from offsweep.algorithms import phased

    assert task.settings["actor_lr"] < 1, "actor_lr must be below 1"
    return phased.build_bc_learner(task)
"""


@pytest.mark.slow
def test_a_population_member_that_raises_does_not_fail_the_other_members():
    Path("limited.py").write_text(LIMITED_LR_SOURCE)
    spec = tiny(
        algorithms={"limited": {"use": "limited.py:LimitedLR", "actor_lr": [0.1, 2.0, 0.2, 0.3]}}
    )
    runs = offsweep.sweep(spec, "store", population=4, quiet=True).runs
    assert list(runs["status"]) == ["done", "failed", "done", "done"]


def test_each_precision_has_its_own_stage_keys_and_fp32_is_the_default():
    def get_stage_keys(**overrides):
        return offsweep.dry_run(tiny(**overrides), "absent-store").plan.nodes.keys()

    assert get_stage_keys() == get_stage_keys(precision="fp32")
    all_keys = (
        get_stage_keys() | get_stage_keys(precision="bf16") | get_stage_keys(precision="tf32")
    )
    assert len(all_keys) == 1 + 3 * 2  # one dataset; per precision, a training and an evaluation


def test_tf32_is_rejected_on_a_cpu():
    with pytest.raises(offsweep.InputError, match=r"precision is tf32, which .* does not support"):
        run_in_process(tiny(precision="tf32"))
