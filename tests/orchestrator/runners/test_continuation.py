"""A stage continues from a stored prefix, and writes the files of a run from step 0."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import offsweep
from offsweep.algorithms.step_schedule import should_compile
from offsweep.core.progress import run_to_completion
from offsweep.storage import parquet_logs
from offsweep.storage.artifact_names import TRAINING_LOG_FILENAME
from offsweep.storage.checkpoints import CheckpointManager
from tests import glide
from tests.support import (
    REPOSITORY_ROOT,
    create_attempt,
    read_commit_records,
    read_committed_files,
    run_cli,
    run_in_process,
    save_spec,
    tiny,
)

DATASET = {"name": "glide", "data": glide.collect_dataset(20), "action_bounds": [-2, 2]}
READS_STEPS = f"{REPOSITORY_ROOT}/examples/own_algorithm/gaussian_bc.py:GaussianBC"


def make_spec(use="bc", **overrides):
    return tiny(datasets=[DATASET], algorithms={"under_test": {"use": use}}, **overrides)


def run_and_compare(spec):
    """Run `spec` on the store, and return stage name → the dry run's explanation.

    Check that the stages start where the dry run said, and write the files of an empty store's.
    """
    missing = [
        stage for stage in offsweep.dry_run(spec, "store").missing if stage.node.kind == "train"
    ]
    store, _ = run_in_process(spec)
    records = read_commit_records(store)
    first_steps = [records[stage.node.key].facts["resumed_from"] for stage in missing]
    assert first_steps == [stage.first_step for stage in missing]
    shutil.rmtree("from_zero", ignore_errors=True)
    expected_files = read_committed_files(run_in_process(spec, "from_zero")[0])
    assert expected_files.items() <= read_committed_files(store).items()
    return {stage.node.name: stage.start_description for stage in missing}


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 130), st.integers(2, 3), st.integers(0, 7))
def test_a_multiple_of_the_steps_continues_with_any_snapshots(steps, factor, snapshots):
    shutil.rmtree("store", ignore_errors=True)
    run_in_process(make_spec(steps=steps, snapshots=snapshots))
    explanations = run_and_compare(make_spec(steps=factor * steps, snapshots=snapshots))
    assert explanations == {"clone": f"continues from step {steps}"}


def test_the_longest_prefix_is_used_even_between_two_delayed_updates():
    for steps in 5, 15, 60:
        run_in_process(make_spec("td3_bc", steps=steps, snapshots=1))
    explanations = run_and_compare(make_spec("td3_bc", steps=31, snapshots=1))
    assert explanations == {"td3_bc": "continues from step 15"}


@pytest.mark.parametrize(
    ("use", "first", "second", "expected"),
    [
        (
            "iql",
            {},
            {"steps": 40},
            {"expectiles": "continues", "iql": "its parent expectiles changes"},
        ),
        (
            "bc",
            {"lr_schedule": "cosine"},
            {"steps": 40},
            {"clone": "cosine learning-rate schedule"},
        ),
        (READS_STEPS, {}, {"steps": 40}, {"gaussian_bc": "its learner reads `steps`"}),
        (
            "phased",
            {},
            {"steps": 40},
            {"clone": "continues", "critic": "its parent clone changes", "actor": "its parent"},
        ),
        (
            "phased",
            {},
            {"critic_steps": 40},
            {"critic": "continues from step 20", "actor": None},
        ),
        (
            "bc",
            {},
            {"steps": 30},
            {"clone": "step 15, which was not saved (`snapshots: 3` avoids that)"},
        ),
        ("bc", {}, {"steps": 30, "snapshots": 3}, {"clone": "continues from step 20"}),
        # A critic has no snapshots, and does not read those of its parent.
        (
            "phased",
            {},
            {"snapshots": 4},
            {
                "clone": "needs a snapshot",
                "critic": "without training",
                "actor": "needs a snapshot",
            },
        ),
        (
            "phased",
            {"lr_schedule": "cosine"},
            {"snapshots": 1},
            dict.fromkeys(["clone", "critic", "actor"], "without training"),
        ),
    ],
)
def test_the_dry_run_says_where_each_stage_starts_and_why(use, first, second, expected):
    run_in_process(make_spec(use, **first))
    explanations = run_and_compare(make_spec(use, **first, **second))
    assert explanations.keys() == expected.keys()
    for name, text in expected.items():
        assert text in explanations[name] if text else not explanations[name]


def test_a_short_stage_is_eager_and_is_not_a_prefix_of_a_compiled_one():
    store, plan = run_in_process(make_spec(compile=True))
    assert read_commit_records(store)[plan.manifest.runs[0].policy].facts["mode"] == "eager"
    [stage] = offsweep.dry_run(make_spec(compile=True, steps=1000), "store").missing
    assert should_compile(stage.node.settings)
    assert "compiled and eager updates round differently" in stage.start_description


def test_more_episodes_retrain_nothing():
    run_in_process(tiny())
    result = offsweep.dry_run(tiny(evaluation={"episodes": 5}), "store")
    assert [stage.node.kind for stage in result.missing] == ["evaluate"]


def test_a_corrupt_prefix_is_skipped():
    run_in_process(make_spec(steps=10))
    _, plan = run_in_process(make_spec(steps=20))
    [path] = Path("store/stages", plan.manifest.runs[0].policy).glob("*/trainer.safetensors")
    path.write_bytes(path.read_bytes()[:-1])
    store, plan = run_in_process(make_spec(steps=40))
    assert read_commit_records(store)[plan.manifest.runs[0].policy].facts["resumed_from"] == 10


def test_a_prefix_whose_parent_had_other_weights_is_skipped(monkeypatch):
    run_in_process(make_spec("phased"))
    monkeypatch.setattr("offsweep.algorithms.optim.ADAM_EPSILON", 1e-7)  # as other hardware would
    store, plan = run_in_process(make_spec("phased", snapshots=4))
    critic_key = plan.manifest.runs[0].stages["critic"]
    assert read_commit_records(store)[critic_key].facts["resumed_from"] == 0


def test_population_members_continue_from_prefixes_of_different_lengths(tmp_path):
    for seed, steps in (0, 30), (1, 130):
        run_in_process(make_spec(seeds=[seed], steps=steps, snapshots=0))
    spec = make_spec(seeds=3, steps=210, snapshots=0)
    store, plan = run_in_process(spec, stop_before=lambda node: node.kind == "train")
    nodes = [node for node in plan.nodes.values() if node.kind == "train"]
    records = run_to_completion(create_attempt(store, nodes, tmp_path))
    assert [record.facts["resumed_from"] for record in records] == [30, 130, 0]
    expected_files = read_committed_files(run_in_process(spec, "from_zero")[0])
    for record in records:
        log = parquet_logs.decode_table(store.read(record, TRAINING_LOG_FILENAME))
        expected_log = parquet_logs.decode_table(expected_files[record.key][TRAINING_LOG_FILENAME])
        assert log["step"].to_pylist() == [100, 200, 210]
        assert log["clone_loss"].to_pylist() == pytest.approx(
            expected_log["clone_loss"].to_pylist(), rel=1e-3
        )


def test_a_checkpoint_from_version_0_6_resumes(tmp_path):
    spec = make_spec(steps=200, snapshots=0)
    expected_store, plan = run_in_process(spec, "from_zero")
    store, _ = run_in_process(spec, stop_before=lambda node: node.kind == "train")
    node = plan.nodes[plan.manifest.runs[0].policy]
    next(create_attempt(store, [node], tmp_path, checkpoint_seconds=0))
    # That version had no `@log` entry, and kept the log's rows in `@json`.
    [path] = Path("store").rglob("checkpoint-100-*")
    tensors = safetensors.torch.load(path.read_bytes())
    path.unlink()
    step, rng_state, _ = json.loads(tensors["@json.0"].numpy().tobytes())
    text = json.dumps([step, rng_state, [{"step": 100, "clone_loss": 7.0}]])
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("@log")}
    tensors["@json.0"] = torch.tensor(list(text.encode()), dtype=torch.uint8)
    CheckpointManager(store, node.key, "old", 0).save_checkpoint(
        100, safetensors.torch.save(tensors)
    )

    [record] = run_to_completion(create_attempt(store, [node], tmp_path))
    expected_record = read_commit_records(expected_store)[node.key]
    assert record.inputs_of_children == expected_record.inputs_of_children
    log = parquet_logs.decode_table(store.read(record, TRAINING_LOG_FILENAME))
    assert log["clone_loss"][0].as_py() == 7


def test_the_dry_run_of_a_large_plan_groups_its_stages():
    run_in_process(tiny(seeds=2))
    output = run_cli(
        "sweep", save_spec(tiny(seeds=30, steps=40)), "--out", "store", "--dry-run"
    ).stdout
    lines = [line.strip() for line in output.splitlines()]
    assert "2 × clone: steps 20 → 40; continues from step 20" in lines
    assert "28 × clone: other seed, steps 20 → 40" in lines
    assert lines[-2].endswith(f"30 to compute, in {2 * 20 + 28 * 40:,} updates")
    assert len(lines) < 12
